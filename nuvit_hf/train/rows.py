"""Rows of a data set, and the arrays that are kept for them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]


def sample_rows(rows: Rows, count: int) -> Rows:
    """Return at most `count` of the rows, in order, and the same each time."""
    return np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))
