"""The resolution up to which a file's higher-order aberrations can be ignored."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nuvit_hf.io.errors import InputError

if TYPE_CHECKING:
    from nuvit_hf.io.particles.table import Particles

TOLERANCE_RADIANS = np.pi / 4
PARTICLE_RADIUS = 1 / 4  # as a fraction of the field of view: boxes are about twice as wide as the particle
FREQUENCIES = np.arange(1, 2001) / 2000  # 1/Å
DIRECTIONS = np.linspace(0, np.pi, 48, endpoint=False)[:, None]
IDENTITY = np.array([1.0, 0.0, 0.0, 1.0])


def resolution_limit(particles: "Particles") -> float | None:
    """Return the resolution in Å (1 at best) at which the phase error can reach π/4, or None if there is none.

    The worst row and direction of each term are added up, so the limit errs on the safe side.
    """
    error = np.zeros_like(FREQUENCIES)
    for power, coefficients in _power_terms(particles):
        error += np.max(np.abs(coefficients), where=np.isfinite(coefficients), initial=0) * FREQUENCIES**power
    for name, first_order in (("rlnEvenZernike", 0), ("rlnOddZernike", 1)):
        if name in particles.source.columns:
            lists = set(particles.source.columns[name][particles.rows].tolist())
            errors = [_zernike_error(_parse_list(particles, name, text), first_order) for text in lists]
            error += np.max(errors, axis=0, initial=0)
    if not error.any():
        return None
    too_large = error > TOLERANCE_RADIANS
    return float(1 / FREQUENCIES[max(int(too_large.argmax()) - 1, 0) if too_large.any() else -1])


def _power_terms(particles: "Particles") -> Iterator[tuple[int, np.ndarray]]:
    """Yield p and `(N,)` coefficients c, for phase errors of at most |c| s^p radians at s per Å."""

    def read(*names: str) -> np.ndarray | None:
        values = particles.source.columns.vectors(*names)
        return None if values is None else values[particles.rows].reshape(len(particles), -1)

    # cryoSPARC's magnification error moves the particle's edge, and further down stretches the CTF's rings.
    strain = read("ctf/anisomag")
    if strain is not None and particles.field_of_view_angstrom:
        shared = np.nan_to_num(strain[:, [0, 3]]).mean() * IDENTITY  # scales the map, but does not blur it
        yield 1, 2 * np.pi * _largest_stretch(strain - shared) * PARTICLE_RADIUS * particles.field_of_view_angstrom
    if (shift := read("ctf/shift_A")) is not None:
        yield 1, 2 * np.pi * np.hypot(*shift.T)

    if particles.voltage is None:
        return
    volts = 1e3 * np.where(particles.voltage > 0, particles.voltage, np.nan)
    wavelength = 12.2639 / np.sqrt(volts + 0.97845e-6 * volts**2)
    if strain is not None and particles.defocus_u is not None:
        yield 2, 2 * np.pi * wavelength * particles.defocus_u * _largest_stretch(strain)
    if (mrad := read("rlnBeamTiltX", "rlnBeamTiltY")) is not None and particles.spherical_aberration is not None:
        yield 3, 2 * np.pi * wavelength**2 * (1e7 * particles.spherical_aberration) * (1e-3 * np.hypot(*mrad.T))
    if (tilt := read("ctf/tilt_A")) is not None:
        yield 3, 2 * np.pi * wavelength**2 * np.hypot(*tilt.T)
    if (trefoil := read("ctf/trefoil_A")) is not None:
        yield 3, 2 * np.pi / 3 * wavelength**2 * np.hypot(*trefoil.T)
    if (tetra := read("ctf/tetra_A")) is not None:
        yield 4, 2 * np.pi * wavelength**3 * (np.hypot(*tetra.T[:2]) + np.hypot(*tetra.T[2:]) / 4)


def _largest_stretch(matrices: np.ndarray) -> np.ndarray:
    """Return the largest singular value of each flattened 2 × 2 matrix in `(N, 4)`."""
    a, b, c, d = matrices.T
    return (np.hypot(a + d, b - c) + np.hypot(a - d, b + c)) / 2


def _parse_list(particles: "Particles", name: str, text: object) -> list[float]:
    try:
        return [float(number) for number in str(text).strip("[]").split(",") if number]
    except ValueError as error:
        raise InputError(f"{particles.path}: {name} is '{text}'. Write it as a list, such as [0.1,-2,0].") from error


def _zernike_error(coefficients: list[float], first_order: int) -> np.ndarray:
    """Return the largest phase at each of `FREQUENCIES`, for RELION's unnormalised polynomials Z(n, m) of s in 1/Å.

    They come in the order n = first_order, first_order + 2, ..., and within each n, m = -n, -n + 2, ..., n.
    """
    orders = ((n, m) for n in range(first_order, 2 * len(coefficients) + 2, 2) for m in range(-n, n + 1, 2))
    phase = np.zeros((len(DIRECTIONS), len(FREQUENCIES)))
    for coefficient, (n, m) in zip(coefficients, orders, strict=False):
        depth = (n - abs(m)) // 2
        radial = sum(
            (-1) ** k * math.comb(n - k, k) * math.comb(n - 2 * k, depth - k) * FREQUENCIES ** (n - 2 * k)
            for k in range(depth + 1)
        )
        phase += coefficient * radial * (np.cos(m * DIRECTIONS) if m >= 0 else np.sin(-m * DIRECTIONS))
    return np.abs(phase).max(axis=0)
