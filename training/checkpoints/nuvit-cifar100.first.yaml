# The first stage of model_cards/nuvit-cifar100. The card notes one departure from it.
data:
  validation_fraction: 0.02
model:
  token_kind: wave_packets
  num_channels: 1
  image_size: 32
  patch_size: 8
  num_shells: 24
  num_angles: 48
  num_scales: 2
  stem_size: 64
  num_cell_layers: 2
  num_token_layers: 1
  hidden_size: 192
  intermediate_size: 384
  num_hidden_layers: 1
  num_attention_heads: 6
augmentation:
  shift: 0.09375
  flip: true
  erase: 0.35
  contrast: 0.1
training:
  epochs: 26
  batch_size: 256
  learning_rate: 0.007
  weight_decay: 0.15
  warmup_fraction: 0.01
  decay_fraction: 0.85
  label_smoothing: 0.2
  precision: float32
