"""The outlier score: how far a particle holds too little of the molecule, or too much of something else."""

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.cryoem.reconstruction.junk import robust_z

_SMALLEST_GROUP = 200


def outlier_scores(
    match: NDArray[np.floating], residual: NDArray[np.floating], groups: NDArray[np.integer], good: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Return how many robust standard deviations a particle's match is too low, or its residual too high.

    The match is with the consensus, not with the particle's own state: a model learns any junk that is common.

    Args:
        match: `(N,)` the least-squares scale of the consensus in each image.
        residual: `(N,)` the mean square of what the model leaves unexplained.
        groups: `(N,)` optics groups. Their ice and detectors differ, so each large one is its own standard.
        good: `(N,)` the particles that set the standard. Junk may be too common for a median to ignore.
    """

    def scores(members: NDArray[np.bool_] | slice) -> NDArray[np.floating]:
        weak, noisy = (robust_z(x[members], x[members][good[members]]) for x in (-match, np.log(residual.clip(1e-6))))
        return np.maximum(weak, noisy)

    result = scores(slice(None))
    for group, count in zip(*np.unique(groups[good], return_counts=True), strict=True):
        if count >= _SMALLEST_GROUP:
            result[groups == group] = scores(groups == group)
    return result.astype(np.float32)
