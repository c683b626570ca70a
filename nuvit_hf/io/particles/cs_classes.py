"""cryoSPARC's jobs with several 3D classes, which align every particle to each of them."""

import logging
import re

import numpy as np

from nuvit_hf.io.particles.columns import Columns

_SINGLE, _MULTI = "alignments3D", "alignments3D_multi"
_POSE_FIELDS = ("pose", "shift", "psize_A", "split")

logger = logging.getLogger(__name__)


def add_best_class(columns: Columns) -> None:
    """Fill in `alignments3D/*` from each particle's class of the highest posterior.

    Poses that are there already stay. So do classes, unless they are all one, as a consensus refinement leaves them.
    """
    numbers = sorted(int(x[1]) for name in columns.names if (x := re.fullmatch(r"alignments_class_(\d+)/pose", name)))

    def by_class(field: str) -> np.ndarray | None:
        """Return a field as `(N, K, ...)`, with K = 1 if the classes share it."""
        names = [f"alignments_class_{number}/{field}" for number in numbers]
        if names:
            return np.stack([columns[x] for x in names], 1) if all(x in columns for x in names) else None
        if (name := f"{_MULTI}/{field}") not in columns:
            return None
        return columns[name][:, None] if columns[name].ndim == 1 + (field in ("pose", "shift")) else columns[name]

    posterior, poses = by_class("class_posterior"), by_class("pose")
    if posterior is not None:
        best = np.nan_to_num(posterior).argmax(1)
    elif poses is not None and poses.shape[1] == 1:
        best = np.zeros(len(poses), int)
    else:
        return
    if f"{_SINGLE}/class" not in columns or not np.ptp(columns[f"{_SINGLE}/class"]):
        columns.set(f"{_SINGLE}/class", np.array(numbers)[best] if numbers else best)
    if f"{_SINGLE}/pose" in columns or poses is None or not poses.any():  # a job fills what it does not set with zeros
        return
    for field in _POSE_FIELDS:
        if (values := by_class(field)) is not None:
            columns.set(f"{_SINGLE}/{field}", values[np.arange(len(best)), best.clip(max=values.shape[1] - 1)])
    if np.ptp(best):
        logger.info(
            "%s: each particle has the pose of its most probable class. Unless the classes' maps are aligned with "
            "each other, map one class at a time.",
            columns.path,
        )
