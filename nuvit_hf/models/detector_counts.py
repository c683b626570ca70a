"""Pictures of counts, whose few brightest pixels would drown the rest on a linear scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .pattern_data import missing_from

_SAMPLED_VALUES = 4096
_WIDE_RANGE = 30  # how far the brightest pixel lies above the median, in units of the bulk's spread


def gap_marks(pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the pixels at the top of a type of 32 bits or more, which no count reaches."""
    if pixels.dtype.kind not in "ui" or pixels.itemsize < 4:
        return np.zeros(pixels.shape, bool)
    return pixels >= missing_from(pixels.dtype)


def bulk_of(pixels: NDArray[Any]) -> tuple[float, float, bool]:
    """Return the median of a picture's values, the spread of most of them, and whether a few lie far above that."""
    marks = gap_marks(pixels)
    values = pixels[~marks & np.isfinite(pixels)].astype(np.float64)
    if not values.size:
        return 0.0, 0.0, False
    low, median, high = np.quantile(values[:: values.size // _SAMPLED_VALUES | 1], [0.02, 0.5, 0.95])
    spread = high - low or np.abs(values[values != median] - median).min(initial=np.ptp(values))
    return float(median), float(spread), bool(marks.any() or values.max() - median > _WIDE_RANGE * spread)


def log_counts(values: torch.Tensor, scale: Sequence[float]) -> torch.Tensor:
    """Compress values on a scale that is linear within the spread of a `scale` of (median, spread), and then log."""
    return ((values - scale[0]) * (4 / scale[1])).asinh()
