"""How k-space was sampled: how sparsely, and what that does to the coils' images."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .mri_data import KSpace
from .nufft import NUFFT

FULLY_SAMPLED = 1.2  # no higher an acceleration leaves artefacts to speak of
_GRIDDING_WIDTH = 4  # the adjoint NUFFT is then right to 2e-3, far below any scan's noise
_DENSITY_WIDTH = 3  # a width of 6 smooths the density at a radial scan's centre, and leaves five times the error
_DENSITY_BETA, _DENSITY_STEPS = 2.34 * _DENSITY_WIDTH, 10
_FULL_RING = 0.9  # the share of a ring's cells that a trajectory must visit for the centre to reach that far


def density_weights(points: NDArray[np.float64], shape: tuple[int, int]) -> NDArray[np.float32]:
    """Return the `(P,)` weights that even out the density of `(P, 2)` points in radians per pixel.

    This is the iteration of Pipe and Menon (1999), with torchkbnufft's kernel. That library's own function needs
    TorchScript's threads.
    """
    bins, kernel = np.zeros((len(points), 1), np.int64), np.ones((len(points), 1))
    for frequency, size in zip(points.T, shape, strict=True):
        position = frequency[:, None] * size / math.pi  # on a grid that is oversampled twice
        near = np.floor(position - _DENSITY_WIDTH / 2) + 1 + np.arange(_DENSITY_WIDTH)
        inside = np.maximum(1 - ((near - position) * 2 / _DENSITY_WIDTH) ** 2, 0)
        along = np.i0(_DENSITY_BETA * np.sqrt(inside)) / np.i0(_DENSITY_BETA)
        bins = (bins[:, :, None] * 2 * size + near.astype(np.int64)[:, None] % (2 * size)).reshape(len(points), -1)
        kernel = (kernel[:, :, None] * along[:, None]).reshape(len(points), -1)
    weights = np.ones(len(points))
    for _ in range(_DENSITY_STEPS):
        density = np.bincount(bins.ravel(), (kernel * weights[:, None]).ravel())
        weights /= np.einsum("pt,pt->p", density[bins], kernel)
    return weights.astype(np.float32)


@lru_cache(maxsize=4)
def _gridding(trajectory: bytes, shape: tuple[int, int], device: torch.device) -> tuple[NUFFT, torch.Tensor]:
    points = np.frombuffer(trajectory, np.float32).reshape(-1, 2).astype(np.float64)
    wrapped = (points + math.pi) % (2 * math.pi) - math.pi  # some trajectories overshoot Nyquist
    weights = torch.from_numpy(density_weights(points, shape))
    return NUFFT(wrapped, shape, kernel_width=_GRIDDING_WIDTH), weights.to(device)


def gridding(trajectory: NDArray[np.floating], shape: Any, device: torch.device) -> tuple[NUFFT, torch.Tensor]:
    """Return the NUFFT of `(H, W)` images at `(P, 2)` points, and the `(P,)` weights that even out their density."""
    return _gridding(np.asarray(trajectory, np.float32).tobytes(), tuple(shape), device)


@lru_cache(maxsize=4)
def _point_spread(trajectory: bytes, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Return the `(2H, 2W)` spectrum of the convolution that measuring and gridding amount to (Toeplitz embedding)."""
    points = np.frombuffer(trajectory, np.float32).reshape(-1, 2).astype(np.float64)
    doubled = NUFFT((points + math.pi) % (2 * math.pi) - math.pi, (2 * shape[0], 2 * shape[1]), "auto", _GRIDDING_WIDTH)
    return torch.fft.fft2(torch.fft.ifftshift(doubled.adjoint(_gridding(trajectory, shape, device)[1]))).real


