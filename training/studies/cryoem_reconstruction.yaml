title: Reconstruction, simulated
setup: |
  The three presets, each with 100 states, 20,000 particles at box 32 and SNR 0.1, and 2,000 unseen ones. Every encoder has the
  same grid decoder, which uses the poses, and no prototypes. Those without poses get centred, phase-flipped images and
  [`guide_volumes`](methods.md#reconstruction). The score is the FSC-AUC of unseen particles, which is at most 0.469 here.
task: reconstruction
score: fsc_auc
margin: 0.003
seconds: 50
probe_share: 0.3
recipe:
  guide_volumes: true
  data: {validation_fraction: 0.03, check_poses: false, many_species: false}
  model: {image_size: 32}
  training: {batch_size: 128, learning_rate: 0.004}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 32, hidden_size: 128, pooling: mean}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, hidden_size: 96}
  resnet:
    title: ResNet
    widths: [16, 32, 64, 128]
    recipe:
      model: {token_kind: pixels, hidden_size: 128}
  paper:
    title: Paper's tokens
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, hidden_size: 96}
  spokes:
    title: Spokes
    recipe:
      model: {token_kind: spokes}
  slices:
    title: Slices
    recipe:
      guide_volumes: false
      training: {learning_rate: 0.012}
  ceiling:
    title: Backprojection by true label
    ceiling: true
data:
  hinge: {title: Hinge, maker: particles, options: &hinge {structure: 1hzh.pdb.gz, preset: hinge, count: 20000, test_count: 2000, box_size: 32, snr: 0.1}}
  linker: {title: Linker, maker: particles, options: {<<: *hinge, preset: linker}}
  mixture: {title: Mixture, maker: particles, options: {<<: *hinge, structure: complexes, preset: mixture}}
cases:
  - {data: [hinge, linker], encoders: &all [mlp, cartesian_vit, resnet, paper, spokes, slices, ceiling]}
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on a hinge, data: [hinge], first: paper, others: &rivals [mlp, cartesian_vit]}
