# The recipe of model_cards/nuvit-cryoem-mixture. It uses no pose, shift or CTF, so that it takes plain images.
data:
  centre_by_shifts: false
  flip_phases: false
model:
  token_kind: spokes
  spoke_stem: object
  find_centre: true
  max_frequency: 0.58
  num_harmonics: 10
  hidden_size: 128
training:
  epochs: 11
  batch_size: 256
  weight_decay: 0.15
augmentation:
  noise: 0.2
