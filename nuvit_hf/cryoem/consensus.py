"""One map from all the particles: where every use of poses starts."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from tqdm.auto import tqdm

from nuvit_hf.cryoem.backprojection import HalfMaps, denoise
from nuvit_hf.cryoem.calibration import shell_power
from nuvit_hf.cryoem.masks import automatic_mask
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.examples import Rows, sample_rows
from nuvit_hf.train.stages import SAVE_SECONDS, save_tensors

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
        cls, halves: torch.Tensor, mask: torch.Tensor | None = None, focus: torch.Tensor | None = None
    ) -> "Consensus":
        """Merge `(2, D, D, D)` half maps, with the user's masks if there are any."""
        support = automatic_mask(halves)
        support, mask = (support, support) if mask is None else (support.maximum(mask), mask)
        return cls(denoise(halves[:, None], support)[0], support, mask, mask if focus is None else mask * focus, halves)

    def shown(self) -> torch.Tensor:
        """Return the density under `mask` in place of `support`."""
        return self.density * (self.mask / self.support.clamp(min=1e-6))


def backprojection_grid(box_size: int) -> int:
    """Return the side of the Fourier grid for a map of unknown extent."""
    return max(box_size, min(even_size(_OVERSAMPLING * box_size), _LARGEST_GRID))


def read_batches(
    stream: ParticleStream, rows: Rows, box_size: int, description: str
) -> Iterator[tuple[Rows, ParticleBatch]]:
    """Yield the stream's batches under a progress bar."""
    with tqdm(total=len(rows), desc=description, unit="", delay=1, leave=False) as progress:
        for chunk, batch in stream.batches(rows, box_size):
            yield chunk, batch
            progress.update(len(chunk))


def resumable_batches(
    sums: HalfMaps, stream: ParticleStream, rows: Rows, description: str, saved: Path | None
) -> Iterator[tuple[Rows, ParticleBatch]]:
    """Yield the batches that the caller has yet to add to `sums`, which are kept in the file `saved` now and then."""
    tensors = {f"{name}_{n}": getattr(half, name) for n, half in enumerate(sums.halves) for name in ("sums", "weights")}
    done, saved_at = 0, time.monotonic()
    if saved and saved.exists():
        with safe_open(saved, "pt") as file:
            done = int(file.metadata()["done"])
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
    for chunk, batch in read_batches(stream, rows[done:], sums.halves[0].box_size, description):
        yield chunk, batch
        done += len(chunk)
        if saved and time.monotonic() - saved_at > SAVE_SECONDS / (10 if done == len(rows) else 1):
            save_tensors(tensors, saved, {"done": str(done)})
            saved_at = time.monotonic()


def backproject_halves(stream: ParticleStream, rows: Rows, box_size: int, saved: Path | None = None) -> HalfMaps:
    """Insert the rows into their half sets. With a file `saved`, a repeated call resumes."""
    halves = HalfMaps(box_size, backprojection_grid(box_size))
    for chunk, batch in resumable_batches(halves, stream, rows, "Backprojecting", saved):
        halves.add(batch, stream.half_sets(chunk))
    return halves


def shell_weights(stream: ParticleStream, rows: Rows, box_size: int) -> torch.Tensor:
    """Return the `(box_size // 2,)` mean whitened CTF² of each shell: how well a particle shows it."""
    ctf = stream.batch(sample_rows(rows, 200), box_size).ctf
    return shell_power(ctf.to(torch.complex64), box_size)
