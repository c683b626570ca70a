"""From MRI data to the magnitude slices that a model reads.

MRI intensities have no unit, and coils have no order, so what comes out depends on neither, nor on any phase.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .devices import widest_float
from .mri_data import KSpace, Scan
from .nufft import NUFFT

PLANES = ("axial", "coronal", "sagittal")  # across each axis of a `Scan`
_BRIGHT_QUANTILE = 0.995
_BRIGHT_SAMPLE = 2**20
_GRIDDING_WIDTH = 4  # the adjoint NUFFT is then right to 2e-3, far below any scan's noise
_DENSITY_WIDTH = 3  # a width of 6 smooths the density at a radial scan's centre, and leaves five times the error
_DENSITY_BETA, _DENSITY_STEPS = 2.34 * _DENSITY_WIDTH, 10
_FOREGROUND = 0.15  # of the bright level
_OCCUPIED = 0.15  # of the fullest slice's foreground
_THICK = 1.9  # a scan was acquired in slices along an axis whose voxels are this many times as long as the others


def bright_level(values: torch.Tensor) -> torch.Tensor:
    """Return the intensity of the brightest tissue in an array of any shape: a maximum that ignores a few spikes."""
    step = max(1, round((values.numel() / _BRIGHT_SAMPLE) ** (1 / values.ndim)))
    sample = values[(slice(None, None, step),) * values.ndim].flatten()
    if values.is_cpu:  # NumPy selects without sorting, in a tenth of the time
        return torch.tensor(np.quantile(sample.numpy(), _BRIGHT_QUANTILE) or float(values.max()))
    level = sample.quantile(_BRIGHT_QUANTILE)
    return torch.where(level != 0, level, values.max())


def with_bright_level(values: torch.Tensor, level: torch.Tensor | float) -> torch.Tensor:
    """Scale an array of any shape so that its brightest tissue has this intensity. A blank one stays blank."""
    own = bright_level(values.abs())
    return values * (level / torch.where(own != 0, own, 1))


def density_weights(points: NDArray[np.float64], shape: tuple[int, int]) -> NDArray[np.float32]:
    """Return the `(P,)` weights that even out the density of `(P, 2)` points in radians per pixel.

    This is the iteration of Pipe and Menon (1999), with torchkbnufft's kernel. That library's own threads hang in a
    forked `DataLoader` worker.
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


def zero_filled(values: torch.Tensor, trajectory: NDArray[np.floating] | None, shape: Any) -> torch.Tensor:
    """Return the `(coils, H, W)` images, each up to a phase, of one slice's values in the layout of `KSpace`."""
    if trajectory is None:
        return torch.fft.fftshift(torch.fft.ifft2(values), (1, 2))
    nufft, weights = gridding(trajectory, shape, values.device)
    return nufft.adjoint(values * weights)


def root_sum_of_squares(images: torch.Tensor) -> torch.Tensor:
    """Combine `(coils, H, W)` complex images into one `(H, W)` magnitude image."""
    parts = torch.view_as_real(images).to(widest_float(images.device))  # raw values' squares can outrange float32
    squares = parts.square().sum(0)
    return (squares[..., 0] + squares[..., 1]).sqrt_().float()


def magnitude_scan(kspace: KSpace) -> Scan:
    """Return the root sum of squares of the coils' zero-filled images, on no particular scale."""
    slices, trajectory = [], None if kspace.trajectory is None else np.asarray(kspace.trajectory)
    for index, values in enumerate(kspace.values):
        points = trajectory[index] if trajectory is not None and trajectory.ndim == 3 else trajectory
        images = zero_filled(torch.from_numpy(np.array(values, np.complex64)), points, kspace.shape)
        for axis, length in enumerate(kspace.crop or (), 1):
            images = _window(images, axis, images.shape[axis] // 2, length)
        slices.append(root_sum_of_squares(images))
    return Scan(torch.stack(slices).numpy())


def _window(values: torch.Tensor, axis: int, centre: int, length: int) -> torch.Tensor:
    """Crop or pad with zeros to `length` along one axis, so that index `centre` comes to `length // 2`."""
    start = centre - length // 2
    margins = (0, 0) * (values.ndim - 1 - axis) + (-start, start + length - values.shape[axis])
    return torch.nn.functional.pad(values, margins)


def acquired_plane(scan: Scan) -> str:
    """Name the plane of a scan's slices: axial, unless it is flat or thickly sliced across another axis."""
    if scan.spacing_mm is None:
        return PLANES[0]
    if 1 in scan.voxels.shape:
        return PLANES[scan.voxels.shape.index(1)]
    thickest = int(np.argmax(scan.spacing_mm))
    return PLANES[thickest if scan.spacing_mm[thickest] > _THICK * np.median(scan.spacing_mm) else 0]


def width_mm(scan: Scan, plane: str) -> float | None:
    """Return the side of the square that holds a scan's slices in this plane."""
    if scan.spacing_mm is None:
        return None
    return float(np.delete(np.multiply(scan.voxels.shape, scan.spacing_mm), PLANES.index(plane)).max())


def pick_slices(scan: Scan, plane: str | None, count: int, field_of_view_mm: float | None) -> torch.Tensor:
    """Return at most `count` slices, `(S, H, W)`, evenly spread through the anatomy.

    Slices with a geometry show a square of `field_of_view_mm` about the anatomy's centre, with the head or the front
    at the top. With None, the plane and the field of view are the scan's own.
    """
    voxels = np.require(scan.voxels, np.float32, ["C", "W"])
    if not np.isfinite(voxels).all():
        raise ValueError("The scan has NaN or infinite voxels. Replace them, for example with numpy.nan_to_num.")
    if (level := float(bright_level(torch.from_numpy(voxels)))) <= 0:
        raise ValueError("The scan has no signal. Check how it was saved.")
    plane = acquired_plane(scan) if plane is None or scan.spacing_mm is None else plane
    axis = PLANES.index(plane)
    if voxels.shape[axis] > 1 and 1 in voxels.shape:
        raise ValueError(f"This is one {acquired_plane(scan)} slice, but the model reads {plane} ones. Give those.")
    stack = np.moveaxis(voxels, axis, 0)[:, :: -1 if axis else 1]
    foreground = stack > _FOREGROUND * level
    areas = foreground.sum((1, 2))
    first, last = np.flatnonzero(areas >= _OCCUPIED * areas.max())[[0, -1]]
    count = min(count, last + 1 - first)
    chosen = first + ((np.arange(count) + 0.5) * (last + 1 - first) / count).astype(int)
    slices = torch.from_numpy(stack[chosen] / level)
    if scan.spacing_mm is not None:
        side = field_of_view_mm or width_mm(scan, plane)
        for along, spacing in enumerate(np.delete(scan.spacing_mm, axis), 1):
            profile = foreground[chosen].sum((0, 3 - along))
            centre = math.floor(np.average(np.arange(len(profile)) + 1, weights=profile + 1e-9))
            slices = _window(slices, along, centre, max(1, round(side / spacing)))
    return slices
