# The recipe of model_cards/nuvit-cryoem-igg1d.
model:
  token_kind: slices
  image_size: 48
  num_volumes: 48
  hidden_size: 64
  num_hidden_layers: 2
training:
  epochs: 8
  batch_size: 256
  precision: float32