@lru_cache(maxsize=4)
def _nearest_cells(trajectory: bytes, shape: tuple[int, int]) -> NDArray[np.bool_]:
    points, cells, sides = np.frombuffer(trajectory, np.float32).reshape(-1, 2), np.zeros(shape, bool), np.array(shape)
    cells[tuple((np.rint(points * sides / (2 * math.pi)).astype(int) + sides // 2).T % sides[:, None])] = True
    return cells


class Sampling(NamedTuple):
    """One slice's sampling.

    Attributes:
        cells: `(H, W)`, with k = 0 at `(H // 2, W // 2)`: the points of the image's own grid that are measured, or that
            are the nearest to one that is.
        trajectory: `(P, 2)` in radians per pixel, or None if it is Cartesian.
    """

    cells: NDArray[np.bool_]
    trajectory: NDArray[np.floating] | None = None

    @classmethod
    def of(cls, kspace: KSpace, index: int) -> "Sampling":
        """Return the sampling of the slice with this index."""
        if kspace.trajectory is None:
            return cls(np.asarray(np.any(kspace.values[index], 0)))
        trajectory = np.asarray(kspace.trajectory)
        return cls.along(trajectory[index] if trajectory.ndim == 3 else trajectory, kspace.shape)

    @classmethod
    def along(cls, trajectory: NDArray[np.floating], shape: Any) -> "Sampling":
        """Return the sampling of an `(H, W)` image at `(P, 2)` points."""
        return cls(_nearest_cells(np.asarray(trajectory, np.float32).tobytes(), tuple(shape)), trajectory)

    @property
    def acceleration(self) -> float:
        """How many points a full scan has for each that is measured.

        Only what the measured ones span counts, which is an ellipse unless they are whole lines. So
        partial Fourier and zero padding are no undersampling.
        """
        if not self.cells.any():
            return 1.0
        inside = np.zeros((1, 1))
        for axis, side in enumerate(self.cells.shape):
            lines, places = np.flatnonzero(self.cells.any(1 - axis)) - side // 2, np.arange(side) - side // 2
            margin = 2 * np.ptp(lines) / max(len(lines) - 1, 1) - 2  # sparse lines seldom reach the edge
            low, high = lines[0] - margin, lines[-1] + margin
            squares = np.where((low <= places) & (places <= high), (places / (max(-low, high) + 0.5)) ** 2, 2)
            inside = inside + np.expand_dims(squares, 1 - axis)
        region = inside <= (1 if self._is_scattered else 2 - 1e-9)
        return round(float(region.sum()) / max(float(self.cells[region].sum()), 1), 2)

    @property
    def _is_scattered(self) -> bool:
        """Whether it is anything but whole lines of a Cartesian grid."""
        return self.trajectory is not None or self.cells.any(0).sum() * self.cells.any(1).sum() != self.cells.sum()

    def central_lines(self, most: int) -> tuple[range, range]:
        """Return the rows and columns, counted from k = 0, of a fully measured block of at most `most` a side."""
        middle = np.array(self.cells.shape) // 2
        bounds, least = np.stack([middle, middle + 1]), 1 if self.trajectory is None else _FULL_RING
        for reach in range(most // 2):
            for end, axis in np.ndindex(2, 2):
                line = bounds[end, axis] - (not end)
                across = slice(*bounds[:, 1 - axis])
                is_level = abs(bounds[end, axis] - middle[axis]) == reach + end
                is_inside = 0 <= line < self.cells.shape[axis]
                if is_level and is_inside and np.moveaxis(self.cells, axis, 0)[line, across].mean() >= least:
                    bounds[end, axis] += 2 * end - 1
        if not self.cells[tuple(middle)] or (bounds[1] - bounds[0]).min() < 2:
            raise ValueError(
                "This k-space has no block of measured lines at its centre, which the coils' maps are made from. "
                "Give it with its calibration lines filled in, or reconstruct it to NIfTI first."
            )
        rows, columns = (range(max(low, -high), min(high, 2 - low)) for low, high in (bounds - middle).T)
        return rows, columns

    def zero_filled(self, values: torch.Tensor) -> torch.Tensor:
        """Return the `(coils, H, W)` images of a slice's values, in the layout of `KSpace`, with no unaliasing."""
        if self.trajectory is None:
            return torch.fft.fftshift(torch.fft.ifft2(torch.fft.ifftshift(values, (1, 2))), (1, 2))
        nufft, weights = gridding(self.trajectory, self.cells.shape, values.device)
        return nufft.adjoint(values * (weights / self._response(values.device)[1]))

    def _response(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `_point_spread`, and its gain at the lowest frequencies."""
        spectrum = _point_spread(np.asarray(self.trajectory, np.float32).tobytes(), self.cells.shape, device)
        return spectrum, spectrum.roll((4, 4), (0, 1))[:9, :9].mean()

    def aliasing(self, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return the function from `(coils, H, W)` images to the `zero_filled` images of what is measured of them."""
        (height, width), cells = self.cells.shape, np.fft.ifftshift(self.cells)
        if self.trajectory is not None:
            spectrum = torch.div(*self._response(device)).to(torch.complex64)
            return lambda x: torch.fft.ifft2(torch.fft.fft2(x, spectrum.shape).mul_(spectrum))[:, :height, :width]
        # Whole lines alias along one axis alone, and leave the other untransformed.
        axes = [axis for axis in (-2, -1) if (cells != cells.take([0], axis)).any()] or [-1]
        mask = torch.from_numpy(cells.astype(np.complex64)).to(device)
        return lambda x: torch.fft.ifftn(torch.fft.fftn(x, dim=axes).mul_(mask), dim=axes)


def acceleration_of(kspace: KSpace) -> float:
    """Return the `Sampling.acceleration` of the middle slice, or 1 if that is as good as fully sampled."""
    found = Sampling.of(kspace, len(kspace.values) // 2).acceleration
    return found if found > FULLY_SAMPLED else 1.0


def is_sparser(acceleration: float, seen: float | None) -> bool:
    """Tell whether k-space is clearly sparser than the sparsest that a model has `seen`, if that is known."""
    return seen is not None and acceleration > FULLY_SAMPLED * seen


def beyond_training(acceleration: float, seen: float) -> str:
    """Say that k-space is sparser than what a model has seen, and which recipe line cures that."""
    known = f"k-space undersampled at most {seen:.2g} times" if seen > 1 else "fully sampled data alone"
    return (
        f"This k-space is undersampled {acceleration:.2g} times, but the model was trained on {known}. Train it with "
        f"the recipe line `augmentation: {{mri: {{acceleration: {min(math.ceil(acceleration), 64)}}}}}`."
    )
