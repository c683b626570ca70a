"""Which changes of a map are real: a test on Fourier pixels that the encoder did not see.

Every latent has been fitted to its own image's noise, so maps made from the latents show states even for a rigid
molecule, and half sets agree on them. Here, on particles that were not trained on, each pixel is predicted from a
latent that was inferred without it. Only true variability can predict it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.models.particle_batch import ParticleBatch, disc_shells
from nuvit_hf.models.particle_volumes import CONTRAST_DEVIATION
from nuvit_hf.train.rows import Rows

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
    """Scores J changes of the map. `nuisances` holds the consensus's changes under errors, on the encoder's box.

    Attributes:
        matches, energies: `(D // 2, J)` sums over the particles, for each shell and change: of the predictions times
            the pixels that they predict, and of their squares.
    """

    def __init__(self, changes: Projector, nuisances: Projector, infer: Inference) -> None:
        self.changes, self.nuisances, self.infer = changes, nuisances, infer
        self.shells = disc_shells(changes.box_size, changes.table.device)
        self.matches, self.energies = (
            changes.table.new_zeros(changes.box_size // 2, changes.table.shape[2]) for _ in range(2)
        )

    def add(self, rows: Rows, cropped: ParticleBatch, residual: ParticleBatch) -> torch.Tensor:
        """Add particles: as the encoder reads them, and less the consensus on the changes' box.

        Returns:
            `(B,)` scores, which are above 0 on average only if the changes predict hidden pixels.
        """
        # Each row draws its own folds, so that the verdict does not depend on how the rows are batched.
        drawn = np.stack([np.random.default_rng(row).integers(FOLDS, size=cropped.ctf.shape[1]) for row in rows])
        folds = torch.from_numpy(drawn).to(self.shells.device)
        features, errors = (
            torch.stack(values, 1)[torch.arange(len(folds), device=folds.device)[:, None], folds][:, :, None]
            for values in zip(*(self.infer(cropped, folds == fold) for fold in range(FOLDS)), strict=True)
        )
        predictions = self.changes(residual)
        inside = predictions[:, : folds.shape[1]].mul_(features)
        predictions[:, folds.shape[1] :] *= self.infer(cropped, folds < 0)[0][:, None, None]  # all unseen
        self.matches.index_add_(0, self.shells, (predictions * residual.spectra[..., None]).sum((0, 2)))
        self.energies.index_add_(0, self.shells, predictions.square().sum((0, 2)))
        # The verdict counts only what the best rigid explanation of the other pixels leaves.
        errors[..., 0] += 1 / CONTRAST_DEVIATION
        unexplained = cropped.spectra - (self.nuisances(cropped) * errors).sum(3)
        return (inside.sum(3) * unexplained).sum((1, 2))

    def verdict(self, scores: torch.Tensor) -> Verdict:
        """Keep the changes and shells that predict hidden pixels, each scaled to predict them best.

        `scores` are those of all `(N,)` particles that were added.
        """
        matches, energies = self.matches.T.cpu(), self.energies.T.cpu() + 1e-12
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


def local_reliability(products: torch.Tensor) -> torch.Tensor:
    """Return the `(D, D, D)` share of the changes' local variance on which their half maps agree.

    Args:
        products: `(2, D, D, D)` sums over the changes: of the product of the two halves, and of their mean's square.
    """
    size = products.shape[-1]
    blur = ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), _LOCAL_BLUR * size)  # along one axis, as a matrix
    for _ in range(3):
        products = torch.tensordot(products, torch.from_numpy(blur).to(products.device), ([1], [0]))
    return (products[0] / products[1].clamp(min=1e-30)).clamp(0, 1)
