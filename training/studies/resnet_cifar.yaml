title: Photographs, in gray
setup: |
  Gray CIFAR-10 with shifts of 2 pixels and flips, and 2,500 training images held out.
seconds: 75
probe_share: 0.15
recipe:
  model: {num_channels: 1}
  augmentation: {shift: 0.0625, flip: true}
  training: {batch_size: 128, learning_rate: 0.006, label_smoothing: 0.1, precision: bfloat16}
encoders:
  resnet:
    title: ResNet
    network: resnet
    widths: [32, 64, 128]
    recipe:
      model: {token_kind: pixels}
  best:
    title: NUViT, wave packets
data:
  cifar10: {title: CIFAR-10, maker: as_given, options: {name: cifar10}}
cases:
  - {data: [cifar10], encoders: [resnet, best]}
repeated: {cifar10: [resnet, best]}
tables:
  test_accuracy: Test accuracy
claims:
  - {text: "Ours: wave packets beat the ResNet", data: [cifar10], first: best, others: [resnet]}
