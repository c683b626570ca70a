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
