"""One map from all the particles: where every use of poses starts."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from nuvit_hf.cryoem.backprojection import HalfMaps, denoise
from nuvit_hf.cryoem.masks import automatic_mask, mask_of_changes
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_images import shell_power
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.rows import Arrays, Rows, sample_rows

_OVERSAMPLING = 1.5
_LARGEST_GRID = 384  # 0.7 GB for the two halves


class Consensus(NamedTuple):
    """`(D, D, D)` arrays.

    Attributes:
        density, support: The denoised map, and its mask. That holds all the density, whatever mask the user gave:
            anything that the model left out would differ from view to view, and pass for variability.
        mask, variable: What the written maps keep, and what of that may vary.
        halves: `(2, D, D, D)` the half maps that it was made from.
    """

    density: torch.Tensor
    support: torch.Tensor
    mask: torch.Tensor
    variable: torch.Tensor
    halves: torch.Tensor

    @classmethod
    def of(
        cls,
        halves: torch.Tensor,
        mask: torch.Tensor | None = None,
        focus: torch.Tensor | None = None,
        changes: torch.Tensor | None = None,
    ) -> "Consensus":
        """Merge `(2, D, D, D)` half maps, with the user's masks if there are any.

        The automatic mask takes in `(K, d, d, d)` changes too, since a rare state leaves no trace in the consensus.
        """
        support = automatic_mask(halves)
        if changes is not None:
            support = support.maximum(mask_of_changes(changes, halves.shape[-1]))
        support, mask = (support, support) if mask is None else (support.maximum(mask), mask)
        return cls(denoise(halves[:, None], support)[0], support, mask, mask if focus is None else mask * focus, halves)

    def shown(self) -> torch.Tensor:
        """Return the density under `mask` in place of `support`."""
        return self.density * (self.mask / self.support.clamp(min=1e-6))


def backprojection_grid(box_size: int) -> int:
    """Return the side of the Fourier grid for a map of unknown extent."""
    return max(box_size, min(even_size(_OVERSAMPLING * box_size), _LARGEST_GRID))


def backproject_halves(
    stream: ParticleStream,
    rows: Rows,
    box_size: int,
    folder: Path | None = None,
    keep: Callable[[ParticleBatch], Arrays] = lambda batch: {},
) -> tuple[HalfMaps, Arrays]:
    """Insert the rows into their half sets. With a `folder`, a repeated call resumes.

    Also return the arrays that `keep` takes from each batch, which saves reading the images again for them.
    """
    halves = HalfMaps(box_size, backprojection_grid(box_size), stream.device)

    def insert(chunk: Rows, batch: ParticleBatch) -> Arrays:
        halves.add(batch, stream.half_sets(chunk))
        return keep(batch)

    return halves, stream.sweep(insert, rows, box_size, "Backprojecting", folder, halves.totals)


def shell_weights(stream: ParticleStream, rows: Rows, box_size: int) -> torch.Tensor:
    """Return the `(box_size // 2,)` mean whitened CTF² of each shell: how well a particle shows it."""
    ctf = stream.batch(sample_rows(rows, 200), box_size).ctf
    return shell_power(ctf.to(torch.complex64), box_size)
