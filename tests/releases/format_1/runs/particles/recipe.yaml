seed: 0
model:
  token_kind: slices
  image_size: 16
  num_volumes: 2
  num_rings: 3
  num_wedges: 2
  hidden_size: 16
  num_hidden_layers: 1
  num_attention_heads: 1
  intermediate_size: 32
  initializer_range: 0.05
  pooling: cls
training:
  epochs: 3.0
  batch_size: 32
  optimizer: muon
  learning_rate: 0.006
  weight_decay: 0.05
  warmup_fraction: 0.03
  decay_fraction: 0.7
  label_smoothing: 0.0
  class_balance: 1.0
  precision: float32
data:
  validation_fraction: null
  label_column: null
  group_by: null
  refit: false
  value_scale: null
  num_slices: 16
  slice_plane: null
  field_of_view_mm: null
augmentation:
  shift: 0.0
  flip: false
  average_flips: false
  turn: false
  tilt: 0.0
  zoom: 0.0
  mirror: 0.0
  erase: 0.0
  contrast: 0.0
  calm_fraction: 0.0
  mri: null
