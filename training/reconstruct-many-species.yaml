# For `nuvit reconstruct` on a mixture of up to about 100 unrelated species.
model:
  num_volumes: 56
  latent_size: 20
  hidden_size: 96
  num_hidden_layers: 1
  decoder_size: 256
training:
  epochs: 4
  learning_rate: 0.01
maps:
  num_prototypes: 200
  num_changes: 64
