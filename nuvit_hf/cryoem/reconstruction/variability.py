"""Which changes of a map are real: a test on Fourier pixels that the encoder did not see.

Every latent has been fitted to its own image's noise, so maps made from the latents show states even for a rigid
molecule, and half sets agree on them. Here, on particles that were not trained on, each pixel is predicted from a
latent that was inferred without it. Only true variability can predict it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy import ndimage

from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.models.particle_batch import CPU, ParticleBatch, disc_shells
from nuvit_hf.models.particle_volumes import CONTRAST_DEVIATION

FOLDS = 5
SIGNIFICANT = 4.0  # standard errors, for the verdict
_SIGNIFICANT_CHANGE, _SIGNIFICANT_SHELL = 3.0, 2.0
_SHELL_WINDOW = 5
_POOLING = 30.0  # evidence, in units of noise, below which a shell's gain leans on its change's overall gain
_LOCAL_BLUR = 0.03  # of the box

# From particles and the (B, P) pixels to hide: the particles' (B, J) features, and the (B, 7) errors of contrast and
# pose that would best explain them if the molecule were rigid.
Inference = Callable[[ParticleBatch, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class Verdict(NamedTuple):
    """The test's result.

    Attributes:
        evidence: How many standard errors better than chance the hidden pixels are predicted.
        nats_per_particle: How much the changes that passed raise their log likelihood.
        gains: `(J, D // 2)` factors for each change's shells; 0 for what failed.
    """

    evidence: float
    nats_per_particle: float
    gains: torch.Tensor

    def summary(self) -> dict[str, float]:
        """Return what a run records."""
        return {
            "variability_found": bool(self.gains.any()),
            "evidence_standard_errors": self.evidence,
            "evidence_needed": SIGNIFICANT,
            "held_out_nats_per_particle": self.nats_per_particle,
            "changes_kept": int(self.gains.any(1).sum()),
            "changes_tested": len(self.gains),
        }


class HeldOutTest:
    """Scores J changes of the map. `nuisances` holds the consensus's changes under errors, on the encoder's box."""

    def __init__(self, changes: Projector, nuisances: Projector, infer: Inference) -> None:
        self.changes, self.nuisances, self.infer = changes, nuisances, infer
        self.shells = disc_shells(changes.box_size, CPU)
        self.matches, self.energies = torch.zeros(2, changes.box_size // 2, changes.table.shape[2])
        self.scores: list[torch.Tensor] = []
        self.generator = torch.Generator().manual_seed(0)

    def add(self, band: ParticleBatch, residual: ParticleBatch) -> None:
        """Add particles: as the encoder reads them, and less the consensus on the changes' box."""
        folds = torch.randint(FOLDS, band.ctf.shape, generator=self.generator)
        features, errors = (
            torch.stack(values, 1)[torch.arange(len(folds))[:, None], folds][:, :, None]
            for values in zip(*(self.infer(band, folds == fold) for fold in range(FOLDS)), strict=True)
        )
        predictions = self.changes(residual)
        inside = predictions[:, : folds.shape[1]].mul_(features)
        predictions[:, folds.shape[1] :] *= self.infer(band, folds < 0)[0][:, None, None]  # all unseen
        self.matches.index_add_(0, self.shells, (predictions * residual.spectra[..., None]).sum((0, 2)))
        self.energies.index_add_(0, self.shells, predictions.square().sum((0, 2)))
        # The verdict counts only what the best rigid explanation of the other pixels leaves.
        errors[..., 0] += 1 / CONTRAST_DEVIATION
        unexplained = band.spectra - (self.nuisances(band) * errors).sum(3)
        self.scores.append((inside.sum(3) * unexplained).sum((1, 2)))

    def verdict(self) -> Verdict:
        """Keep the changes and shells that predict hidden pixels, each scaled to predict them best."""
        scores, matches, energies = torch.cat(self.scores), self.matches.T, self.energies.T + 1e-12
        evidence = float(scores.mean() / scores.std().clamp(min=1e-30)) * math.sqrt(len(scores))
        passed = (matches.sum(1) > _SIGNIFICANT_CHANGE * energies.sum(1).sqrt()) & (evidence > SIGNIFICANT)
        near_matches, near_energies = (
            torch.avg_pool1d(values * passed[:, None], _SHELL_WINDOW, 1, _SHELL_WINDOW // 2) * _SHELL_WINDOW
            for values in (matches, energies)
        )
        overall = matches.sum(1, keepdim=True) / energies.sum(1, keepdim=True)
        gains = ((near_matches + _POOLING * overall) / (near_energies + _POOLING)).clamp(0, 1)
        gains *= passed[:, None] & (near_matches.sum(0) > _SIGNIFICANT_SHELL * near_energies.sum(0).sqrt())
        return Verdict(evidence, float((gains * matches - gains**2 * energies / 2).sum()) / len(scores), gains)


def local_reliability(halves: torch.Tensor) -> torch.Tensor:
    """Return the `(D, D, D)` share of the local variance of `(2, J, D, D, D)` changes on which the halves agree."""
    shared, total = (
        torch.from_numpy(ndimage.gaussian_filter(values.sum(0).numpy(), _LOCAL_BLUR * halves.shape[-1]))
        for values in (halves[0] * halves[1], halves.mean(0).square())
    )
    return (shared / total.clamp(min=1e-30)).clamp(0, 1)
