"""Rows of a data set, and the arrays that are kept for them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]


def sample_rows(rows: Rows, count: int) -> Rows:
    """Return at most `count` of the rows, in order, and the same each time."""
    return np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))


def even_step(count: int, most: int, parts: int) -> int:
    """Return a batch size of at most `most` at which `parts` processes' last turn over the rows is as full as any."""
    return math.ceil(count / (math.ceil(count / (most * parts)) * parts))
