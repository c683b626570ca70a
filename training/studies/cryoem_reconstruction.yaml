title: Reconstruction, simulated
setup: |
  The three presets, each with 100 states, 20,000 particles at box 32 and 2,000 unseen ones. The score is the FSC-AUC of the unseen
  ones, which is at most 0.469 here. Every encoder has the same grid decoder, which uses the poses; the paper's coordinate decoder is
  not in this study. Encoders without poses see centred, phase-flipped images, and have [`guide_volumes`](methods.md#reconstruction).
  At SNR 0.1 the paper's tokens and both of its baselines stay at the floor, so most of its claims are judged at SNR 1.
task: reconstruction
score: fsc_auc
margin: 0.003
seconds: 60
probe_share: 1  # shorter trials favour high rates, at which the latents collapse
recipe:
  guide_volumes: true
  data: {validation_fraction: 0.03, check_poses: false, many_species: false}
  model: {image_size: 32}
  training: {batch_size: 128, learning_rate: 0.004, precision: float32}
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
    widths: [16, 32, 64, 96]
    recipe:
      model: {token_kind: pixels, hidden_size: 96}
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
    title: "Ceiling: backprojection by true label"
    ceiling: true
data:
  hinge_1: {title: "Hinge, SNR 1", maker: particles, options: &hinge {structure: 1hzh.pdb.gz, preset: hinge, count: 20000, test_count: 2000, box_size: 32, snr: 1}}
  hinge: {title: "Hinge, SNR 0.1", maker: particles, options: {<<: *hinge, snr: 0.1}}
  linker_1: {title: "Linker, SNR 1", maker: particles, options: {<<: *hinge, preset: linker}}
  linker: {title: "Linker, SNR 0.1", maker: particles, options: {<<: *hinge, preset: linker, snr: 0.1}}
  mixture_1: {title: "Mixture, SNR 1", maker: particles, options: {<<: *hinge, structure: complexes, preset: mixture}}
  mixture: {title: "Mixture, SNR 0.1", maker: particles, options: {<<: *hinge, structure: complexes, preset: mixture, snr: 0.1}}
cases:
  - data: [hinge_1, hinge, linker_1, linker]
    encoders: &all [mlp, cartesian_vit, resnet, paper, spokes, slices, ceiling]
  - data: [mixture_1, mixture]
    encoders: *all
    variant: wide decoder
    recipe:
      model: {num_volumes: 32, latent_size: 20}
      maps: {num_changes: 32}
  - {data: [hinge], encoders: [paper, mlp, cartesian_vit, resnet, spokes], variant: 5 minutes, seconds: 300}
repeated:
  hinge_1: [mlp, paper]
  linker_1: [mlp, paper]
  mixture_1: ["mlp, wide decoder", "paper, wide decoder"]
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on a hinge's unseen particles at SNR 1, data: [hinge_1], first: paper, others: &rivals [mlp, cartesian_vit]}
  - {text: And at SNR 0.1, data: [hinge], first: "paper, 5 minutes", others: ["mlp, 5 minutes", "cartesian_vit, 5 minutes"]}
  - {text: And on a linker's at SNR 1, data: [linker_1], first: paper, others: *rivals}
  - &mixture {text: And on a mixture's at SNR 1, data: [mixture_1], first: "paper, wide decoder", others: ["mlp, wide decoder", "cartesian_vit, wide decoder"]}
  - {text: NUViT's latents follow the ring best at SNR 1, data: [hinge_1], first: paper, others: *rivals, column: test_trustworthiness}
  - {<<: *mixture, text: NUViT's latents cluster a mixture best at SNR 1, column: test_ari}
  - {text: "Ours: spokes beat every other encoder without poses, on the hinge at SNR 0.1", data: [hinge], first: spokes, others: [mlp, cartesian_vit, resnet, paper]}
  - {text: "Ours: an encoder with poses beats every one without", data: [hinge], first: slices, others: [mlp, cartesian_vit, resnet, paper, spokes]}
