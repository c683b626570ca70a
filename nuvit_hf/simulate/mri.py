"""An MRI acquisition of a magnitude image: coils, phase, sampling and noise."""

import math
from typing import Literal, NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from nuvit_hf.io.errors import needs_extra

_CENTRE_SHARE = 0.32  # of the measured lines: 8% of all lines at 4×, as in fastMRI
_COIL_RADIUS = 1.5  # in half widths of the image


class Exam(NamedTuple):
    """The coils' `(coils, size, size)` maps, the measured columns, and the noise for images whose maximum is 1."""

    sensitivities: NDArray[np.complex64]
    measured: NDArray[np.bool_]
    noise: NDArray[np.complex64]


class Acquisition(BaseModel):
    """How an image is measured.

    Attributes:
        sampling: "cartesian" measures the central columns and random others. "radial" has evenly spread spokes.
        acceleration: How many times fewer columns or spokes are measured than a full scan needs.
        noise: The deviation of each coil's noise in a fully sampled image, as a fraction of the image's maximum.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    sampling: Literal["cartesian", "radial"] = "cartesian"
    acceleration: float = Field(default=1, ge=1, le=64)
    coils: int = Field(default=8, ge=1, le=64)
    noise: float = Field(default=0.01, ge=0, le=10)

    def trajectory(self, size: int) -> NDArray[np.float32] | None:
        """Return the `(spokes, 2 · size, 2)` radial frequencies (ky, kx) in radians per pixel; None if Cartesian."""
        if self.sampling == "cartesian":
            return None
        spokes = math.ceil(math.pi / 2 * size / self.acceleration)
        angles, radii = np.arange(spokes) * math.pi / spokes, (np.arange(2 * size) - size) * math.pi / size
        return (radii[:, None] * np.stack([np.sin(angles), np.cos(angles)], -1)[:, None]).astype(np.float32)

    def draw(self, slices: int, size: int, rng: np.random.Generator) -> Exam:
        """Draw all that is random about measuring one scan of this many `(size, size)` slices."""
        maps, trajectory = sensitivities(size, self.coils, rng), self.trajectory(size)
        measured = self._columns(size, rng) if trajectory is None else np.ones(1, bool)
        shape = (slices, self.coils, *((size, size) if trajectory is None else trajectory.shape[:2]))
        noise = rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
        noise *= self.noise * size / math.sqrt(2)
        return Exam(maps, measured, noise)

    def measure(self, images: NDArray[np.floating], rng: np.random.Generator) -> NDArray[np.complex64]:
        """Measure the `(S, size, size)` slices of one scan.

        Returns:
            `(S, coils, size, size)` centred k-space with zeros in the gaps, or `(S, coils, spokes, 2 · size)`.
        """
        size = images.shape[-1]
        exam = self.draw(len(images), size, rng)
        coil_images = images[:, None].astype(np.float32) * exam.sensitivities
        if (trajectory := self.trajectory(size)) is None:
            axes = (2, 3)
            values = scipy.fft.fftshift(scipy.fft.fft2(scipy.fft.ifftshift(coil_images, axes)), axes)
        else:
            with needs_extra("mri"):
                import finufft
            ky, kx = np.ascontiguousarray(trajectory.reshape(-1, 2).T)
            values = finufft.nufft2d2(ky, kx, coil_images.reshape(-1, size, size), eps=1e-4, nthreads=1)
        kspace = exam.noise * float(images.max())
        kspace += values.reshape(kspace.shape)
        kspace *= exam.measured
        return kspace

    def _columns(self, size: int, rng: np.random.Generator) -> NDArray[np.bool_]:
        count = max(2, math.ceil(size / self.acceleration))
        priority, central = rng.random(size), min(count, max(2, math.ceil(_CENTRE_SHARE * count)))
        priority[size // 2 - central // 2 :][:central] = -1
        return priority.argsort().argsort() < count


def sensitivities(size: int, coils: int, rng: np.random.Generator) -> NDArray[np.complex64]:
    """Return `(coils, size, size)` maps of a ring of coils, times a smooth random phase. Their squares sum to 1."""
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    y, x = np.meshgrid(axis, axis, indexing="ij")
    centres = _COIL_RADIUS * np.exp(2j * math.pi * (np.arange(coils) + rng.random()) / coils)
    maps = 1 / (x + 1j * y - centres.astype(np.complex64)[:, None, None])  # the field of a wire along z
    phase = np.tensordot(rng.uniform(-1, 1, 6).astype(np.float32), [np.full_like(x, 3), x, y, x * x, x * y, y * y], 1)
    return maps * (np.exp(1j * phase) / np.linalg.norm(maps, axis=0))
