"""How much of each change of the map is real, judged on Fourier pixels that the encoder did not see.

Every latent has been fitted to its own image's noise, so maps made from the latents overstate the changes, and half
sets agree on that. Here, on particles that were not trained on, each pixel is predicted from a latent that was inferred
without it. Only the true part of a change can predict it.
"""

from collections.abc import Callable

import numpy as np
import torch

from nuvit_hf.cryoem.masks import blurred
from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.models.particle_batch import ParticleBatch, disc_shells
from nuvit_hf.train.rows import Rows

FOLDS = 5
_SIGNIFICANT_CHANGE, _SIGNIFICANT_SHELL = 3.0, 2.0  # standard errors
_SHELL_WINDOW = 5
_POOLING = 30.0  # evidence, in units of noise, below which a shell's gain leans on its change's overall gain
_LOCAL_BLUR = 0.03  # of the box

Inference = Callable[[ParticleBatch, torch.Tensor], torch.Tensor]  # particles and (B, P) pixels to hide -> (B, J)


class HeldOutGains:
    """Scores J changes of the map, each of which `infer` gives a weight in a particle.

    Attributes:
        matches, energies: `(D // 2, J)` sums over the particles, for each shell and change: of the predictions times
            the pixels that they predict, and of their squares.
    """

    def __init__(self, changes: Projector, infer: Inference) -> None:
        self.changes, self.infer = changes, infer
        self.shells = disc_shells(changes.box_size, changes.table.device)
        self.matches, self.energies = (
            changes.table.new_zeros(changes.box_size // 2, changes.table.shape[2]) for _ in range(2)
        )

    def add(self, rows: Rows, cropped: ParticleBatch, residual: ParticleBatch) -> None:
        """Add particles: as the encoder reads them, and less the consensus on the changes' box."""
        # Each row draws its own folds, so that the gains do not depend on how the rows are batched.
        drawn = np.stack([np.random.default_rng(row).integers(FOLDS, size=cropped.ctf.shape[1]) for row in rows])
        folds = torch.from_numpy(drawn).to(self.shells.device)
        features = torch.stack([self.infer(cropped, folds == fold) for fold in range(FOLDS)], 1)
        predictions = self.changes(residual)
        predictions[:, : folds.shape[1]] *= features[
            torch.arange(len(folds), device=folds.device)[:, None], folds, None
        ]
        predictions[:, folds.shape[1] :] *= self.infer(cropped, folds < 0)[:, None, None]  # all unseen
        self.matches.index_add_(0, self.shells, (predictions * residual.spectra[..., None]).sum((0, 2)))
        self.energies.index_add_(0, self.shells, predictions.square().sum((0, 2)))

    def gains(self, are_known: bool) -> torch.Tensor:
        """Return the `(J, D // 2)` factors with which each change's shells predict hidden pixels best.

        What predicts none gets 0, unless the changes `are_known` to be real: few of a rare state are held out.
        """
        matches, energies = self.matches.T.cpu(), self.energies.T.cpu() + 1e-12
        passed = (matches.sum(1) > _SIGNIFICANT_CHANGE * energies.sum(1).sqrt())[:, None] | are_known
        near_matches, near_energies = (
            torch.avg_pool1d(values * passed, _SHELL_WINDOW, 1, _SHELL_WINDOW // 2) * _SHELL_WINDOW
            for values in (matches, energies)
        )
        prior = _POOLING * are_known
        overall = (matches.sum(1, keepdim=True) + prior) / (energies.sum(1, keepdim=True) + prior)
        gains = ((near_matches + _POOLING * overall) / (near_energies + _POOLING)).clamp(0, 1)
        return gains * passed * ((near_matches.sum(0) > _SIGNIFICANT_SHELL * near_energies.sum(0).sqrt()) | are_known)


def local_reliability(products: torch.Tensor) -> torch.Tensor:
    """Return the `(D, D, D)` share of the changes' local variance on which their half maps agree.

    Args:
        products: `(2, D, D, D)` sums over the changes: of the product of the two halves, and of their mean's square.
    """
    agreed, whole = blurred(products, _LOCAL_BLUR)
    return (agreed / whole.clamp(min=1e-30)).clamp(0, 1)
