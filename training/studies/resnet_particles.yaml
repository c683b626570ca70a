title: Particles without poses, simulated
setup: |
  The mixture of 100 complexes and the hinge's 100 angles, at SNR 0.1 and box 48, with 50,000 particles and 5,000 fresh
  ones to test on. Chance is 1%. Both encoders get phase-flipped images, mirrored and at any angle, and average over a
  mirror image. NUViT, which gets through twice the epochs, also has its default noise and weight decay. The hinge is
  centred by its shifts. The mixture's shifts are withheld, and both encoders have the same learned search for the centre
  in front. The mixture chooses the learning rates.
learned_above: 0.015
seconds: 300
probe_share: 0.08
recipe:
  data: {value_scale: standardised, centre_by_shifts: true, flip_phases: true}
  augmentation: {flip: true, average_flips: true}
  training: {batch_size: 256, weight_decay: 0.25, precision: bfloat16}
encoders:
  resnet:
    title: ResNet
    network: resnet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels}
      augmentation: {tilt: 180}
      training: {learning_rate: 0.006, weight_decay: 0.05}
  best:
    title: NUViT, spokes of an object
    recipe:
      model: {token_kind: spokes}
      augmentation: {noise: 0.4}
      training: {learning_rate: 0.012}
data:
  mixture: {title: Mixture, maker: particles, options: &mixture {structure: complexes, preset: mixture, count: 50000, test_count: 5000, box_size: 48, snr: 0.1}}
  hinge: {title: Hinge, maker: particles, options: {<<: *mixture, structure: 1hzh.pdb.gz, preset: hinge}}
cases:
  - {data: [mixture], encoders: [resnet, best], recipe: {data: {centre_by_shifts: false}}}
  - {data: [hinge], encoders: [resnet, best]}
tables:
  test_accuracy: Top-1 test accuracy
  test_top5_accuracy: Top-5 test accuracy
claims:
  - {text: "Ours: spoke tokens beat the ResNet on the mixture", data: [mixture], first: best, others: [resnet]}
  - {text: And on the hinge, data: [hinge], first: best, others: [resnet]}
