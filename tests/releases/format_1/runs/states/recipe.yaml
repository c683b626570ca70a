seed: 0
model:
  token_kind: slices
  image_size: 16
  num_volumes: 3
  latent_size: 6
  hidden_size: 16
  num_hidden_layers: 1
  num_attention_heads: 1
  intermediate_size: 32
  initializer_range: 0.05
  pooling: cls
  decoder_size: 16
training:
  epochs: 12.0
  batch_size: 64
  optimizer: muon
  learning_rate: 0.012
  weight_decay: 0.05
  warmup_fraction: 0.03
  decay_fraction: 0.7
  label_smoothing: 0.0
  class_balance: 0.0
  precision: float32
data:
  validation_fraction: null
  check_poses: true
  many_species: false
maps:
  num_prototypes: 0
  num_changes: 4
  box_size: 128
