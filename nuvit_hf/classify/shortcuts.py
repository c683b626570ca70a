"""Whether the files' size or bit depth gives their class away, so that a score says little about their contents."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binom

from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.pixel_arrays import as_array
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.rows import Rows, sample_rows

_MOST_EXAMPLES, _FEWEST_OF_A_CLASS = 200, 8
_LUCK = 1e-3
_LEAST_GAIN = 0.5  # of the way from chance to a perfect score
_LEAST_RECALL = 0.9  # at which one class is given away, whatever the others do


def _size_and_depth(item: Any) -> tuple[tuple[int, ...], str, int]:
    """Return an item's three sides as stored, its type of pixel, and its number of channels."""
    if isinstance(item, Scan | KSpace):
        shape = item.voxels.shape if isinstance(item, Scan) else (len(item.values), *item.values.shape[2:], 1)
        return shape[:3], type(item).__name__, 1
    pixels = as_array(item)
    return (*pixels.shape[:2], 1), pixels.dtype.name, math.prod(pixels.shape[2:])


def _sample(labels: NDArray[np.int64], count: int) -> Rows:
    """Return at most `count` positions, spread evenly over the classes, or over some of them if they are many."""
    classes = sample_rows(np.unique(labels), count // _FEWEST_OF_A_CLASS)
    return np.concatenate([sample_rows(np.flatnonzero(labels == x), count // len(classes)) for x in classes])


def _telling_accuracy(distances: NDArray[Any], labels: NDArray[np.int64], groups: NDArray[Any]) -> float | None:
    """Return the balanced accuracy of each example's nearest neighbours in other groups, if it is far above chance.

    Args:
        distances: `(n, n)`, between the examples.
    """
    distances = np.where(groups[:, None] == groups, np.inf, distances)
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    votes = (distances == distances.min(1, keepdims=True)) / counts[labels]
    hits = np.bincount(labels, (votes * (labels[:, None] == labels)).sum(1) / votes.sum(1))
    recalls, chance = hits / counts, 1 / len(counts)

    def is_luck(right: Any, count: Any) -> Any:
        return binom.sf(np.round(right) - 1, count, chance) > _LUCK

    tells_all = recalls.mean() >= chance + _LEAST_GAIN * (1 - chance) and not is_luck(hits.sum(), len(labels))
    tells_one = ((recalls >= _LEAST_RECALL) & ~is_luck(hits, counts)).any()
    return round(float(recalls.mean()), 3) if tells_all or tells_one else None


def find_shortcuts(examples: Examples, complex_images: bool) -> dict[str, float]:
    """Return the balanced accuracy that size, bit depth or channels alone reach on a sample, where it is high."""
    source = examples.source
    if not isinstance(source, ImageSource) or examples.task == "multi_label":
        return {}
    sample = examples.select(_sample(examples.labels, min(_MOST_EXAMPLES, source.sample_size)))
    sizes, depths, channels = map(
        np.array, zip(*source.map_items(_size_and_depth, sample.rows, complex_images), strict=True)
    )
    groups = sample.rows if sample.groups is None or len(np.unique(sample.groups)) < 2 else sample.groups
    distances = {
        "image size": np.abs(np.log(sizes)[:, None] - np.log(sizes)).sum(2),
        "bit depth": depths[:, None] != depths,
        "the number of channels": channels[:, None] != channels,
    }
    found = {name: _telling_accuracy(x, sample.labels, groups) for name, x in distances.items() if x.any()}
    return {name: accuracy for name, accuracy in found.items() if accuracy is not None}
