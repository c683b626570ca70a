title: Reconstruction, simulated
setup: |
  The three presets, each with 100 states, 20,000 particles at box 32 and 2,000 unseen ones. The score is the FSC-AUC of the unseen
  ones, which is at most 0.469 here. Every encoder has the same decoder, which uses the poses. Those without poses see centred,
  phase-flipped images, and only spokes have [`guide_volumes`](methods.md#reconstruction). The paper's decoder, a coordinate MLP,
  gets 30 minutes. **These rows predate the junk class and the present test of variability, and lack the ResNet.**
task: reconstruction
score: fsc_auc
margin: 0.003
seconds: 60
probe_share: 1
recipe:
  data: {validation_fraction: 0.03, check_poses: false, many_species: false}
  model: {image_size: 32}
  training: {batch_size: 128, learning_rate: 0.004, precision: bfloat16}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 32, hidden_size: 128, pooling: mean}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, hidden_size: 96}
  pixel_vit:
    title: Pixel ViT
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  paper:
    title: Paper's tokens
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, hidden_size: 96}
  spokes:
    title: Spokes
    recipe:
      model: {token_kind: spokes}
      training: {learning_rate: 0.012}
  slices:
    title: Slices
    recipe:
      training: {learning_rate: 0.012}
  ceiling:
    title: "Ceiling: backprojection by true label"
    ceiling: true
data:
  hinge: {title: "Hinge, SNR 0.1", maker: particles, options: &hinge {structure: 1hzh.pdb.gz, preset: hinge, count: 20000, test_count: 2000, box_size: 32, snr: 0.1}}
  hinge_1: {title: "Hinge, SNR 1", maker: particles, options: {<<: *hinge, snr: 1}}
  hinge_large: {title: "Hinge, SNR 1, 100,000", maker: particles, options: {<<: *hinge, snr: 1, count: 100000}}
  linker: {title: "Linker, SNR 0.1", maker: particles, options: {<<: *hinge, preset: linker}}
  linker_1: {title: "Linker, SNR 1", maker: particles, options: {<<: *hinge, preset: linker, snr: 1}}
  mixture: {title: "Mixture, SNR 0.1", maker: particles, options: {<<: *hinge, structure: complexes, preset: mixture}}
cases:
  - data: [hinge_1, hinge, linker, linker_1]
    encoders: [mlp, cartesian_vit, pixel_vit, paper, slices, ceiling]
  - data: [mixture]
    encoders: [mlp, cartesian_vit, pixel_vit, paper, slices, ceiling]
    variant: wide decoder
    recipe:
      model: {num_volumes: 56, latent_size: 20, decoder_size: 256}
      maps: {num_changes: 64}
  - {data: [hinge], encoders: [paper, mlp, cartesian_vit], variant: 5 minutes, seconds: 300}
  - {data: [hinge], encoders: [spokes]}
  - {data: [hinge_large], encoders: [slices, ceiling]}
  - data: [hinge_large]
    encoders: [paper, mlp, cartesian_vit, pixel_vit, slices]
    variant: coordinate MLP
    seconds: 1800
    recipe:
      model: {decoder_kind: coordinates, decoder_size: 128, num_decoder_layers: 3}
repeated:
  linker_1: [mlp, paper]
  mixture: ["mlp, wide decoder", "cartesian_vit, wide decoder", "paper, wide decoder"]
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on a hinge's unseen particles at SNR 1, data: [hinge_1], first: paper, others: [mlp, cartesian_vit]}
  - {text: And at SNR 0.1, data: [hinge], first: "paper, 5 minutes", others: ["mlp, 5 minutes", "cartesian_vit, 5 minutes"]}
  - {text: And on a linker's at SNR 1, data: [linker_1], first: paper, others: [mlp, cartesian_vit]}
  - {text: And at SNR 0.1, data: [linker], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on a mixture's, data: [mixture], first: "paper, wide decoder", others: ["mlp, wide decoder", "cartesian_vit, wide decoder"]}
  - &coordinates
    text: And on the hinge with the paper's decoder
    data: [hinge_large]
    first: paper, coordinate MLP
    others: ["mlp, coordinate MLP", "cartesian_vit, coordinate MLP"]
  - {text: NUViT's latents follow the ring best at SNR 1, data: [hinge_1], first: paper, others: [mlp, cartesian_vit], column: test_trustworthiness}
  - {<<: *coordinates, text: And with the paper's decoder, column: test_trustworthiness}
  - text: NUViT's latents cluster a mixture best
    data: [mixture]
    first: paper, wide decoder
    others: ["mlp, wide decoder", "cartesian_vit, wide decoder"]
    column: test_ari
  - {text: "Ours: spoke tokens leave the floor at SNR 0.1", data: [hinge], first: spokes, others: [mlp, cartesian_vit, pixel_vit, paper]}
  - {text: "Ours: an encoder with poses beats every one without", data: [hinge], first: slices, others: [mlp, cartesian_vit, pixel_vit, paper]}
