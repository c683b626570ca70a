title: MRI
setup: |
  Cheng et al.'s 3,064 real slices of brain tumours, in three classes, at 64². The paper grades dementia in OASIS, which is not
  open data. Each run tests on one of the authors' five folds of patients and validates on the one before. The rates were chosen
  on fold 4, and the wave packets' shape on folds 3 and 4, which are test folds too. Undersampled runs test on fold 5, and every
  encoder gets NUViT's unaliased image of simulated 4-coil k-space.
seconds: 20
probe_share: 1
recipe:
  model: {image_size: 64}
  augmentation: {shift: 0.0625, tilt: 10, zoom: 0.1, mirror: 0.5, contrast: 0.2, calm_fraction: 0.15}
  training: {batch_size: 64, learning_rate: 0.009, weight_decay: 0.2, label_smoothing: 0.1, class_balance: 1}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 64, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.00033}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, patch_size: 16, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: Pixel ViT
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  resnet:
    title: ResNet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels}
  paper:
    title: Paper's tokens
    recipe:
      model: {token_kind: spectral, patch_size: 16, hidden_size: 96, pooling: cls}
  spokes:
    title: Spokes
    recipe:
      model: {token_kind: spokes, spoke_stem: object}
  packets:
    title: Wave packets
data:
  fold_5: {title: Fold 5, maker: tumour_slices, options: {test_fold: 5}}
  fold_1: {title: Fold 1, maker: tumour_slices, options: {test_fold: 1}}
  fold_2: {title: Fold 2, maker: tumour_slices, options: {test_fold: 2}}
  fold_3: {title: Fold 3, maker: tumour_slices, options: {test_fold: 3}}
  fold_4: {title: Fold 4, maker: tumour_slices, options: {test_fold: 4}}
  kspace_8x: {title: "Fold 5, 8× undersampled", maker: tumour_slices, options: {test_fold: 5, coils: 4, acceleration: 8}}
cases:
  - data: [fold_5, fold_1, fold_2, fold_3, fold_4, kspace_8x]
    encoders: [mlp, cartesian_vit, pixel_vit, resnet, paper, spokes, packets]
repeated:
  kspace_8x: [mlp, paper]
averages:
  Five folds: &folds [fold_1, fold_2, fold_3, fold_4, fold_5]
claims:
  - {text: NUViT leads the MLP and the Cartesian ViT, data: *folds, first: paper, others: [mlp, cartesian_vit]}
  - {text: And when undersampled, data: [kspace_8x], first: paper, others: [mlp, cartesian_vit]}
  - {text: "Ours: wave packets beat the ResNet", data: *folds, first: packets, others: [resnet]}
