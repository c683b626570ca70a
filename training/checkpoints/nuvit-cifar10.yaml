# The second stage of model_cards/nuvit-cifar10, which starts from the first's weights and distorts the images more.
data:
  validation_fraction: 0.02
augmentation:
  shift: 0.09375
  flip: true
  average_flips: true
  tilt: 10
  zoom: 0.18
  erase: 0.4
  contrast: 0.25
  calm_fraction: 0.1
training:
  epochs: 23
  batch_size: 256
  learning_rate: 0.005
  weight_decay: 0.12
  warmup_fraction: 0.02
  decay_fraction: 0.9
  label_smoothing: 0.1
  precision: float32
