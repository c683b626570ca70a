"""From diffraction patterns to the polar views that a model reads.

A view's cell is the mean of the measured pixels that it covers, so a peak counts however narrow it is. The grid's
angles are those of `Grid.points`, with y as the row and x as the column.
"""

import math
from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .beam_centres import binned, friedel_centres
from .cache import cached_tables
from .devices import Device
from .gridding import SparseSum, sparse_sum
from .grids import Grid
from .pattern_data import Diffraction

_FLOOR = 0.5  # of the background's level: below it, the views' logarithm turns linear
_PIXELS_PER_SHELL = 1.5  # a larger frame is binned for as long as it keeps this many
_POINT_SPACING = 0.7  # in pixels, between the points that a cell is averaged over
_LEAST_COVERAGE = 0.3  # a cell with less of its area measured is missing
_PIXELS_AT_ONCE = 2**20  # more would leave a CPU's cache


class Views(NamedTuple):
    """For B patterns: `(B, shells, angles)` compressed `values`, which of those cells are `measured`, and the `(B, 2)`
    beam `centres` (x, y) in pixels."""

    values: torch.Tensor
    measured: torch.Tensor
    centres: torch.Tensor


@cached_tables
def _cells(grid: Grid, radius: float, device: torch.device) -> SparseSum:
    """Return the weights, which sum to 1 for each cell, of the pixels in a square of `2 · ceil(radius) + 3` about the
    centre. Neighbours in angle share their pixels, so that a spot's place within its cell still shows."""
    reach, step = math.ceil(radius) + 1, radius / grid.num_shells
    along = math.ceil(step / _POINT_SPACING)
    cells, pixels, weights = [], [], []
    for shell in range(grid.num_shells):
        radii = (shell + (np.arange(along) + 0.5) / along) * step
        around = math.ceil(2 * math.pi * radii[-1] / grid.num_angles / _POINT_SPACING)
        offsets = (np.arange(2 * around) + 0.5) / around - 1
        angles = (np.arange(grid.num_angles)[:, None] + 0.5 + offsets) / grid.num_angles * 2 * math.pi - math.pi / 2
        y, x = (reach + wave(angles)[..., None] * radii for wave in (np.sin, np.cos))
        share = (1 - np.abs(offsets))[:, None] * radii / (around * radii.sum())
        for row, column in product((np.floor(y), np.floor(y) + 1), (np.floor(x), np.floor(x) + 1)):
            cells.append(np.repeat(shell * grid.num_angles + np.arange(grid.num_angles), share.size))
            pixels.append((row * (2 * reach + 1) + column).astype(np.int64).ravel())
            weights.append((share * (1 - np.abs(y - row)) * (1 - np.abs(x - column))).ravel())
    count = (2 * reach + 1) ** 2
    pairs, numbers = np.unique(np.concatenate(cells) * count + np.concatenate(pixels), return_inverse=True)
    sums = np.bincount(numbers, np.concatenate(weights)).astype(np.float64)
    return sparse_sum(pairs // count, pairs % count, sums, grid.num_shells * grid.num_angles, device)


def polar_means(
    counts: torch.Tensor, weights: torch.Tensor, centres: NDArray[np.floating], radius: float, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    """Average `(B, H, W)` counts, zero where the weights are, over the grid's cells out to `radius` pixels.

    Returns:
        The `(B, shells, angles)` mean counts of a measured pixel, and the share of each cell that is measured.
    """
    factor = max(1, int(radius / grid.num_shells / _PIXELS_PER_SHELL))
    frames, radius = (binned(counts, factor), binned(weights, factor)), radius / factor
    side, corners = 2 * math.ceil(radius) + 3, (centres + 0.5) / factor - 0.5 - (math.ceil(radius) + 1)
    squares = counts.new_zeros(2, len(counts), side + 1, side + 1)
    for number, (left, top) in enumerate(np.floor(corners).astype(int).tolist()):
        for square, frame in zip(squares[:, number], frames, strict=True):
            part = frame[number, max(top, 0) : top + side + 1, max(left, 0) : left + side + 1]
            square[max(-top, 0) :, max(-left, 0) :][: len(part), : part.shape[1]] = part
    along_x, along_y = torch.from_numpy(corners.T % 1).to(counts)[..., None, None]
    squares = torch.lerp(squares[..., :-1, :], squares[..., 1:, :], along_y)
    squares = torch.lerp(squares[..., :-1], squares[..., 1:], along_x)
    sums = _cells(grid, radius, counts.device).apply(squares.flatten(0, 1).flatten(1).T.contiguous())
    sums, areas = sums.T.contiguous().view(2, len(counts), grid.num_shells, grid.num_angles)
    return sums / areas.clamp(min=1e-6), areas / factor**2


def _compressed(means: torch.Tensor, measured: torch.Tensor) -> torch.Tensor:
    """Fill in the missing cells of `(B, shells, angles)` means, and take a logarithm that ignores the exposure.

    A missing cell gets its Friedel mate's value or, failing that, the mean of the nearest shell that has data.
    """
    half, weights = means.shape[2] // 2, measured.to(means.dtype)
    cells = weights.sum(2)
    profile = (means * weights).sum(2) / cells.clamp(min=1)
    # The background's level is the median of the shells' means. With single counts, most of those may be empty.
    lit = profile > 0
    ordered = torch.where(lit, profile, math.inf).sort(1).values
    level = ordered.gather(1, lit.sum(1, keepdim=True) // 2)
    values = (means / level[..., None]).add_(_FLOOR).log_()
    shells = torch.arange(means.shape[1], device=means.device)
    nearest = ((shells[:, None] - shells).abs() + len(shells) * (cells[:, None] == 0)).argmin(2)
    usual = ((values * weights).sum(2) / cells.clamp(min=1)).gather(1, nearest)[..., None]
    return torch.lerp(torch.lerp(usual.expand_as(values), values, weights).roll(half, 2), values, weights)


def frames_of(patterns: Sequence[Diffraction], device: Device | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(B, H, W)` counts of patterns of one shape, and the weights: 1 where they are measured, and else 0.

    Each pattern is divided by its highest count, and is 0 where it is missing.
    """
    counts, weights = np.zeros((2, len(patterns), *np.shape(patterns[0].counts)), np.float32)
    for pattern, own, weight in zip(patterns, counts, weights, strict=True):
        weight[:] = measured = pattern.measured()
        np.copyto(own, pattern.counts, "unsafe", measured)
        own /= own.max() or 1
    return torch.from_numpy(counts).to(device), torch.from_numpy(weights).to(device)


def beam_centres(patterns: Sequence[Diffraction], counts: torch.Tensor, weights: torch.Tensor) -> NDArray[np.float64]:
    """Return the `(B, 2)` centres (x, y) that the patterns state, or else that their `frames_of` show."""
    stated = [pattern.beam_centre for pattern in patterns]
    found = friedel_centres(counts, weights).tolist() if None in stated else stated
    return np.array([other if own is None else own for own, other in zip(stated, found, strict=True)], float)


def pattern_radius(shape: Sequence[int], reach: float) -> float:
    """Return the radius in pixels of a view of an `(H, W)` frame, with a `reach` in halves of the frame's side."""
    return reach * math.sqrt(shape[0] * shape[1]) / 2


def reach_of(shape: Sequence[int], centre: Sequence[float]) -> float:
    """Return the reach at which a view about this centre (x, y) touches the farthest edge of an `(H, W)` frame."""
    farthest = max(side / 2 + abs(place + 0.5 - side / 2) for side, place in zip(shape[::-1], centre, strict=True))
    return farthest / pattern_radius(shape, 1)


def polar_views(patterns: Sequence[Diffraction], grid: Grid, reach: float, device: Device | None = None) -> Views:
    """Sample patterns of any shapes on a grid of a whole turn, out to `reach` halves of each frame's side."""
    parts = []
    for shape, run in groupby(patterns, lambda pattern: np.shape(pattern.counts)):
        alike, step = list(run), max(1, _PIXELS_AT_ONCE // math.prod(shape))
        for start in range(0, len(alike), step):
            frames = frames_of(alike[start : start + step], device)
            centres = beam_centres(alike[start : start + step], *frames)
            means, coverage = polar_means(*frames, centres, pattern_radius(shape, reach), grid)
            measured = coverage > _LEAST_COVERAGE
            parts.append((_compressed(means, measured), measured, torch.from_numpy(centres)))
    return Views(*map(torch.cat, zip(*parts, strict=True)))


def view_shape(side: int, most_shells: int = 96) -> tuple[int, int]:
    """Return the shells and angles that suit frames of this side. A shell is a pixel or two wide, up to a limit."""
    shells = min(max(side * 3 // 128 * 16, 32), most_shells)
    return shells, 64 * math.ceil(shells / 48)


def friedel_agreement(views: Views) -> float:
    """Return the correlation of the first view's measured cells with their opposites, or 0 if none has one."""
    (values, mates), (measured, opposite) = (x[0].chunk(2, 1) for x in (views.values, views.measured))
    pairs = torch.stack([values, mates])[:, measured & opposite]
    return float(pairs.corrcoef()[0, 1].nan_to_num()) if pairs.shape[1] > 1 else 0.0
