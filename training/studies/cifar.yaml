title: CIFAR, in gray
setup: |
  Gray CIFAR at its own 32², with shifts of 2 pixels and flips. Enlarged images are resized to 128², as in the paper. Its tokens
  then reach half of Nyquist, which is our reading of its R = 2.
seconds: 40
probe_share: 0.15
recipe:
  model: {num_channels: 1}
  augmentation: {shift: 0.0625, flip: true}
  training: {batch_size: 128, learning_rate: 0.006, label_smoothing: 0.1}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 32, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, pooling: cls}
  pixel_vit:
    title: Pixel ViT
    recipe:
      model: {token_kind: pixels, patch_size: 4}
  resnet:
    title: ResNet
    widths: [32, 64, 128]
    recipe:
      model: {token_kind: pixels}
  paper:
    title: Paper's tokens
    recipe:
      model: {token_kind: spectral, pooling: cls}
  spokes:
    title: Spokes
    recipe:
      model: {token_kind: spokes, spoke_stem: object}
  packets:
    title: Wave packets
data:
  cifar10: {title: CIFAR-10, maker: as_given, options: {name: cifar10}}
  cifar100: {title: CIFAR-100, maker: as_given, options: {name: cifar100_gray}}
cases:
  - data: [cifar10, cifar100]
    encoders: [mlp, cartesian_vit, pixel_vit, resnet, paper, spokes, packets]
  - data: [cifar10]
    encoders: [paper]
    variant: enlarged
    recipe:
      model: &enlarged {image_size: 128, num_shells: 128, num_angles: 128, patch_size: 16, hidden_size: 96, max_frequency: 0.5}
  - {data: [cifar10], encoders: [cartesian_vit], variant: enlarged, recipe: {model: {<<: *enlarged, max_frequency: 1}}}
  - {data: [cifar10], encoders: [paper], variant: real and imaginary, same_steps: true, recipe: {model: {representation: real_imaginary}}}
  - {data: [cifar10], encoders: [paper], variant: no channel embedding, same_steps: true, recipe: {model: {channel_embedding: false}}}
  - {data: [cifar10], encoders: [resnet, packets], variant: 2 minutes, seconds: 120}
repeated:
  cifar10: [mlp, paper, "paper, no channel embedding"]
  cifar100: [mlp, paper]
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on CIFAR-10, data: [cifar10], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on CIFAR-100, data: [cifar100], first: paper, others: [mlp, cartesian_vit]}
  - text: The polar grid gains 25 points on enlarged images
    data: [cifar10]
    first: paper, enlarged
    others: ["cartesian_vit, enlarged"]
    gain: 0.25
  - {text: Amplitude and phase beat real and imaginary parts, data: [cifar10], first: paper, others: ["paper, real and imaginary"]}
  - {text: The channel embedding matters little, data: [cifar10], first: paper, others: ["paper, no channel embedding"], expects: same}
  - {text: "Ours: wave packets beat the ResNet on CIFAR-10", data: [cifar10], first: "packets, 2 minutes", others: ["resnet, 2 minutes"]}
