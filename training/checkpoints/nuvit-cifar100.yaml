# The recipe of model_cards/nuvit-cifar100.
data:
  validation_fraction: 0.02
model:
  token_kind: wave_packets
  num_channels: 1
  image_size: 32
  patch_size: 8
  stem_kind: pyramid
  fine_stem_size: 64
  stem_size: 128
  num_cell_layers: 2
  num_token_layers: 2
  norm_group_size: 128
  hidden_size: 192
  intermediate_size: 192
  num_hidden_layers: 1
  num_attention_heads: 4
augmentation:
  shift: 0.09375
  flip: true
  average_flips: true
  tilt: 10
  zoom: 0.15
  erase: 0.35
  contrast: 0.2
  calm_fraction: 0.1
training:
  epochs: 42
  batch_size: 256
  learning_rate: 0.004
  weight_decay: 0.08
  warmup_fraction: 0.01
  decay_fraction: 0.85
  label_smoothing: 0.2
  precision: bfloat16
