"""The Fourier pixels of a particle image that models read.

A real image's spectrum is symmetric, so half a disc holds all of it. The points are Cartesian, because oversampled
polar points would share their noise, and sorted by radius, so that a smaller box's points come first.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .cache import cached_tables


class ParticleBatch(NamedTuple):
    """Particles as `spectra = ctf · Volume((kx, ky, 0) · rotations) + noise`, on the P points of a half disc.

    Attributes:
        spectra: `(B, P, 2)` real and imaginary parts, centred, and whitened so that the noise in each has variance 1.
        ctf: `(B, P)`, with RELION's sign and the same whitening.
        rotations: `(B, 3, 3)`.
    """

    spectra: torch.Tensor
    ctf: torch.Tensor
    rotations: torch.Tensor

    def cropped(self, box_size: int) -> "ParticleBatch":
        """Keep the points of a smaller box."""
        count = disc_size(box_size)
        return ParticleBatch(self.spectra[:, :count], self.ctf[:, :count], self.rotations)

    def select(self, rows: torch.Tensor | slice) -> "ParticleBatch":
        """Keep some of the particles."""
        return ParticleBatch(*(values[rows] for values in self))

    def split(self, size: int) -> list["ParticleBatch"]:
        """Cut into batches of at most `size` particles."""
        return [self.select(slice(start, start + size)) for start in range(0, len(self.ctf), size)]

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields by name, which are also a model's argument names."""
        return {name: values.numpy(force=True) for name, values in self._asdict().items()}


@lru_cache(maxsize=32)
def _disc_points(box_size: int) -> np.ndarray:
    ky, kx = np.mgrid[-box_size // 2 : box_size // 2, : box_size // 2].reshape(2, -1)
    keep = (np.hypot(kx, ky) < box_size // 2 - 0.5) & ((kx > 0) | (ky >= 0))
    kx, ky = kx[keep], ky[keep]
    return np.stack([kx, ky], 1)[np.lexsort((kx, ky, kx**2 + ky**2))].astype(np.float32)


@cached_tables
def half_disc(box_size: int, device: torch.device) -> torch.Tensor:
    """Return the `(P, 2)` float32 points (kx, ky), in cycles per box, of the shells from 0 to `box_size / 2 - 1`."""
    return torch.tensor(_disc_points(box_size), device=device)


def disc_size(box_size: int) -> int:
    """Return P, the number of points of the half disc."""
    return len(_disc_points(box_size))


def disc_shells(box_size: int, device: torch.device) -> torch.Tensor:
    """Return each point's `(P,)` shell: its radius, rounded."""
    return half_disc(box_size, device).norm(dim=1).round().long()


def from_rfft(spectra: torch.Tensor) -> torch.Tensor:
    """Pick the `(B, P)` half disc out of `(B, D, D // 2 + 1)` spectra in the layout of `rfft2`."""
    kx, ky = half_disc(spectra.shape[1], spectra.device).long().T
    return spectra.flatten(1).index_select(1, ky % spectra.shape[1] * spectra.shape[2] + kx)


def to_images(values: torch.Tensor, box_size: int, between_pixels: bool = False) -> torch.Tensor:
    """Return the `(B, D, D)` images whose unitary spectra are these `(B, P)` values.

    They are centred on pixel D // 2, or with `between_pixels` on the very middle of the box, half a pixel before it.
    """
    if between_pixels:
        phase = half_disc(box_size, values.device).sum(1) * (torch.pi / box_size)
        values = values * torch.complex(phase.cos(), phase.sin())
    kx, ky = half_disc(box_size, values.device).long().T
    spectra = values.new_zeros(len(values), box_size, box_size // 2 + 1)
    spectra[:, ky, kx] = values
    spectra[:, box_size // 2 + 1 :, 0] = spectra[:, 1 : box_size // 2, 0].flip(1).conj()
    return torch.fft.fftshift(torch.fft.irfft2(spectra, norm="ortho"), (1, 2))


@cached_tables
def polar_patches(
    box_size: int, rings: int, wedges: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Cut the half disc into T rings and wedges of equal area.

    Returns:
        `(T, n)` indices of each patch's points; `(T, n)` ones, or zeros where a patch is padded to that length; and
        the patches' `(T, 2)` centres (ky, kx) as fractions of Nyquist.
    """
    points = torch.from_numpy(_disc_points(box_size))
    angles = torch.atan2(points[:, 1], points[:, 0])
    by_ring = torch.arange(len(points)).tensor_split(rings)
    patches = [patch for ring in by_ring for patch in ring[angles[ring].argsort(stable=True)].tensor_split(wedges)]
    members = torch.nn.utils.rnn.pad_sequence(patches, batch_first=True, padding_value=-1)
    centres = torch.stack([points[patch].sum(0) / max(1, len(patch)) for patch in patches]).flip(1) / (box_size // 2)
    return members.clamp(min=0).to(device), (members >= 0).float().to(device), centres.to(device)
