title: Raw diffraction, simulated
setup: |
  Four lattices as spots and four powders as rings, [at 256²](diffraction.md#simulated-data) with an unmasked beam stop, gaps,
  dead pixels and a wandering centre. Each class has 225 training and 250 test frames. Spokes read the raw frames. The others
  get log counts at 128², centred on the true beam, with missing pixels filled in, mirrored and at any angle.
learned_above: 0.2
seconds: 40
probe_share: 0.15
recipe:
  augmentation: {flip: true, tilt: 180}
  training: {batch_size: 32, learning_rate: 0.006, weight_decay: 0.2, label_smoothing: 0.1}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, image_size: 128, patch_size: 128, hidden_size: 128}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, image_size: 128, grid_kind: cartesian, patch_size: 32, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: Pixel ViT
    recipe:
      model: {token_kind: pixels, image_size: 128, patch_size: 16, hidden_size: 96}
  resnet:
    title: ResNet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels, image_size: 128}
      training: {learning_rate: 0.018}
  paper:
    title: Paper's tokens
    recipe:
      model: {token_kind: spectral, image_size: 128, patch_size: 32, hidden_size: 96, pooling: cls}
  spokes:
    title: Spokes
    recipe:
      model: {diffraction: true}
      augmentation: {tilt: 0}
      training: {learning_rate: 0.015}
data:
  patterns: {title: Spots and rings, maker: patterns, options: {seed: 21, test: 250}}
cases:
  - {data: [patterns], encoders: [mlp, cartesian_vit, pixel_vit, resnet, paper, spokes]}
  - {data: [patterns], encoders: [resnet], variant: 4 times as long, seconds: 160}
claims:
  - {text: "Ours: spokes beat every other encoder", data: [patterns], first: spokes, others: [mlp, cartesian_vit, pixel_vit, resnet, paper]}
