title: Crystal lattices, simulated
setup: |
  Four [simulated lattices](training.md#simulated-lattices) at 64², with 900 training, 100 validation and 250 test images
  of each and no augmentation. Orientation and spacing are random. The paper trains NUViT-S for 100 epochs; here the
  transformers have 2 layers, of width 96. Chance is 25%, and the row that sees only an image's mean
  value checks that density does not tell the classes apart.
learned_above: 0.3
seconds: 60
recipe:
  augmentation: {}
  training: {batch_size: 64, learning_rate: 0.006, label_smoothing: 0.1, precision: bfloat16}
encoders:
  density:
    title: Density alone
    seconds: 10
    recipe:
      model: {token_kind: pixels, image_size: 1, patch_size: 1, hidden_size: 48}
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 64, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: ViT on the Cartesian spectrum
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, patch_size: 16, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: ViT on pixels
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  paper:
    title: NUViT, the paper's tokens
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, patch_size: 16, hidden_size: 96, pooling: cls}
data:
  disorder_30: {title: 30% disorder, maker: lattices, options: {disorder: 0.3, seed: 21}}
  disorder_20: {title: 20%, maker: lattices, options: {disorder: 0.2, seed: 22}}
  disorder_10: {title: 10%, maker: lattices, options: {disorder: 0.1, seed: 23}}
cases:
  - data: [disorder_30, disorder_20, disorder_10]
    encoders: [density, mlp, cartesian_vit, pixel_vit, paper]
tables:
  test_accuracy: Test accuracy
  train_accuracy: Training accuracy
claims:
  - {text: NUViT generalises far better than the MLP and the pixel ViT, data: [disorder_30], first: paper, others: [mlp, pixel_vit], gain: 0.2}
  - {text: And than the Cartesian ViT, data: [disorder_30], first: paper, others: [cartesian_vit]}
