title: Classifying particles, simulated
setup: |
  The three [presets](particles.md#simulated-particles) stand in for CryoBench's Tomotwin-100, IgG-1D and IgG-RL. Each has 100 classes,
  50,000 particles at box 48 and SNR 0.1, and 5,000 fresh ones to test on. Chance is 1%. Encoders without poses get centred,
  phase-flipped images, mirrored and at any angle. The mixture chooses the learning rates.
learned_above: 0.015
margin: 0.005
seconds: 60
probe_share: 0.15
recipe:
  data: {value_scale: standardised, centre_by_shifts: true, flip_phases: true}
  augmentation: {flip: true, tilt: 180}
  training: {batch_size: 128, learning_rate: 0.012, weight_decay: 0.05}
encoders:
  mlp:
    title: MLP
    recipe:
      model: {token_kind: pixels, patch_size: 48, hidden_size: 256}
      training: {optimizer: adamw, learning_rate: 0.003}
  cartesian_vit:
    title: Cartesian ViT
    recipe:
      model: {token_kind: spectral, grid_kind: cartesian, <<: &band {representation: amplitude_phase, max_frequency: 0.66, patch_size: 8, hidden_size: 96, pooling: cls}}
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
      model: {token_kind: spectral, <<: *band}
  spokes:
    title: Spokes
    recipe:
      model: {token_kind: spokes}
      augmentation: {tilt: 0}
  slices:
    title: Slices
    recipe:
      data: {value_scale: null, centre_by_shifts: null, flip_phases: null}
      augmentation: {flip: false, tilt: 0}
      training: {learning_rate: 0.006}
  ceiling:
    title: "Ceiling: a filter that knows the true volumes"
    ceiling: true
data:
  mixture: {title: Mixture, maker: particles, options: &mixture {structure: complexes, preset: mixture, count: 50000, test_count: 5000, box_size: 48, snr: 0.1}}
  hinge: {title: Hinge, maker: particles, options: &hinge {<<: *mixture, structure: 1hzh.pdb.gz, preset: hinge}}
  linker: {title: Linker, maker: particles, options: {<<: *hinge, preset: linker}}
  hinge_1: {title: "Hinge, SNR 1", maker: particles, options: {<<: *hinge, snr: 1}}
  mixture_0.01: {title: "Mixture, SNR 0.01", maker: particles, options: {<<: *mixture, snr: 0.01}}
cases:
  - {data: [mixture, hinge, linker], encoders: [mlp, cartesian_vit, pixel_vit, resnet, paper, spokes, slices, ceiling]}
  - {data: [hinge_1, mixture_0.01], encoders: [mlp, cartesian_vit, resnet, paper, spokes]}
  - {data: [mixture], encoders: [paper], variant: real and imaginary, same_steps: true, recipe: {model: {representation: real_imaginary}}}
  - {data: [mixture], encoders: [paper], variant: no channel embedding, same_steps: true, recipe: {model: {channel_embedding: false}}}
  - {data: [hinge], encoders: [paper, mlp, cartesian_vit, resnet, spokes], variant: 6 minutes, seconds: 360, recipe: {training: {precision: bfloat16}}}
repeated:
  linker: [mlp, paper]
  mixture_0.01: [mlp, paper]
claims:
  - {text: NUViT beats the MLP and the Cartesian ViT on a mixture, data: [mixture], first: paper, others: &rivals [mlp, cartesian_vit]}
  - {text: And on a hinge, data: [hinge], first: "paper, 6 minutes", others: ["mlp, 6 minutes", "cartesian_vit, 6 minutes"]}
  - {text: And on the hinge at SNR 1, data: [hinge_1], first: paper, others: *rivals}
  - {text: And on a linker, data: [linker], first: paper, others: *rivals}
  - {text: And on the mixture at SNR 0.01, data: [mixture_0.01], first: paper, others: *rivals}
  - {text: Amplitude and phase help, data: [mixture], first: paper, others: ["paper, real and imaginary"]}
  - {text: The channel embedding helps, data: [mixture], first: paper, others: ["paper, no channel embedding"]}
  - {text: "Ours: spokes beat every other encoder without poses", data: [mixture], first: spokes, others: [mlp, cartesian_vit, pixel_vit, resnet, paper]}
  - {text: "Ours: and on the hinge", data: [hinge], first: "spokes, 6 minutes", others: ["mlp, 6 minutes", "cartesian_vit, 6 minutes", "resnet, 6 minutes", "paper, 6 minutes"]}
