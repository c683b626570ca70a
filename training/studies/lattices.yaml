title: Crystal lattices, simulated
setup: |
  Four [simulated lattices](diffraction.md#simulated-data) at 64² and 30% disorder, with 900 training and 250 test images of
  each. Images are mirrored, turned and shifted at random, but for the rows with the paper's protocol of no augmentation.
  Chance is 25%. NUViT-S is the paper's own model, with 12 layers of width 384 and 129 tokens, and gets four epochs without augmentation,
  which take 65 minutes. Its rate comes from trials of a copy a quarter as wide.
learned_above: 0.3
seconds: 30
recipe:
  augmentation: {flip: true, tilt: 180, shift: 0.0625}
  training: {batch_size: 64, learning_rate: 0.018, weight_decay: 0.2, label_smoothing: 0.1}
encoders:
  density:
    title: Mean value alone
    examples: 18000
    recipe:
      model: {token_kind: pixels, image_size: 1, patch_size: 1, hidden_size: 48}
      augmentation: &none {flip: false, tilt: 0, shift: 0}
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 64, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, patch_size: 16, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: Pixel ViT
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  resnet:
    title: ResNet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels}
      training: {learning_rate: 0.006}
  paper:
    title: Paper's tokens
    other_grids: true
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, patch_size: 16, hidden_size: 96, pooling: cls}
  nuvit_s:
    title: NUViT-S
    examples: 14400
    recipe:
      model:
        token_kind: spectral
        representation: amplitude_phase
        num_shells: 128
        num_angles: 128
        patch_size: 16
        hidden_size: 384
        num_hidden_layers: 12
        num_attention_heads: 12
        intermediate_size: 1536
        initializer_range: 0.02
        pooling: cls
      augmentation: *none
      training: {learning_rate: 0.02}
  spokes:
    title: Spokes
    other_grids: true
    recipe:
      model: {token_kind: spokes, spoke_stem: peaks}
      augmentation: {tilt: 0, shift: 0}
      training: {learning_rate: 0.015}
data:
  disorder_30: {title: Lattices, maker: lattices, options: {disorder: 0.3, seed: 21}}
cases:
  - {data: [disorder_30], encoders: [density, mlp, cartesian_vit, pixel_vit, resnet, paper, nuvit_s, spokes]}
  - {data: [disorder_30], encoders: [mlp, cartesian_vit, pixel_vit, paper], variant: no augmentation, same_steps: true, recipe: {augmentation: *none}}
  - {data: [disorder_30], encoders: [resnet], variant: 4 times as long, seconds: 120}
claims:
  - text: NUViT generalises far better than the MLP and both ViTs
    data: [disorder_30]
    first: paper, no augmentation
    others: ["mlp, no augmentation", "cartesian_vit, no augmentation", "pixel_vit, no augmentation"]
    gain: 0.2
  - {text: "Ours: spokes beat every other encoder", data: [disorder_30], first: spokes, others: [mlp, cartesian_vit, pixel_vit, resnet, paper]}
