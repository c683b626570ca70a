# The recipe of model_cards/nuvit-cryoem-reconstruction.
data:
  many_species: false
model:
  token_kind: slices
  image_size: 32
  num_volumes: 12
  latent_size: 6
training:
  epochs: 3
  batch_size: 256
