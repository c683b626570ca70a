"""A file's higher-order aberrations, in RELION's terms (Zivanov, Nakane and Scheres, 2020).

Coefficients are of unnormalised Zernike polynomials Z(n, m) of the frequency in 1/Å. They come in order of n, and
within each n of m = -n, -n + 2, ..., n, where a negative m stands for the sine.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.columns import row_error

if TYPE_CHECKING:
    from nuvit_hf.io.particles.table import Particles

EVEN, ODD = 0, 1  # the first n of each kind
_MOST_TERMS = 100
# r^n cos(mθ) as a sum of polynomials: (place among the coefficients, weight). The sines' places come second.
_SHIFT, _COMA, _TREFOIL = [((1, 0), 1)], [((4, 3), 1 / 3), ((1, 0), 2 / 3)], [((5, 2), 1)]
_STAR, _TETRAFOIL = [((7, 5), 1 / 4), ((3, 1), 3 / 4)], [((8, 4), 1)]


class Aberrations(NamedTuple):
    """For N particles. Each is None if no particle has any.

    Attributes:
        odd: `(N, terms)` of the phase φ: the image's spectrum has been multiplied by exp(iφ).
        even: `(N, terms)` of a phase that is subtracted from the CTF's χ.
        magnification: `(N, 2, 2)` matrices M. The image's frequency k is truly M · k.
    """

    odd: np.ndarray | None
    even: np.ndarray | None
    magnification: np.ndarray | None


def zernike_basis(frequencies: np.ndarray, count: int, first_order: int) -> np.ndarray:
    """Return the first `count` polynomials, `EVEN` or `ODD`, at `(P, 2)` frequencies (x, y) in 1/Å: `(count, P)`."""
    radii, angles = np.hypot(*frequencies.T), np.arctan2(frequencies[:, 1], frequencies[:, 0])
    orders = [(n, m) for n in range(first_order, 2 * count + 2, 2) for m in range(-n, n + 1, 2)][:count]

    def polynomial(n: int, m: int) -> np.ndarray:
        depth = (n - abs(m)) // 2
        factors = ((-1) ** k * math.comb(n - k, k) * math.comb(n - 2 * k, depth - k) for k in range(depth + 1))
        radial = sum(factor * radii ** (n - 2 * k) for k, factor in enumerate(factors))
        return radial * (np.cos(m * angles) if m >= 0 else np.sin(-m * angles))

    return np.stack([polynomial(*order) for order in orders])


def read_aberrations(particles: "Particles") -> Aberrations:
    """Gather RELION's Zernike lists and beam tilt, or cryoSPARC's terms.

    cryoSPARC's are read as other programs read them, and have not been checked against cryoSPARC itself. At the
    frequency s and angle θ, an odd χ has multiplied the spectrum by exp(-iχ), and an even χ adds to that of Cs:

        ctf/shift_A     2π s (a cos θ + b sin θ)
        ctf/tilt_A      -2π λ² s³ (a cos θ + b sin θ)
        ctf/trefoil_A   -⅔π λ² s³ (a cos 3θ + b sin 3θ)
        ctf/tetra_A     2π λ³ s⁴ (a cos 2θ + b sin 2θ) + ½π λ³ s⁴ (c cos 4θ + d sin 4θ)

    `ctf/anisomag` is RELION's matrix of magnification, less the identity.
    """

    def read(*names: str) -> np.ndarray | None:
        values = particles.source.columns.vectors(*names)
        if values is None or not (values := values[particles.rows].reshape(len(particles), -1)).any():
            return None
        if not (finite := np.isfinite(values).all(1)).all():
            raise row_error(particles.path, particles.rows[finite.argmin()], f"{names[0]} is not finite. Correct it.")
        return values

    odd, even = _lists(particles, "rlnOddZernike", 6), _lists(particles, "rlnEvenZernike", 9)

    def add(coefficients: np.ndarray, terms: list, values: np.ndarray | None, factor: np.ndarray | float) -> None:
        for places, weight in terms if values is not None else ():
            coefficients[:, places] += weight * np.reshape(factor, (-1, 1)) * values

    add(odd, _SHIFT, read("ctf/shift_A"), -2 * math.pi)
    if particles.voltage is not None and particles.spherical_aberration is not None:
        volts, tetra = 1e3 * particles.voltage.clip(1), read("ctf/tetra_A")
        wavelength = 12.2639 / np.sqrt(volts + 0.97845e-6 * volts**2)
        third, fourth = 2 * math.pi * wavelength**2, 2 * math.pi * wavelength**3
        add(odd, _COMA, read("rlnBeamTiltX", "rlnBeamTiltY"), -1e4 * third * particles.spherical_aberration)
        add(odd, _COMA, read("ctf/tilt_A"), third)
        add(odd, _TREFOIL, read("ctf/trefoil_A"), third / 3)
        if tetra is not None:
            add(even, _STAR, tetra[:, :2], fourth)
            add(even, _TETRAFOIL, tetra[:, 2:], fourth / 4)
    strain = read("ctf/anisomag")
    magnification = particles.magnification if strain is None else np.eye(2) + strain.reshape(-1, 2, 2)
    return Aberrations(odd if odd.any() else None, even if even.any() else None, magnification)


def _lists(particles: "Particles", name: str, shortest: int) -> np.ndarray:
    """Return a column of lists as `(N, terms)` numbers, padded with zeros."""
    if name not in particles.source.columns:
        return np.zeros((len(particles), shortest), np.float32)
    import pandas as pd  # most files have no such column, and are read without it

    numbers, texts = pd.factorize(particles.source.columns[name][particles.rows])
    lists = [_parse_list(particles, name, text) for text in texts]
    length = max(shortest, *map(len, lists))
    return np.array([own + [0] * (length - len(own)) for own in lists], np.float32)[numbers]


def _parse_list(particles: "Particles", name: str, text: object) -> list[float]:
    try:
        numbers = [float(number) for number in str(text).strip("[]").split(",") if number.strip()]
    except ValueError:
        numbers = [math.nan]
    if len(numbers) > _MOST_TERMS or not np.isfinite(numbers).all():
        raise InputError(
            f"{particles.path}: {name} is '{str(text)[:80]}'. Write it as a list of up to {_MOST_TERMS} numbers, such "
            "as [0.1,-2,0]."
        )
    return numbers
