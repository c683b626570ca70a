"""Find where the beam meets the detector, from Friedel's law: a pattern is symmetric about that point."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch.nn.functional import pad

from .devices import constant
from .gridding import fast_fft_size

_SEARCH_SIDE = 128  # the centre is sought in a frame that is binned to at most this
_SEARCH_PADDING = 1.5  # of its transform, which then finds a centre up to an eighth of the side from the edges
_LINEAR_BELOW, _DARKEST = 3.0, 0.2  # in mean counts: where the logarithm starts, and below which no shadow shows
_LUCK = 0.02
_CANDIDATES = 32
_SHADOW_DEPTH, _LARGEST_SHADOW = 3.0, 0.08  # how many times darker than its surroundings, and its share of the frame


def binned(values: torch.Tensor, factor: int) -> torch.Tensor:
    """Sum `(B, H, W)` values over squares of `factor` pixels, from the first pixel on."""
    if factor == 1:
        return values
    if values.shape[1] % factor or values.shape[2] % factor:
        values = pad(values, (0, -values.shape[2] % factor, 0, -values.shape[1] % factor))
    rows = sum((values[:, start::factor] for start in range(1, factor)), values[:, ::factor])
    return sum((rows[:, :, start::factor] for start in range(1, factor)), rows[:, :, ::factor])


def _spread(values: torch.Tensor, steps: Sequence[int]) -> torch.Tensor:
    """Return the maximum of `(B, H, W)` values over a square about each, whose side is 1 plus the steps' even sum."""
    values = pad(values, (sum(steps) // 2,) * 4, value=-math.inf)
    for axis, step in product((1, 2), steps):
        length = values.shape[axis] - step
        values = torch.maximum(values.narrow(axis, 0, length), values.narrow(axis, step, length))
    return values


def _shadows(counts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Mark the `(B, H, W)` pixels about a beam stop that no mask covers: dark, small, and amid a bright background.

    The counts have a mean of 1. Gaps between wide discs or rings are as dark, but take up far more of the frame.
    """
    is_missing = weights == 0
    brightness = counts / weights.clamp(min=1) + _DARKEST
    background = _spread(-_spread(-brightness.masked_fill(is_missing, 1e30), (1, 1)), (1, 1))  # without narrow peaks
    filled = -_spread(-_spread(background.masked_fill(is_missing, 0), (1, 2, 4, 5)), (1, 2, 4, 5))
    dark = ((filled > _SHADOW_DEPTH * brightness) & ~is_missing).float()
    return _spread(dark, (1, 1)) * (brightness < 1.5 * filled) * (dark.mean((1, 2), keepdim=True) < _LARGEST_SHADOW)


def _smoothed(values: torch.Tensor) -> torch.Tensor:
    """Sum `(B, H, W)` values with binomial weights, so that a narrow spot looks alike wherever it lies in its pixel."""
    values = pad(values, (2,) * 4)
    for _ in range(4):
        values = values[:, 1:] + values[:, :-1]
        values = values[:, :, 1:] + values[:, :, :-1]
    return values


def friedel_centres(counts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the `(B, 2)` points (x, y) about which `(B, H, W)` counts, zero where the weights are, are most symmetric.

    A point's score is the correlation of the compressed counts with their opposites, over the pairs that are both
    measured. For all points at once, those sums are convolutions.
    """
    factor = math.ceil(math.sqrt(counts[0].numel()) / _SEARCH_SIDE)
    counts, weights = binned(counts, factor), binned(weights, factor)
    counts = counts * (weights.sum((1, 2), keepdim=True) / counts.sum((1, 2), keepdim=True).clamp(min=1e-30))
    lit = 1 - _shadows(binned(counts, 2), binned(weights, 2))[:, :, None, :, None].expand(-1, -1, 2, -1, 2)
    lit = lit.flatten(3).flatten(1, 2)[:, : counts.shape[1], : counts.shape[2]]
    valid = (weights > factor**2 / 2) * lit
    values = (_smoothed(counts * lit) / _smoothed(weights * lit).clamp(min=1) + _LINEAR_BELOW).log_()
    values = (
        values - (values * valid).sum((1, 2), keepdim=True) / valid.sum((1, 2), keepdim=True).clamp(min=1)
    ) * valid

    height, width = (fast_fft_size(side * _SEARCH_PADDING, (2, 3, 5)) for side in values.shape[1:])
    plain, squared, measured = (torch.fft.rfft2(x, (height, width)) for x in (values, values.square(), valid))
    pairs = torch.fft.irfft2(plain.square_(), (height, width))
    power = torch.fft.irfft2(squared.mul_(measured), (height, width))
    # Where few pixels have an opposite, a high correlation is luck.
    scores = (pairs / (power + _LUCK * values.square().sum((1, 2), keepdim=True) + 1e-12)).flatten(1)

    # A lattice is nearly symmetric half way between its spots too, so peaks are compared at their interpolated tops.
    tops, places = scores.topk(_CANDIDATES, sorted=False)
    steps = constant(counts.device, torch.int64, 1, width)
    before, after = (
        scores.gather(1, ((places[..., None] + sign * steps) % (height * width)).flatten(1)).view(*places.shape, 2)
        for sign in (-1, 1)
    )
    slope, bend = (after - before) / 2, (2 * tops[..., None] - before - after).clamp(min=1e-12)
    offsets = (slope / bend).clamp(-0.5, 0.5)
    best = (tops + (slope * offsets - bend * offsets**2 / 2).sum(2)).argmax(1)[:, None, None].expand(-1, 1, 2)
    sums = (torch.stack([places % width, places // width], 2) + offsets).gather(1, best)[:, 0]
    periods, sides = (constant(counts.device, sums.dtype, *x) for x in ((width, height), counts.shape[:0:-1]))
    sums = (sums - sides + periods / 2) % periods + sides - periods / 2
    return (sums + 1) / 2 * factor - 0.5
