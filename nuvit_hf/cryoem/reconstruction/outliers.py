"""Which particles are junk: those that hold too little of the molecule, or too much of something else."""

import numpy as np
from numpy.typing import NDArray
from scipy.stats import median_abs_deviation

OUTLIER_SCORE = 3.0  # above this, a particle counts as an outlier
_SMALLEST_GROUP = 200


def _robust_z(values: NDArray[np.floating]) -> NDArray[np.floating]:
    return (values - np.median(values)) / max(median_abs_deviation(values, scale="normal"), 1e-6)


def outlier_scores(
    match: NDArray[np.floating], residual: NDArray[np.floating], groups: NDArray[np.integer]
) -> NDArray[np.float32]:
    """Return how many robust standard deviations a particle's match is too low, or its residual too high.

    The match is with the consensus, not with the particle's own state: a model learns any junk that is common.

    Args:
        match: `(N,)` the least-squares scale of the consensus in each image.
        residual: `(N,)` the mean square of what the model leaves unexplained.
        groups: `(N,)` optics groups. Their ice and detectors differ, so each large one is its own standard.
    """

    def scores(members: NDArray[np.bool_] | slice) -> NDArray[np.floating]:
        return np.maximum(-_robust_z(match[members]), _robust_z(np.log(residual[members].clip(1e-6))))

    result = scores(slice(None))
    for group, count in zip(*np.unique(groups, return_counts=True), strict=True):
        if count >= _SMALLEST_GROUP:
            result[groups == group] = scores(groups == group)
    return result.astype(np.float32)
