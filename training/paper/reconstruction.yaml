# The paper's set-up for `nuvit reconstruct`: an encoder that is blind to poses, and a coordinate-MLP decoder.
# It is sized for a GPU, and has been run only for a few steps, at a small size, in the tests.
# For its ViT baseline, add `grid_kind: cartesian`. For its MLP, set `token_kind: pixels`, `patch_size: 128`
# and `pooling: mean`.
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
  latent_size: 8
  decoder_kind: coordinates
  decoder_size: 1024
  num_decoder_layers: 3
  num_volumes: 1
training:
  epochs: 20
  batch_size: 64
  optimizer: adamw
  learning_rate: 1e-4
  weight_decay: 0
