"""The best possible classifier of particles with poses: one that is given the true volumes."""

from collections.abc import Callable, Iterable

import torch

from nuvit_hf.analysis.model_volumes import Projector
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.slicing import even_size

_TABLE_VALUES = 2**26


def log_likelihoods(volumes: torch.Tensor, batches: Callable[[], Iterable[ParticleBatch]]) -> torch.Tensor:
    """Return the `(N, K)` log likelihoods, up to a constant per particle, of `(K, D, D, D)` volumes.

    `batches` is called once for each group of volumes that fits in memory.
    """
    grid_size, columns = even_size(2 * volumes.shape[-1]), []
    for group in volumes.split(max(1, _TABLE_VALUES // grid_size**3)):
        projector, rows = Projector(group, grid_size), []
        for batch in batches():
            slices = projector(batch).flatten(1, 2)
            rows.append((batch.spectra.flatten(1)[:, None] @ slices)[:, 0] - slices.square().sum(1) / 2)
        columns.append(torch.cat(rows))
    return torch.cat(columns, 1)
