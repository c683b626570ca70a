"""Volumes in any stored axis order, to the one that `Scan` has."""

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import needs_extra
from nuvit_hf.models.mri_data import Scan


def oriented_scan(voxels: NDArray[np.float32], steps_mm: NDArray[np.float64]) -> Scan:
    """Permute and flip a 3D array, without resampling it.

    Args:
        steps_mm: `(3, 3)`. Column i is one voxel along axis i, towards the patient's (right, front, head).
    """
    with needs_extra("mri"):
        from nibabel import affines, orientations
    stored = orientations.io_orientation(affines.from_matvec(steps_mm))
    change = orientations.ornt_transform(stored, orientations.axcodes2ornt("SPL"))
    z, y, x = np.linalg.norm(steps_mm, axis=0)[change[:, 0].argsort()].round(6).tolist()
    return Scan(np.ascontiguousarray(orientations.apply_orientation(voxels, change)), (z, y, x))
