title: CIFAR, in gray
setup: |
  Gray CIFAR-10 and CIFAR-100 at their own 32², with shifts of 2 pixels and flips, and 2,500 training images held out.
  The transformers have 2 layers of width 96, where the paper's has 12 of width 384 and trains for 100 epochs.
  "Enlarged" images are resized to 128² as the paper does. Its tokens then take a grid of 128 × 128 out to half of
  Nyquist, which is our reading of its R = 2, and the Cartesian ViT takes the whole spectrum.
seconds: 120
other_grids: true
recipe:
  model: {num_channels: 1}
  augmentation: {shift: 0.0625, flip: true}
  training: {batch_size: 128, learning_rate: 0.006, label_smoothing: 0.1, precision: bfloat16}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 32, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: ViT on the Cartesian spectrum
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, pooling: cls}
  pixel_vit:
    title: ViT on pixels
    recipe:
      model: {token_kind: pixels, patch_size: 4}
  paper:
    title: NUViT, the paper's tokens
    recipe:
      model: {token_kind: spectral, pooling: cls}
data:
  cifar10: {title: CIFAR-10, maker: as_given, options: {name: cifar10}}
  cifar100: {title: CIFAR-100, maker: as_given, options: {name: cifar100_gray}}
cases:
  - data: [cifar10, cifar100]
    encoders: [mlp, cartesian_vit, pixel_vit, paper]
  - data: [cifar10]
    encoders: [paper]
    variant: enlarged
    recipe:
      model: &enlarged {image_size: 128, num_shells: 128, num_angles: 128, patch_size: 16, hidden_size: 96, max_frequency: 0.5}
  - data: [cifar10]
    encoders: [cartesian_vit]
    variant: enlarged
    recipe: {model: {<<: *enlarged, max_frequency: 1}}
  - {data: [cifar10], encoders: [paper], variant: amplitude, same_steps: true, recipe: {model: {representation: amplitude_phase}}}
  - {data: [cifar10], encoders: [paper], variant: real and imaginary, same_steps: true, recipe: {model: {representation: real_imaginary}}}
  - {data: [cifar10], encoders: [paper], variant: no channel embedding, same_steps: true, recipe: {model: {channel_embedding: false}}}
  - data: [cifar10]
    encoders: [paper]
    variant: enlarged amplitude
    recipe: {model: {<<: *enlarged, representation: amplitude_phase}}
  - data: [cifar10]
    encoders: [paper]
    variant: enlarged real and imaginary
    recipe: {model: {<<: *enlarged, representation: real_imaginary}}
  - data: [cifar10]
    encoders: [paper]
    variant: enlarged without channel embedding
    recipe: {model: {<<: *enlarged, channel_embedding: false}}
repeated:
  cifar10: [mlp, cartesian_vit, paper, "paper, real and imaginary", "paper, no channel embedding"]
  cifar100: [cartesian_vit, paper]
tables:
  test_accuracy: Test accuracy
  train_accuracy: Training accuracy
  coarser_grid_accuracy: Test accuracy on a grid of ¾ the shells and angles
  finer_grid_accuracy: Test accuracy on a grid of 1½ times the shells and angles
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on CIFAR-10, data: [cifar10], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on CIFAR-100, data: [cifar100], first: paper, others: [mlp, cartesian_vit]}
  - {text: "The polar grid gains 25 points, at 32²", data: [cifar10], first: paper, others: [cartesian_vit], gain: 0.25}
  - text: The polar grid gains 25 points, enlarged to 128²
    data: [cifar10]
    first: paper, enlarged
    others: ["cartesian_vit, enlarged"]
    gain: 0.25
  - {text: Amplitude and phase beat real and imaginary parts, data: [cifar10], first: paper, others: ["paper, real and imaginary"]}
  - {text: The channel embedding matters little, data: [cifar10], first: paper, others: ["paper, no channel embedding"], expects: same}
