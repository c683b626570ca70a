title: Reconstruction, simulated
setup: |
  The three presets, each with 100 states and 20,000 particles at box 32 and SNR 0.1, and 2,000 unseen ones. The hinge and
  the linker are also run at SNR 1, where encoders without poses have more to go on. That hinge chooses the learning rates,
  by trials as long as a run, since the ViTs have barely begun to learn in a shorter one. Every encoder
  has the same decoder, which uses the poses; only the encoders marked † see them too. The others see the centred,
  phase-flipped image. No run has prototypes, which would bypass its encoder. A run whose states fail the
  [test against invented states](reconstruction.md) gives the consensus. FSC-AUC is unmasked, at most 0.469 here, and
  over one particle of each state. Spoke tokens have their default [`guide_volumes`](reconstruction.md#without-poses-in-the-encoder),
  which the other encoders lack, and choose their rate at SNR 0.1.

  The paper's decoder, a coordinate MLP, gets 30 core-minutes on 100,000 particles of the hinge at SNR 1, which is 20 to
  30 epochs. Ours has 3 layers of width 128, and its latents are scored through the same closed-form maps. The paper runs
  it at box 128 or more, on far noisier particles.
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
    title: ViT on the Cartesian spectrum
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, hidden_size: 96}
  pixel_vit:
    title: ViT on pixels
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  paper:
    title: NUViT, the paper's tokens
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, hidden_size: 96}
  spokes:
    title: NUViT, spoke tokens
    recipe:
      model: {token_kind: spokes}
      training: {learning_rate: 0.012}
  best:
    title: NUViT, our default
    recipe:
      training: {learning_rate: 0.012}
  ceiling:
    title: Backprojection by true label
    network: ceiling
data:
  hinge: {title: "Hinge, SNR 0.1", maker: particles, options: &hinge {structure: 1hzh.pdb.gz, preset: hinge, count: 20000, test_count: 2000, box_size: 32, snr: 0.1}}
  hinge_1: {title: "Hinge, SNR 1", maker: particles, options: {<<: *hinge, snr: 1}}
  hinge_large: {title: "Hinge, SNR 1, 100,000", maker: particles, options: {<<: *hinge, snr: 1, count: 100000}}
  linker: {title: "Linker, SNR 0.1", maker: particles, options: {<<: *hinge, preset: linker}}
  linker_1: {title: "Linker, SNR 1", maker: particles, options: {<<: *hinge, preset: linker, snr: 1}}
  mixture: {title: "Mixture, SNR 0.1", maker: particles, options: {<<: *hinge, structure: complexes, preset: mixture}}
cases:
  - data: [hinge_1, hinge, linker, linker_1]
    encoders: [mlp, cartesian_vit, pixel_vit, paper, best, ceiling]
  - data: [mixture]
    encoders: [mlp, cartesian_vit, pixel_vit, paper, best, ceiling]
    variant: wide decoder
    recipe:
      model: {num_volumes: 56, latent_size: 20, decoder_size: 256}
      maps: {num_changes: 64}
  - {data: [hinge], encoders: [paper, mlp, cartesian_vit], variant: 5 minutes, seconds: 300}
  - {data: [hinge], encoders: [spokes]}
  - {data: [hinge_large], encoders: [best, ceiling]}
  - data: [hinge_large]
    encoders: [paper, mlp, cartesian_vit, pixel_vit, best]
    variant: coordinate MLP
    seconds: 1800
    recipe:
      model: {decoder_kind: coordinates, decoder_size: 128, num_decoder_layers: 3}
repeated:
  linker_1: [mlp, paper]
  mixture: ["mlp, wide decoder", "cartesian_vit, wide decoder", "paper, wide decoder"]
tables:
  train_fsc_auc: FSC-AUC on the training particles
  test_fsc_auc: FSC-AUC on unseen particles
  test_consensus_fsc_auc: "The floor: FSC-AUC of the consensus"
  test_trustworthiness: Trustworthiness, on unseen particles
  test_continuity: Continuity, on unseen particles
  test_ari: ARI, on unseen particles
  test_ami: AMI, on unseen particles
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
  - {text: "Ours: an encoder with poses beats every one without", data: [hinge], first: best, others: [mlp, cartesian_vit, pixel_vit, paper]}
