title: Raw diffraction, simulated
setup: |
  Four lattices as spots and four powders as rings, [at 256²](diffraction.md#simulated-patterns) with a beam stop, gaps,
  dead pixels and a wandering centre. Each class has 225 training, 25 validation and 500 test frames, and the stop is not
  masked. The ResNet gets log counts at 128², centred on the true beam, with missing pixels filled from their
  neighbours. Both encoders see them mirrored and at any angle.
learned_above: 0.2
seconds: 40
margin: 0.005
recipe:
  augmentation: {flip: true}
  training: {batch_size: 32, weight_decay: 0.2, label_smoothing: 0.1, precision: bfloat16}
encoders:
  resnet:
    title: ResNet
    network: resnet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels, image_size: 128}
      augmentation: {tilt: 180}
      training: {learning_rate: 0.006}
  best:
    title: NUViT, spokes of a pattern
    recipe:
      model: {diffraction: true}
      training: {learning_rate: 0.015}
data:
  patterns: {title: Spots and rings, maker: patterns, options: {seed: 21, test: 500}}
cases:
  - {data: [patterns], encoders: [resnet, best]}
tables:
  test_accuracy: Test accuracy
claims:
  - {text: "Ours: spoke tokens beat a ResNet on log counts", data: [patterns], first: best, others: [resnet]}
