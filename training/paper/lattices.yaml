# NUViT-S on the lattices: nuvit train LATTICES --recipe training/paper/lattices.yaml --out RUN
# NOT RUN. It is sized for a GPU, and is tested only for a few steps on stand-in data.
# Our readings: the images' size, the representation and the optimiser, which are those of the paper's other studies.
model:
  token_kind: spectral
  representation: amplitude_phase
  image_size: 128
  num_shells: 128
  num_angles: 128
  max_frequency: 1.0
  patch_size: 16
  hidden_size: 384
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 1536
  initializer_range: 0.02
  pooling: cls
augmentation:
  shift: 0
  flip: false
  turn: false
  tilt: 0
  zoom: 0
  mirror: 0
  contrast: 0
training:
  epochs: 100
  batch_size: 64
  optimizer: adamw
  learning_rate: 1.0e-4
  weight_decay: 0
  warmup_fraction: 0
  decay_fraction: 0
  label_smoothing: 0
  class_balance: 0
