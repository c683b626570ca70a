"""Run a reconstruction's encoder over particles."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from nuvit_hf.analysis.prototypes import fit_prototypes
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction


class Embedding(NamedTuple):
    """The `(N, L)` latents and `(N,)` contrasts of particles."""

    latents: torch.Tensor
    contrast: torch.Tensor


@torch.no_grad()
def embed_batches(model: NUViTForReconstruction, batches: Iterable[ParticleBatch]) -> Embedding:
    """Embed particles on the model's box."""
    parts = [(model.latents(batch, fit), fit.contrast) for batch, fit in model.volumes.fit_all(batches)]
    return Embedding(*(torch.cat(values).cpu() for values in zip(*parts, strict=True)))


@torch.no_grad()
def add_prototypes(model: NUViTForReconstruction, batches: Iterable[ParticleBatch], count: int) -> None:
    """Fit at most `count` prototypes to these particles, whose normal equations are all held in memory."""
    parts = [(model.latents(batch, fit), *fit.normal_equations()) for batch, fit in model.volumes.fit_all(batches)]
    latents, gram, matches = (torch.cat(values).cpu() for values in zip(*parts, strict=True))
    model.set_prototypes(fit_prototypes(latents, gram, matches, count))
