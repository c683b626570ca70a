license: apache-2.0
dataset: simulated-igg-hinge
summary: The latents and 3D maps of a simulated antibody whose Fab arm swings in a circle.
use: A demonstration and a regression test. For your own molecule, run `nuvit reconstruct`.
limits: |
  It knows one simulated molecule, and has never seen a real micrograph. The simulation follows the idea of CryoBench's
  IgG-1D, but these are not CryoBench's images, and the scores cannot be set beside those on it.
  `consensus_fsc_auc` is the floor of `fsc_auc`: what one map for all states gets.
data: |
  100,000 particles simulated from the antibody in Protein Data Bank entry 1HZH (CC0), with one Fab arm swung through
  360° in 100 steps: box 64, SNR 0.03, white noise and exact poses. The test split is 5,000 more, from another seed:

  ```sh
  nuvit simulate particles 1hzh.pdb.gz --preset hinge --snr 0.03 --count 5000 --seed 12 --out test
  ```
