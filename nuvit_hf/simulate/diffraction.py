"""Raw diffraction patterns of single crystals and powders, with the faults of a real detector.

Orientation, scale, exposure and background are drawn alike for every class, so that only the arrangement of the peaks
tells the classes apart. The Ewald sphere is flat, as it nearly is for electrons.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.simulate.lattices import LATTICES, second_axis

# The positions of the atoms in each powder's unit cell.
_CENTRED = [(0, 0, 0), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
_ATOMS = {
    "fcc": np.array(_CENTRED),
    "bcc": np.array([(0, 0, 0), (0.5, 0.5, 0.5)]),
    "diamond": np.concatenate([_CENTRED, np.add(_CENTRED, 0.25)]),
    "hcp": np.array([(1 / 3, 2 / 3, 1 / 4), (2 / 3, 1 / 3, 3 / 4)]),
}
CLASSES = {"spots": LATTICES, "rings": tuple(_ATOMS)}
GAP, DEAD = 2**16 - 1, 2**16 - 2  # as a Dectris detector writes them in 16 bits
# These are fractions of the frame's side.
_STOP_RADIUS, _ARM_WIDTH, _GAP_WIDTH, _WANDER = 0.055, 0.025, 0.02, 0.03
_SPOT_SPACING, _FIRST_RING = (0.07, 0.13), (0.12, 0.2)
_DEAD_SHARE, _STOP_TRANSMISSION = 0.002, 0.01
_BACKGROUND_COUNTS = (0.3, 30)  # for each pixel, half way out


class Detector(NamedTuple):
    """The `(size, size)` pixels that are in the beam stop's shadow, in the gaps between modules, and dead."""

    stop: NDArray[np.bool_]
    gaps: NDArray[np.bool_]
    dead: NDArray[np.bool_]

    @classmethod
    def draw(cls, size: int, rng: np.random.Generator) -> "Detector":
        y, x = (np.indices((size, size)) + 0.5) / size - 0.5
        along_arm = (x + 1j * y) * np.exp(2j * math.pi * rng.random())
        stop = (np.abs(along_arm) < _STOP_RADIUS) | ((along_arm.real > 0) & (np.abs(along_arm.imag) < _ARM_WIDTH / 2))
        across, down = rng.uniform(0.1, 0.3, 2)
        distances = np.minimum(np.abs(x - across), np.minimum(np.abs(y - down), np.abs(y - down + 0.42)))
        return cls(stop, distances < _GAP_WIDTH / 2, rng.random((size, size)) < _DEAD_SHARE)


@cache
def powder_lines(kind: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the radii of a powder's rings over that of its first, and their summed squared structure factors."""
    indices = np.indices((21,) * 3).reshape(3, -1).T - 10
    h, k, ell = indices.T
    squares = 4 / 3 * (h * h + h * k + k * k) + 3 / 8 * ell**2 if kind == "hcp" else h * h + k * k + ell**2
    power = np.abs(np.exp(2j * math.pi * indices @ _ATOMS[kind].T).sum(1)) ** 2
    allowed = (power > 1e-6) & (squares > 0)
    distinct, ring = np.unique(squares[allowed].round(6), return_inverse=True)
    radii = np.sqrt(distinct / distinct[0])
    return radii[radii < 5], np.bincount(ring, power[allowed])[radii < 5]


def _rings(kind: str, radius: NDArray[np.float64], size: int, rng: np.random.Generator) -> NDArray[np.float64]:
    ratios, power = powder_lines(kind)
    heights = power / power[0] / ratios**2 * rng.lognormal(0, 0.3, len(ratios))
    steps = np.arange(0, size, 0.25)
    offsets = (steps[:, None] - ratios * rng.uniform(*_FIRST_RING) * size) / rng.uniform(0.6, 1.5)
    return np.interp(radius, steps, np.exp(-np.minimum(offsets**2, 100) / 2) @ heights) * 10 ** rng.uniform(0.5, 1.7)


def _spots(kind: str, centre: NDArray[np.float64], size: int, rng: np.random.Generator) -> NDArray[np.float64]:
    second, steps = second_axis(kind, rng), np.arange(-20, 21)
    second = complex(second.real, rng.choice([-1, 1]) * second.imag)
    cell = rng.uniform(*_SPOT_SPACING) * size * np.exp(2j * math.pi * rng.random()) / math.sqrt(abs(second.imag))
    sites, heights = (steps[:, None] + steps * second).ravel() * cell, rng.exponential(size=len(steps) ** 2)
    heights = np.where(np.arange(len(sites)) < len(sites) // 2, heights, heights[::-1])  # Friedel's law
    heights *= rng.lognormal(0, 0.2, len(sites)) * 10 ** rng.uniform(1.5, 3)
    shown, width = (sites != 0) & (np.abs(sites) < 0.8 * size), rng.uniform(0.6, 1.3)
    offsets = (np.stack([sites.real, sites.imag])[:, shown, None] + centre[:, None, None] - np.arange(size)) / width
    along_x, along_y = np.exp(-np.minimum(offsets**2, 100) / 2)
    return (along_y.T * heights[shown]) @ along_x


def diffraction_pattern(
    kind: str, detector: Detector, rng: np.random.Generator
) -> tuple[NDArray[np.uint16], NDArray[np.float64]]:
    """Return the `(size, size)` counts of a lattice or a powder from `CLASSES`, and its centre (x, y) in pixels."""
    size = len(detector.stop)
    centre = (size - 1) / 2 + rng.uniform(-_WANDER, _WANDER, 2) * size
    radius = np.hypot(np.arange(size) - centre[0], np.arange(size)[:, None] - centre[1])
    peaks = _spots(kind, centre, size, rng) if kind in LATTICES else _rings(kind, radius, size, rng)
    peaks *= np.exp(-((radius / (rng.uniform(0.25, 0.45) * size)) ** 2))  # the Debye-Waller factor
    background = (0.25 / (radius / size + 0.02)) ** rng.uniform(1, 2.5)
    expected = (peaks + background) * np.exp(rng.uniform(*np.log(_BACKGROUND_COUNTS)))
    counts = np.minimum(rng.poisson(np.where(detector.stop, _STOP_TRANSMISSION, 1) * expected), DEAD - 1)
    return np.select([detector.gaps, detector.dead], [GAP, DEAD], counts).astype(np.uint16), centre
