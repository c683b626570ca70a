"""Operations on `(B, C, shells, angles, 2)` polar spectra, in real arithmetic so that they compile and export."""

import math

import numpy as np
import torch

from .cache import cached_tables
from .devices import constant
from .grids import Grid


def times_phase(spectra: torch.Tensor, phase: torch.Tensor) -> torch.Tensor:
    """Multiply `(..., 2)` real and imaginary parts by exp(i · phase), with `(...)` phases in radians."""
    (real, imaginary), cos, sin = spectra.unbind(-1), phase.cos(), phase.sin()
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)


def conjugate(spectra: torch.Tensor) -> torch.Tensor:
    """Negate the imaginary parts."""
    return spectra * constant(spectra.device, spectra.dtype, 1.0, -1.0)


def whole_turn(spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Return the samples all the way round. The second half of a real image's holds the conjugates of the first."""
    return spectra if grid.full_turn else torch.cat([spectra, conjugate(spectra)], 3)


def turned(spectra: torch.Tensor, grid: Grid, steps: torch.Tensor) -> torch.Tensor:
    """Turn each image about the grid's origin by its `(B,)` whole number of the grid's steps in angle."""
    circle = whole_turn(spectra, grid)
    angles = (torch.arange(grid.num_angles, device=spectra.device) - steps[:, None]) % circle.shape[3]
    places = (2 * angles[..., None] + torch.arange(2, device=spectra.device)).flatten(1)[:, None, None]
    return circle.flatten(3).gather(3, places.expand(*spectra.shape[:3], -1)).view(spectra.shape)


@cached_tables
def _interpolation(source: Grid, target: Grid, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the matrices from `source`'s whole turn to `target`'s angles and their opposites, and along a diameter."""
    count = round(source.num_angles * 2 * math.pi / source.span)
    wanted = (np.arange(target.num_angles) + 0.5) / target.num_angles * target.span
    offsets = np.concatenate([wanted, wanted + math.pi])[:, None] - (np.arange(count) + 0.5) / count * 2 * math.pi
    harmonics = np.arange(count // 2 + 1)
    weights = np.where((harmonics == 0) | (2 * harmonics == count), 1, 2) / count
    around = sum(weight * np.cos(harmonic * offsets) for harmonic, weight in zip(harmonics, weights, strict=True))
    known = np.arange(source.num_shells) + 0.5
    radii = (np.arange(target.num_shells) + 0.5) * source.num_shells / target.num_shells
    along = np.sinc(radii[:, None] - np.concatenate([known, -known]))
    return torch.tensor(around, dtype=torch.float32, device=device), torch.tensor(
        along, dtype=torch.float32, device=device
    )


def resampled(spectra: torch.Tensor, source: Grid, target: Grid) -> torch.Tensor:
    """Interpolate to another resolution of the same grid.

    A shell is periodic, and a diameter is the spectrum of a projection that ends with the image. So both follow from
    their samples, if those are as close as the image's Fourier pixels.
    """
    if source == target:
        return spectra
    around, along = _interpolation(source, target, spectra.device)
    diameters = torch.cat((around @ whole_turn(spectra, source)).chunk(2, 3), 2)
    return (along @ diameters.flatten(3)).unflatten(3, (-1, 2))


def turned_views(views: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    """Turn `(B, 1, shells, angles)` views of patterns by `(B,)` fractions of a turn, in whole steps of the grid."""
    count = views.shape[3]
    angles = (torch.arange(count, device=views.device) - (turns[:, None] * count).long()) % count
    return views.gather(3, angles[:, None, None].expand_as(views))
