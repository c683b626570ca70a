# The recipe of `make demo`: the paper's tokens in a small encoder. Orientation and place mean nothing in a lattice.
model:
  token_kind: spectral
  representation: amplitude_phase
  max_frequency: 0.75
  num_shells: 32
  num_angles: 64
  patch_size: 16
  hidden_size: 64
augmentation:
  shift: 0
  turn: true
training:
  epochs: 10
  batch_size: 64
