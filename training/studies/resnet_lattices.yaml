title: Lattices, simulated
setup: |
  The four [lattices](training.md#simulated-lattices) at 30% disorder and 64², with 900 training, 100 validation and
  1,000 test images of each. Both encoders see them mirrored and at any angle. NUViT has the tokens that its trials choose.
learned_above: 0.3
seconds: 30
recipe:
  augmentation: {flip: true}
  training: {batch_size: 64, weight_decay: 0.2, label_smoothing: 0.1, precision: bfloat16}
encoders:
  resnet:
    title: ResNet
    network: resnet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels}
      augmentation: {tilt: 180, shift: 0.0625}
      training: {learning_rate: 0.006}
  best:
    title: NUViT, spokes of peaks
    recipe:
      model: {token_kind: spokes, spoke_stem: peaks}
      training: {learning_rate: 0.015}
data:
  disorder_30: {title: 30% disorder, maker: lattices, options: {disorder: 0.3, seed: 21, test: 1000}}
cases:
  - {data: [disorder_30], encoders: [resnet, best]}
other_grids: true
tables:
  test_accuracy: Test accuracy
  coarser_grid_accuracy: Test accuracy on a grid of ¾ the shells and angles
  finer_grid_accuracy: Test accuracy on a grid of 1½ times the shells and angles
claims:
  - {text: "Ours: spoke tokens beat the ResNet", data: [disorder_30], first: best, others: [resnet]}
