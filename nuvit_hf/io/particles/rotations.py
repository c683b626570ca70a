"""Pose parameters to the matrices R for which a particle's slice is q = (kx, ky, 0) · R."""

import numpy as np


def from_rotation_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return `(N, 3, 3)` matrices for cryoSPARC's `(N, 3)` rotation vectors in radians. NaN rows stay NaN."""
    from scipy.spatial.transform import Rotation

    return Rotation.from_rotvec(-vectors).as_matrix()


def from_euler_angles(degrees: np.ndarray) -> np.ndarray:
    """Return `(N, 3, 3)` matrices for RELION's `(N, 3)` angles rot, tilt and psi. NaN rows stay NaN.

    R = Rz(-psi) Ry(-tilt) Rz(-rot). Three rotation vectors take a fraction of the time of SciPy's `from_euler`.
    """
    rot, tilt, psi = np.radians(degrees).T[..., None]
    _, y, z = np.eye(3)
    with np.errstate(invalid="ignore"):
        return from_rotation_vectors(psi * z) @ from_rotation_vectors(tilt * y) @ from_rotation_vectors(rot * z)
