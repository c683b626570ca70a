"""`Stencil.spread` as one compiled loop, which a CPU runs four times as fast as it runs the tensor operations."""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
_RING = 256  # points of every image in turn: they fall in one thin shell of the tables, which fits the cache


@numba.njit(nogil=True, fastmath={"contract"})
def insert_slices(
    spectra: Floats, ctf: Floats, rotations: Floats, points: Floats, grid_size: int, sums: Floats, weights: Floats
) -> None:
    """Add `ctf · spectra` into the `(rows, 2)` table `sums`, and `ctf²` into the `(rows,)` table `weights`.

    Args:
        spectra, ctf, rotations: The fields of a `ParticleBatch`.
        points: `(2, P)` frequencies (x, y) in the grid's own steps.
    """
    zero, one, width = np.float32(0), np.float32(1), grid_size // 2 + 1
    middle, last_x, last = np.float32(width - 1), np.float32(width - 1.001), np.float32(grid_size - 1.001)
    last_cell = len(weights) - (grid_size + 1) * width - 2
    cells, places = np.empty(_RING, np.int32), np.empty((4, _RING), np.float32)
    for start in range(0, points.shape[1], _RING):
        across, down = points[0][start : start + _RING], points[1][start : start + _RING]
        for image in range(len(ctf)):
            xx, xy, xz = rotations[image, 0, 0], rotations[image, 0, 1], rotations[image, 0, 2]
            yx, yy, yz = rotations[image, 1, 0], rotations[image, 1, 1], rotations[image, 1, 2]
            for n in range(len(across)):  # apart from the sums, so that it is vectorised
                x = across[n] * xx + down[n] * yx
                sign = -one if x < 0 else one
                x = min(x * sign, last_x)
                y = min(max((across[n] * xy + down[n] * yy) * sign + middle, zero), last)
                z = min(max((across[n] * xz + down[n] * yz) * sign + middle, zero), last)
                cell: Any = (np.int32(z) * grid_size + np.int32(y)) * width + np.int32(x)
                cells[n] = min(max(cell, 0), last_cell)  # nothing checks the rows, and a pose could be NaN
                places[0, n], places[1, n], places[2, n] = x - np.floor(x), y - np.floor(y), z - np.floor(z)
                places[3, n] = sign
            transfers, values = ctf[image, start:], spectra[image, start:]
            for n in range(len(across)):
                x, y, z, transfer = places[0, n], places[1, n], places[2, n], transfers[n]
                real, imaginary = values[n, 0] * transfer, values[n, 1] * transfer * places[3, n]
                for corner in range(8):
                    high_x, high_y, high_z = corner & 1, corner >> 1 & 1, corner >> 2
                    share = (z if high_z else one - z) * (y if high_y else one - y) * (x if high_x else one - x)
                    row = np.uint64(cells[n] + (high_z * grid_size + high_y) * width + high_x)
                    sums[row, 0] += share * real
                    sums[row, 1] += share * imaginary
                    weights[row] += share * (transfer * transfer)
