"""From MRI data to the slices that a model reads.

MRI intensities have no unit, and coils have no order or common phase, so what comes out depends on none of them.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from .devices import Device
from .mri_coils import root_sum_of_squares, unaliased
from .mri_data import KSpace, Scan
from .mri_sampling import FULLY_SAMPLED, Sampling

PLANES = ("axial", "coronal", "sagittal")  # across each axis of a `Scan`
_BRIGHT_QUANTILE = 0.995
_BRIGHT_SAMPLE = 2**20
_FOREGROUND = 0.15  # of the bright level
_OCCUPIED = 0.15  # of the fullest slice's foreground
_THICK = 1.9  # a scan was acquired in slices along an axis whose voxels are this many times as long as the others
_SAME_UNIT = 4  # an image is in a model's unit if it is within this factor of the usual brightness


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


def in_unit_of(images: torch.Tensor, level: float) -> torch.Tensor:
    """Undo whichever usual scaling of the FFT brings `(..., H, W)` images near this bright level, or else set it."""
    own, pixels = float(bright_level(images.abs())), math.prod(images.shape[-2:])
    misses = {factor: abs(math.log(own * factor / level or 1)) for factor in (1, math.sqrt(pixels), pixels)}
    factor = min(misses, key=misses.__getitem__)
    return images * (factor if misses[factor] < math.log(_SAME_UNIT) else level / own)


def coil_images(kspace: KSpace, index: int, unalias: bool, device: Device | None = None) -> torch.Tensor:
    """Return one slice's `(coils, H, W)` images. With `unalias`, undersampled ones are not left zero-filled."""
    sampling = Sampling.of(kspace, index)
    images = sampling.zero_filled(torch.from_numpy(np.array(kspace.values[index], np.complex64)).to(device))
    if unalias and sampling.acceleration > FULLY_SAMPLED:
        images = unaliased(images, sampling)
    for axis, length in enumerate(kspace.crop or (), 1):
        images = _window(images, axis, images.shape[axis] // 2, length)
    return images


def magnitude_scan(kspace: KSpace) -> Scan:
    """Return the root sum of squares of the coils' zero-filled images, on no particular scale."""
    slices = [root_sum_of_squares(coil_images(kspace, index, False)) for index in range(len(kspace.values))]
    return Scan(torch.stack(slices).numpy())


def reconstructed_slices(
    kspace: KSpace, count: int, combine: Callable[[torch.Tensor], torch.Tensor], device: Device | None = None
) -> torch.Tensor:
    """Unalias the slices that `pick_slices` would take, and `combine` each one's coils. Return `(S, H, W)`."""
    chosen = _spread_through_anatomy(magnitude_scan(kspace).voxels, count)[0]
    return torch.stack([combine(coil_images(kspace, index, True, device)) for index in chosen])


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


def _spread_through_anatomy(stack: NDArray[np.float32], count: int) -> tuple[NDArray[np.int64], float]:
    """Return the indices of at most `count` of a stack's `(S, H, W)` slices, and its bright level."""
    if not np.isfinite(stack).all():
        raise ValueError("The scan has NaN or infinite voxels. Replace them, for example with numpy.nan_to_num.")
    if (level := float(bright_level(torch.from_numpy(stack)))) <= 0:
        raise ValueError("The scan has no signal. Check how it was saved.")
    areas = (stack > _FOREGROUND * level).sum((1, 2))
    first, last = np.flatnonzero(areas >= _OCCUPIED * areas.max())[[0, -1]]
    count = min(count, last + 1 - first)
    return first + ((np.arange(count) + 0.5) * (last + 1 - first) / count).astype(int), level


def pick_slices(scan: Scan, plane: str | None, count: int, field_of_view_mm: float | None) -> torch.Tensor:
    """Return at most `count` slices, `(S, H, W)`, evenly spread through the anatomy.

    Slices with a geometry show a square of `field_of_view_mm` about the anatomy's centre, with the head or the front
    at the top. With None, the plane and the field of view are the scan's own.
    """
    voxels = np.require(scan.voxels, np.float32, ["C", "W"])
    plane = acquired_plane(scan) if plane is None or scan.spacing_mm is None else plane
    axis = PLANES.index(plane)
    if voxels.shape[axis] > 1 and 1 in voxels.shape:
        raise ValueError(f"This is one {acquired_plane(scan)} slice, but the model reads {plane} ones. Give those.")
    stack = np.moveaxis(voxels, axis, 0)
    chosen, level = _spread_through_anatomy(stack, count)
    stack = stack[chosen, :: -1 if axis else 1]
    slices, foreground = torch.from_numpy(stack / level), stack > _FOREGROUND * level
    if scan.spacing_mm is not None:
        side = field_of_view_mm or width_mm(scan, plane)
        for along, spacing in enumerate(np.delete(scan.spacing_mm, axis), 1):
            profile = foreground.sum((0, 3 - along))
            centre = math.floor(np.average(np.arange(len(profile)) + 1, weights=profile + 1e-9))
            slices = _window(slices, along, centre, max(1, round(side / spacing)))
    return slices
