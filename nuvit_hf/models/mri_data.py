"""MRI data in memory, as the readers return it and the processor takes it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Scan:
    """A magnitude volume, or one slice, in any unit of intensity.

    Attributes:
        voxels: `(Z, Y, X)`, along the stored axes that are nearest to: feet to head, front to back, and the patient's
            right to left. So `voxels[z]` is an axial slice as radiologists view it.
        spacing_mm: Between voxels along Z, Y and X. With None, the volume is a stack of slices with no geometry.
    """

    voxels: NDArray[np.float32]
    spacing_mm: tuple[float, float, float] | None = None

    def __post_init__(self) -> None:
        if np.ndim(self.voxels) != 3:
            raise ValueError(
                f"voxels has shape {np.shape(self.voxels)}, but must be (Z, Y, X). One slice is (1, Y, X)."
            )


@dataclass(frozen=True)
class KSpace:
    """Measured 2D k-space: the sum over pixels n of `image[n] * exp(-i k · (n - shape // 2))`, for each coil.

    Attributes:
        values: Cartesian `(slices, coils, H, W)`, with k = 0 at `(H // 2, W // 2)` and 0 where nothing was measured.
            Or, with a trajectory, `(slices, coils, samples)`.
        trajectory: `(samples, 2)` or `(slices, samples, 2)` frequencies (ky, kx) in radians per pixel, within ±π.
        shape: With a trajectory, the `(H, W)` of the image whose pixels those are.
        crop: The `(H, W)` of the middle part of the image that is kept, such as without readout oversampling.
    """

    values: NDArray[np.complex64]
    trajectory: NDArray[np.float32] | None = None
    shape: tuple[int, int] | None = None
    crop: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        shape = tuple(np.shape(self.values))
        if len(shape) != (4 if self.trajectory is None else 3):
            raise ValueError(
                f"values has shape {shape}, but must be (slices, coils, H, W), or (slices, coils, samples) with a "
                "trajectory. Add axes of size 1."
            )
        if self.trajectory is None:
            return
        if self.shape is None or np.shape(self.trajectory) not in ((shape[2], 2), (shape[0], shape[2], 2)):
            raise ValueError(f"These values need a trajectory of shape ({shape[2]}, 2), and the image's shape.")
        if not np.abs(self.trajectory).max() <= 1.1 * np.pi:
            raise ValueError("The trajectory goes past ±π. Give it in radians per pixel.")
