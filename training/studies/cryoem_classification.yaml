title: Classifying particles, simulated
setup: |
  The three [presets](simulating-particles.md), each with 100 classes, 50,000 particles at box 48, and 5,000 fresh ones to
  test on. They stand in for CryoBench's Tomotwin-100, IgG-1D and IgG-RL, at box 128 or more; our 100 complexes are smaller
  and more alike than Tomotwin's. Chance is 1%. Rows marked † use each particle's pose and CTF, which the paper's encoders
  do not. The others get shifts of 2 pixels, quarter turns and flips. They barely leave chance on the hinge and the
  linker at SNR 0.1, so those are also run for 5 minutes, and at SNR 1. The mixture chooses the learning rates, and an
  encoder that stays at chance elsewhere might leave it at another rate.
learned_above: 0.015
seconds: 60
recipe:
  augmentation: {shift: 0.04, turn: true}
  training: {batch_size: 128, learning_rate: 0.006, precision: bfloat16}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 48, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.001}
  cartesian_vit:
    title: ViT on the Cartesian spectrum
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, representation: amplitude_phase, patch_size: 12, hidden_size: 96, pooling: cls}
  pixel_vit:
    title: ViT on pixels
    recipe:
      model: {token_kind: pixels, patch_size: 8, hidden_size: 96}
  paper:
    title: NUViT, the paper's tokens
    recipe:
      model: {token_kind: spectral, representation: amplitude_phase, patch_size: 12, hidden_size: 96, pooling: cls}
  best:
    title: NUViT, our default
  ceiling:
    title: "Ceiling: a filter that knows the true volumes"
    network: ceiling
data:
  mixture: {title: "Mixture, SNR 0.1", maker: particles, options: &mixture {structure: complexes, preset: mixture, count: 50000, test_count: 5000, box_size: 48, snr: 0.1}}
  mixture_0.03: {title: "0.03", maker: particles, options: {<<: *mixture, snr: 0.03}}
  mixture_0.01: {title: "0.01", maker: particles, options: {<<: *mixture, snr: 0.01}}
  hinge: {title: "Hinge, SNR 0.1", maker: particles, options: &hinge {<<: *mixture, structure: 1hzh.pdb.gz, preset: hinge}}
  hinge_0.03: {title: "0.03", maker: particles, options: {<<: *hinge, snr: 0.03}}
  hinge_0.01: {title: "0.01", maker: particles, options: {<<: *hinge, snr: 0.01}}
  linker: {title: "Linker, SNR 0.1", maker: particles, options: {<<: *hinge, preset: linker}}
  hinge_1: {title: "Hinge, SNR 1", maker: particles, options: {<<: *hinge, snr: 1}}
  linker_1: {title: "Linker, SNR 1", maker: particles, options: {<<: *hinge, preset: linker, snr: 1}}
cases:
  - data: [mixture, hinge, linker, mixture_0.01, hinge_0.01, mixture_0.03, hinge_0.03, hinge_1, linker_1]
    encoders: [mlp, cartesian_vit, pixel_vit, paper, best, ceiling]
  - {data: [mixture, hinge, hinge_1], encoders: [paper], variant: log amplitude, same_steps: true, recipe: {model: {representation: log_amplitude_phase}}}
  - {data: [mixture, hinge, hinge_1], encoders: [paper], variant: real and imaginary, same_steps: true, recipe: {model: {representation: real_imaginary}}}
  - {data: [mixture, hinge, hinge_1], encoders: [paper], variant: no channel embedding, same_steps: true, recipe: {model: {channel_embedding: false}}}
  - {data: [linker, hinge], encoders: [paper, mlp, cartesian_vit, pixel_vit], variant: 5 minutes, seconds: 300}
repeated:
  mixture: [paper, "paper, real and imaginary", "paper, no channel embedding"]
  mixture_0.01: [mlp, paper]
  hinge_1: [paper, "paper, no channel embedding"]
tables:
  test_accuracy: Top-1 test accuracy
  test_top5_accuracy: Top-5 test accuracy
  train_accuracy: Top-1 training accuracy
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on a mixture, data: [mixture], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on a hinge at SNR 1, data: [hinge_1], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on a linker at SNR 1, data: [linker_1], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on the hinge at SNR 0.1, data: [hinge], first: "paper, 5 minutes", others: &longer ["mlp, 5 minutes", "cartesian_vit, 5 minutes"]}
  - {text: And on the linker at SNR 0.1, data: [linker], first: "paper, 5 minutes", others: *longer}
  - {text: And on the mixture at SNR 0.01, data: [mixture_0.01], first: paper, others: [mlp, cartesian_vit]}
  - {text: And on the hinge at SNR 0.01, data: [hinge_0.01], first: paper, others: [mlp, cartesian_vit]}
  - {text: Amplitude and phase help on the mixture, data: [mixture], first: paper, others: ["paper, real and imaginary"]}
  - {text: The channel embedding helps on the mixture, data: [mixture], first: paper, others: ["paper, no channel embedding"]}
  - {text: Amplitude and phase help on the hinge at SNR 1, data: [hinge_1], first: paper, others: ["paper, real and imaginary"]}
  - {text: The channel embedding helps on the hinge at SNR 1, data: [hinge_1], first: paper, others: ["paper, no channel embedding"]}
  - {text: "Ours: poses beat every encoder without them", data: [mixture], first: best, others: [mlp, cartesian_vit, pixel_vit, paper]}
