title: Brain tumours
setup: |
  The real slices and the five folds of [the MRI study](results.md#mri), with the augmentation that NUViT's trials choose
  for them. Each fold is run with three seeds. The learning rates were chosen on fold 4, and NUViT's default shape on folds
  3 and 4, which are also test folds here.
seconds: 28
recipe:
  model: {image_size: 64}
  augmentation: {shift: 0.0625, tilt: 10, zoom: 0.1, mirror: 0.5, contrast: 0.2, calm_fraction: 0.15}
  training: {batch_size: 64, weight_decay: 0.2, label_smoothing: 0.1, class_balance: 1, precision: bfloat16}
encoders:
  resnet:
    title: ResNet
    network: resnet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels}
      training: {learning_rate: 0.009}
  best:
    title: NUViT, wave packets
    recipe:
      training: {learning_rate: 0.003}
data:
  fold_5: {title: Fold 5, maker: tumour_slices, options: {test_fold: 5}}
  fold_1: {title: Fold 1, maker: tumour_slices, options: {test_fold: 1}}
  fold_2: {title: Fold 2, maker: tumour_slices, options: {test_fold: 2}}
  fold_3: {title: Fold 3, maker: tumour_slices, options: {test_fold: 3}}
  fold_4: {title: Fold 4, maker: tumour_slices, options: {test_fold: 4}}
cases:
  - {data: &folds [fold_5, fold_1, fold_2, fold_3, fold_4], encoders: &both [resnet, best]}
repeated: {fold_1: *both, fold_2: *both, fold_3: *both, fold_4: *both, fold_5: *both}
tables:
  test_accuracy: Test accuracy
averages:
  All folds: *folds
claims:
  - {text: "Ours: wave packets beat the ResNet", data: *folds, first: best, others: [resnet]}
