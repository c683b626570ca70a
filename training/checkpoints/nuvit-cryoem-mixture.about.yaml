license: apache-2.0
dataset: simulated-protein-complexes
summary: Tells which of 100 protein complexes a simulated cryo-EM particle shows, from its image alone and at any angle.
use: |
  A demonstration of spoke tokens, and a start for `nuvit train --from`. Give it a square picture that is 280 Å wide, with
  the particle light on dark and within 22 Å of the middle along each axis. Its size in pixels, its brightness and its
  contrast do not matter. A class is the complex's place, from 1, among the structure files in order of name.
limits: |
  It knows 100 simulated complexes, and has never seen a real micrograph. They are smaller and more alike than those of
  CryoBench's Tomotwin-100, so the scores cannot be set beside those on it. A plain picture does not say how wide it is,
  so another width in Å, or the opposite sign, gives a wrong answer. Given a particle file, `nuvit predict` sees to both.
data: |
  100,000 particles simulated from 100 complexes of the Protein Data Bank, as prepared in haddocking/BM5-clean
  (Apache-2.0): box 48, SNR 0.1, white noise, and random views, shifts and defoci. The test split is 5,000 more, from
  another seed:

  ```sh
  nuvit simulate particles complexes --preset mixture --snr 0.1 --box-size 48 --count 5000 --seed 12 --out test
  ```
