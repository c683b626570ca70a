"""Wave packets: the spectrum, windowed into wedges and evaluated at a coarse grid of positions.

The packet of wedge W at position x is `(2π)⁻² ∫ F(k) W(k) exp(i k·x) d²k`, the image filtered by W. Its modulus,
a first-order scattering coefficient, hardly moves under the small shifts that scramble the phases of F. Each wedge's
own points are spread onto a small box of regular bins, and two small matrix products sum that box at every position.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .cache import cached_tables
from .gridding import Kernel, SparseSum, sparse_sum
from .grids import Grid

_KERNEL_WIDTH = 3
_OVERSAMPLING = 1.4
# A wedge is a Gaussian in log radius and in angle. These standard deviations make neighbouring wedges overlap.
_LOG_RADIUS_WIDTH, _ANGLE_WIDTH = 0.45, 0.75  # an octave is 0.69; in steps between orientations
_WINDOW_FLOOR = 0.05  # windows are lowered by this much, which ends their tails


class Band(NamedTuple):
    """Wedges of one scale, evaluated at `side` × `side` positions. With no orientations, it is a low-pass disc.

    `frequency` is the wedges' central radius, or the disc's standard deviation, in radians per pixel.
    """

    frequency: float
    orientations: int
    side: int

    def windows(self, points: NDArray[np.float64], full_turn: bool) -> NDArray[np.float64]:
        """Return the `(wedges, P)` windows at `(P, 2)` frequencies (ky, kx). Each peaks at 1."""
        radius = np.hypot(*points.T)
        if self.orientations == 0:
            exponent = (radius[None] / self.frequency) ** 2
        else:
            step = math.pi / self.orientations
            directions = np.arange(self.orientations * (2 if full_turn else 1))[:, None] * step - math.pi / 2
            angle = (np.arctan2(*points.T) - directions + math.pi) % (2 * math.pi) - math.pi
            log_radius = np.log(np.maximum(radius, 1e-9) / self.frequency)
            exponent = (log_radius / _LOG_RADIUS_WIDTH) ** 2 + (angle / (_ANGLE_WIDTH * step)) ** 2
        return np.maximum(np.exp(-exponent / 2) - _WINDOW_FLOOR, 0) / (1 - _WINDOW_FLOOR)

    def positions(self, image_size: int) -> NDArray[np.float64]:
        """Return the `(side,)` centres of equal cells along one axis, in pixels from the NUFFT's origin."""
        return (np.arange(self.side) + 0.5) * image_size / self.side - 0.5 - image_size // 2


class _Plan(NamedTuple):
    spread: SparseSum
    synthesis: torch.Tensor


@cached_tables
def _plan(grid: Grid, band: Band, device: torch.device) -> _Plan:
    points, areas = grid.points().reshape(-1, 2), grid.areas().ravel()
    count = len(points)
    if grid.span < 2 * math.pi:  # the other half of a real image's spectrum holds the conjugates
        points, areas = np.concatenate([points, -points]), np.tile(areas, 2)
    windows = band.windows(points, grid.full_turn) * areas * grid.image_size / (2 * math.pi) ** 2
    wedge, point = np.nonzero(windows * (np.hypot(*points.T) < math.pi * grid.max_frequency))
    if len(np.unique(wedge)) < len(windows):
        raise ValueError(
            f"A grid of {grid.num_shells} × {grid.num_angles} leaves some wave packets without a single point. "
            "Raise num_shells and num_angles, or lower num_scales."
        )
    kernel = Kernel(_KERNEL_WIDTH, grid.image_size, math.ceil(grid.image_size * _OVERSAMPLING))
    (y, weights_y), (x, weights_x) = (kernel.taps(points[point, axis]) for axis in (0, 1))

    # A modulus ignores a shift in frequency, so every wedge's box starts at bin 0 and all share one synthesis.
    first_bin = 0 if band.orientations else min(y.min(), x.min())
    for bins in (y, x):
        corners = np.array([bins[wedge == index].min() for index in range(len(windows))])
        bins -= corners[wedge, None] if band.orientations else first_bin
    box = int(max(y.max(), x.max())) + 1
    rows = ((wedge[:, None, None] * box + y[:, :, None]) * box + x[:, None, :]).ravel()
    weights = (windows[wedge, point, None, None] * weights_y[:, :, None] * weights_x[:, None, :]).ravel()
    point = np.repeat(point, _KERNEL_WIDTH**2)
    # Real and imaginary parts are rows of their own, so that a conjugate is only a negative weight.
    spread = sparse_sum(
        np.concatenate([2 * rows, 2 * rows + 1]),
        np.concatenate([2 * (point % count), 2 * (point % count) + 1]),
        np.concatenate([weights, np.where(point < count, weights, -weights)]),
        2 * len(windows) * box**2,
        device,
    )

    positions = band.positions(grid.image_size)
    waves = np.exp(2j * math.pi * np.outer(positions, first_bin + np.arange(box)) / kernel.padded_size)
    waves /= kernel.taper(positions)[:, None]
    synthesis = np.stack([np.stack([waves.real, -waves.imag], -1), np.stack([waves.imag, waves.real], -1)])
    return _Plan(spread, torch.tensor(synthesis.reshape(2 * band.side, 2 * box), dtype=torch.float32, device=device))


def wave_packets(table: torch.Tensor, grid: Grid, band: Band, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Evaluate one band's packets, each up to a phase that depends only on its position (none for a low-pass band).

    Args:
        table: `(shells · angles · 2, N)` float32 unitary spectra of N images, real and imaginary parts interleaved.
    Returns:
        `(wedges, 2, side, side, N)` real and imaginary parts in `dtype`, in the units of the pixels.
    """
    plan, count = _plan(grid, band, table.device), table.shape[1]
    synthesis, length = plan.synthesis.to(dtype), plan.synthesis.shape[1]
    along_x = synthesis @ plan.spread.apply(table).to(dtype).view(-1, length, count)
    along_y = synthesis @ along_x.view(-1, length, band.side * count)
    return along_y.view(-1, 2, band.side, band.side, count)
