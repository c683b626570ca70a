"""Masks, and the size of what they hold."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from nuvit_hf.cryoem.backprojection import filter_shells
from nuvit_hf.models.transform import fourier_resize

_COARSE_BOX = 48
_BLUR = 0.02  # lengths are fractions of the box
_MARGIN, _EDGE = 0.02, 0.06
_STRONG_CHANGE = 0.2  # of its peak
_CONTOUR_OF_PEAK = 0.25
_FAINTEST = 0.015  # of the peak. A part that takes fifty separate places has a fiftieth of its density in each


def _radii(size: int, device: torch.device) -> torch.Tensor:
    squares = ((torch.arange(size, device=device) - size // 2) / size) ** 2
    return (squares[:, None, None] + squares[:, None] + squares).sqrt()


def _soft_edge(distance: torch.Tensor) -> torch.Tensor:
    """Fall from 1 at distance 0 to 0 at distance 1."""
    return (1 + (math.pi * distance.clamp(0, 1)).cos()) / 2


def sphere(size: int, device: torch.device) -> torch.Tensor:
    """Return a soft `(size,) * 3` mask that clears only the box's corners."""
    return _soft_edge((_radii(size, device) - 0.5) / _EDGE + 1)


def blurred(volumes: torch.Tensor, deviation: float) -> torch.Tensor:
    """Blur `(..., D, D, D)` maps by a Gaussian whose standard deviation is this fraction of the box."""
    size = volumes.shape[-1]
    along_axis = torch.from_numpy(ndimage.gaussian_filter1d(np.eye(size), deviation * size)).to(volumes)
    for _ in range(3):
        volumes = torch.tensordot(volumes, along_axis, ([volumes.ndim - 3], [0]))
    return volumes


def resize_mask(mask: torch.Tensor, size: int) -> torch.Tensor:
    """Bring a `(D, D, D)` mask to another box, without the ringing that would spread it everywhere."""
    if len(mask) == size:
        return mask
    resized = fourier_resize(mask, size, 3)
    return ((resized - 0.03) / 0.94).clamp(0, 1)


def automatic_mask(halves: torch.Tensor) -> torch.Tensor:
    """Return a soft `(D, D, D)` mask around all that `(2, D, D, D)` half maps show, however faint.

    A part that moves leaves a faint smear in the consensus, and the mask takes that in.
    """
    size, whole_ball = min(halves.shape[-1], _COARSE_BOX), sphere(halves.shape[-1], halves.device)
    blur = (-2 * (math.pi * _BLUR * torch.arange(size // 2)) ** 2).exp()
    first, second = filter_shells(fourier_resize(halves, size, 3), blur).cpu()  # SciPy takes the coarse maps from here
    density, ball = (first + second) / 2, _radii(size, first.device) < 0.5 - _EDGE
    density -= density[~ball].median()
    noise = float((first - second)[ball].std()) / 2
    occupied = ball & (density > max(_FAINTEST * float(density[ball].max()), 3 * noise))
    # Specks of noise have no voxel far above it.
    core = occupied & (density > max(2 * _FAINTEST * float(density[ball].max()), 6 * noise))
    if not core.any():
        return whole_ball
    occupied = ndimage.binary_fill_holes(ndimage.binary_propagation(core.numpy(), mask=occupied.numpy()))
    return (
        resize_mask(soft_mask(occupied, _MARGIN * size, _EDGE * size).to(halves.device), halves.shape[-1]) * whole_ball
    )


def soft_mask(occupied: NDArray[np.bool_], margin: float, edge: float) -> torch.Tensor:
    """Widen the `(D, D, D)` occupied voxels by a margin, and then by a cosine edge. Both are in voxels."""
    return _soft_edge((torch.tensor(ndimage.distance_transform_edt(~occupied), dtype=torch.float32) - margin) / edge)


def mask_of_changes(changes: torch.Tensor, size: int) -> torch.Tensor:
    """Return a soft `(size,) * 3` mask around the places where any of `(K, d, d, d)` difference maps is strong."""
    strengths, side = changes.abs(), changes.shape[-1]
    occupied = (strengths > _STRONG_CHANGE * strengths.amax((1, 2, 3), keepdim=True)).any(0).numpy(force=True)
    around = soft_mask(occupied, _MARGIN * side, _EDGE * side).to(changes.device)
    return resize_mask(around, size) * sphere(size, changes.device)


def diameter(mask: torch.Tensor) -> float:
    """Return the width of the centred cube that holds the mask's core, as a fraction of the box."""
    core = (mask > 0.5 * mask.max()).nonzero() - len(mask) // 2
    return 2 * float(core.abs().max()) / len(mask)


def contour_level(density: torch.Tensor) -> float:
    """Return a level at which a map's surface shows the whole molecule. A few hot voxels do not move it."""
    return _CONTOUR_OF_PEAK * float(density.flatten().topk(density.numel() // 5000 + 1).values[-1])
