"""Run a reconstruction's encoder over particles."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from nuvit_hf.analysis.prototypes import fit_prototypes
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.volumes import CONTRAST_DEVIATION


class Embedding(NamedTuple):
    """The `(N, L)` latents of particles, and `(N,)` measures of their fit.

    Attributes:
        contrast: Relative to the consensus, when the molecule may vary, and drawn towards 1 by a prior.
        match: The plain least-squares scale of the consensus in the image: near 0 if the molecule is not there.
        residual: The mean square of what no mixture of the model's volumes explains. Noise alone gives 1.
    """

    latents: torch.Tensor
    contrast: torch.Tensor
    match: torch.Tensor
    residual: torch.Tensor


@torch.no_grad()
def embed_batches(model: NUViTForReconstruction, batches: Iterable[ParticleBatch]) -> Embedding:
    """Embed particles on the model's box."""
    parts = []
    for batch, fit in model.volumes.fit_all(batches):
        match = 1 + CONTRAST_DEVIATION * fit.gram[:, 0, 1] / fit.gram[:, 1, 1].clamp(min=1e-12)
        residual = (fit.gram[:, 0, 0] - (fit.posterior * fit.gram[:, 0, 1:]).sum(1)) / batch.spectra[0].numel()
        parts.append((model.latents(batch, fit), fit.contrast, match, residual))
    return Embedding(*(torch.cat(values).cpu() for values in zip(*parts, strict=True)))


@torch.no_grad()
def add_prototypes(model: NUViTForReconstruction, batches: Iterable[ParticleBatch], count: int) -> None:
    """Fit at most `count` prototypes to these particles, whose normal equations are all held in memory."""
    parts = [(model.latents(batch, fit), *fit.normal_equations()) for batch, fit in model.volumes.fit_all(batches)]
    latents, gram, matches = (torch.cat(values).cpu() for values in zip(*parts, strict=True))
    model.set_prototypes(fit_prototypes(latents, gram, matches, count))
