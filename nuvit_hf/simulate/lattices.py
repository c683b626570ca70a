"""Disordered 2D crystal lattices, the paper's synthetic task.

Orientation, offset and the unit cell's area are drawn alike for every class, so that only the cell's shape tells
the classes apart.
"""

import math

import numpy as np
from numpy.typing import NDArray

LATTICES = ("square", "rectangular", "hexagonal", "oblique")
SPACING_PIXELS = (5.0, 7.0)  # the root of the unit cell's area
_SPOT_PIXELS = 0.8
# Ranges of the ratio of the cell's sides and of the angle between them, in degrees. No two classes come close.
_CELLS = {
    "square": ((1.0, 1.0), (90.0, 90.0)),
    "rectangular": ((1.35, 1.65), (90.0, 90.0)),
    "hexagonal": ((1.0, 1.0), (60.0, 60.0)),
    "oblique": ((1.25, 1.45), (70.0, 78.0)),
}


def second_axis(kind: str, rng: np.random.Generator) -> complex:
    """Draw a unit cell whose first axis is 1, and return its second as x + iy."""
    ratio, degrees = (rng.uniform(*limits) for limits in _CELLS[kind])
    return ratio * np.exp(1j * math.radians(degrees))


def lattice_points(kind: str, size: int, disorder: float, rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the `(N, 2)` sites (y, x) in and around a square of `size` pixels.

    Each is moved by `disorder` times the spacing, in a random direction.
    """
    second = second_axis(kind, rng)
    spacing, turn, mirror = rng.uniform(*SPACING_PIXELS), rng.uniform(0, 2 * math.pi), rng.choice([-1, 1])
    second = complex(second.real, mirror * second.imag)
    reach = math.ceil(1.5 * size / spacing) + 2
    steps = np.arange(-reach, reach + 1)
    sites = (steps[:, None] + rng.random() + (steps + rng.random()) * second).ravel() / math.sqrt(abs(second.imag))
    sites = (sites + disorder * np.exp(2j * math.pi * rng.random(len(sites)))) * spacing * np.exp(1j * turn)
    points = np.stack([sites.imag, sites.real], 1)
    return points[np.abs(points).max(1) < size / 2 + 4 * _SPOT_PIXELS] + (size - 1) / 2


def lattice_image(kind: str, size: int, disorder: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Draw a lattice as a `(size, size)` picture of Gaussian spots."""
    offsets = lattice_points(kind, size, disorder, rng).T[:, :, None] - np.arange(size)
    along_y, along_x = np.exp(-np.minimum((offsets / _SPOT_PIXELS) ** 2, 100) / 2)
    return np.minimum(200 * along_y.T @ along_x, 255).round().astype(np.uint8)
