title: MRI
setup: |
  Cheng et al.'s 3,064 real slices of brain tumours, in three classes, at 64². The paper grades dementia in OASIS, which
  is not open data. Each run tests on one of the authors' five folds of patients, validates on the one before and trains
  on three. The learning rates were chosen on fold 4, which is also one run's test fold. Undersampled runs test on fold 5,
  and both train and test on simulated Cartesian k-space of 128², from 4 coils with 1% noise. Every encoder gets its
  zero-filled image, since that is how NUViT reads k-space too.
seconds: 60
recipe:
  model: {image_size: 64}
  augmentation: {shift: 0.0625, tilt: 10, zoom: 0.1, flip: true, contrast: 0.2}
  training: {batch_size: 64, learning_rate: 0.006, weight_decay: 0.2, label_smoothing: 0.1, class_balance: 1, precision: bfloat16}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 64, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: ViT on the Cartesian spectrum
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, patch_size: 16, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: ViT on pixels
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  paper:
    title: NUViT, the paper's tokens
    recipe:
      model: {token_kind: spectral, patch_size: 16, hidden_size: 96, pooling: cls}
data:
  fold_5: {title: Fold 5, maker: tumour_slices, options: {test_fold: 5}}
  fold_1: {title: Fold 1, maker: tumour_slices, options: {test_fold: 1}}
  fold_2: {title: Fold 2, maker: tumour_slices, options: {test_fold: 2}}
  fold_3: {title: Fold 3, maker: tumour_slices, options: {test_fold: 3}}
  fold_4: {title: Fold 4, maker: tumour_slices, options: {test_fold: 4}}
  kspace_4x: {title: 4×, maker: tumour_slices, options: {test_fold: 5, coils: 4, acceleration: 4}}
  kspace_8x: {title: 8×, maker: tumour_slices, options: {test_fold: 5, coils: 4, acceleration: 8}}
  kspace_16x: {title: 16×, maker: tumour_slices, options: {test_fold: 5, coils: 4, acceleration: 16}}
cases:
  - data: [fold_5, fold_1, fold_2, fold_3, fold_4, kspace_4x, kspace_8x, kspace_16x]
    encoders: [mlp, cartesian_vit, pixel_vit, paper]
repeated: {kspace_4x: &close [mlp, paper], kspace_8x: *close, kspace_16x: *close}
tables:
  test_accuracy: Test accuracy
  train_accuracy: Training accuracy
averages:
  All folds: &folds [fold_1, fold_2, fold_3, fold_4, fold_5]
claims:
  - {text: NUViT leads the MLP and the Cartesian ViT, data: *folds, first: paper, others: [mlp, cartesian_vit]}
  - {text: And when undersampled, data: [kspace_4x, kspace_8x, kspace_16x], first: paper, others: [mlp, cartesian_vit]}
