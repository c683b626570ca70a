# The paper's set-up for OASIS-1: nuvit train OASIS --recipe training/paper/oasis.yaml --out RUN
# NOT RUN ON OASIS. It is sized for a GPU, and is tested only for a few steps on a made-up folder of that layout.
# The paper's summary gives the model and the score. The slices, the schedule (that of its CIFAR runs) and the
# "realistic MRI conditions" (noise, undersampling and a varying phase) are our reading.
data:
  num_slices: 8
  slice_plane: axial
  validation_fraction: 0.2
model:
  token_kind: spectral
  representation: amplitude_phase
  image_size: 128
  num_shells: 128
  num_angles: 128
  patch_size: 16
  hidden_size: 384
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 1536
  initializer_range: 0.02
  pooling: cls
augmentation:
  mri:
    sampling: cartesian
    acceleration: 4
    coils: 1
    noise: 0.02
training:
  epochs: 100
  batch_size: 8
  optimizer: adamw
  learning_rate: 1.0e-4
  weight_decay: 0
  label_smoothing: 0
