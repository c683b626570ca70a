# The paper's set-up for CryoBench's IgG-1D: nuvit reconstruct PARTICLES --recipe THIS_FILE --out RUN
# NOT RUN. It is sized for a GPU, and is tested only for a few steps on stand-in data.
# Our readings: the box, the decoder's size and the optimiser's settings.
# For the ViT baseline add `grid_kind: cartesian`; for the MLP, `token_kind: pixels`, `patch_size: 128`, `pooling: mean`.
data:
  many_species: false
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
  latent_size: 8
  decoder_kind: coordinates
  decoder_size: 1024
  num_decoder_layers: 3
  num_volumes: 1
training:
  epochs: 20
  batch_size: 64
  optimizer: adamw
  learning_rate: 1.0e-4
  weight_decay: 0
  warmup_fraction: 0
  decay_fraction: 0
