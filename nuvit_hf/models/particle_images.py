"""From particle images to what a model reads. The processor and the readers of files share these steps."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from .cache import cached_tables
from .particle_batch import ParticleBatch, disc_shells, half_disc
from .particle_data import SAME_SPAN

SAME_LEVEL = 1.15  # images within this factor of a model's training data are not rescaled
SURE_SIGN = 4.0  # standard errors
_BLOB_RADIUS = 0.15  # of the box: the standard deviation of the Gaussian that stands for a particle's middle


@dataclass(frozen=True)
class Calibration:
    """What a set of particles is like, as a model's processor stores it.

    Attributes:
        field_of_view_angstrom: None if the particles have no pixel size.
        gain: The factor, ±1 for training data, that makes the images light on dark and puts them on `noise`'s scale.
        noise, power: Each shell's noise power, and its total power, in the units of `cropped_spectra`.
        phase_flipped: Whether the images had been phase-flipped.
    """

    field_of_view_angstrom: float | None
    gain: float
    noise: list[float]
    power: list[float]
    phase_flipped: bool = False

    def whitened(
        self, values: torch.Tensor, ctf: torch.Tensor, rotations: torch.Tensor, box_size: int
    ) -> ParticleBatch:
        """Make a batch of `(B, P)` centred complex values, their `(B, P)` CTFs and `(B, 3, 3)` rotations."""
        whitening = (2 / torch.tensor(self.noise, device=ctf.device)).sqrt()[disc_shells(box_size, ctf.device)]
        return ParticleBatch(torch.view_as_real(values * (whitening * self.gain)), ctf * whitening, rotations)

    def level_for(self, power: list[float], box_size: int, tolerance: float = SAME_LEVEL) -> float:
        """Return the factor that brings images with this power in each shell to these particles' level."""
        outer = slice(box_size // 4, box_size // 2)
        level = math.sqrt(np.mean(self.power[outer]) / np.mean(power[outer]))
        return 1.0 if 1 / tolerance < level < tolerance else level


def cropped_spectra(images: torch.Tensor, box_size: int, span: float) -> torch.Tensor:
    """Return F(k) = Σ f(x) exp(-2πi k·x / span) / span, with x counted from pixel D//2.

    Args:
        images: `(n, D, D)` float32.
        box_size: k runs over the whole numbers of an `rfft2` of this size, which is at most `span`.
        span: The common field of view, in these images' pixels. Pixels outside it are left out.

    Returns:
        `(n, box_size, box_size // 2 + 1)` complex64.
    """
    size = images.shape[-1]
    if math.isclose(span, size, rel_tol=SAME_SPAN) and 2 * box_size > size:
        ky, phases = _centring(size, box_size, images.device)
        spectra = torch.fft.rfft2(images)
        return (spectra if box_size == size else spectra[:, ky, : box_size // 2 + 1]) * phases
    # Two matrix products take any span, and beat the FFT where few of the frequencies are kept.
    along_y, along_x = _dft_matrices(size, box_size, span, images.device)
    return along_y @ torch.view_as_complex((images @ along_x).unflatten(2, (-1, 2)))


def _frequencies(box_size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.fft.ifftshift(np.arange(box_size) - box_size // 2), np.arange(box_size // 2 + 1)


@cached_tables
def _centring(size: int, box_size: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows of an `rfft2` that are kept, and the factors that scale them and move their origin."""
    ky, kx = _frequencies(box_size)
    phases = np.exp(2j * np.pi * (ky[:, None] + kx) * (size // 2) / size) / size
    return torch.tensor(ky % size, device=device), torch.tensor(phases.astype(np.complex64), device=device)


@cached_tables
def _dft_matrices(size: int, box_size: int, span: float, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(box_size, size)` transform along y, and the one along x with its two parts interleaved."""
    x = (np.arange(size) - size // 2) / span
    inside = (x >= -0.5 - SAME_SPAN) & (x < 0.5 - SAME_SPAN)
    ky, kx = _frequencies(box_size)
    along_y = (np.exp(-2j * np.pi * np.outer(ky, x)) * inside / span).astype(np.complex64)
    along_x = (np.exp(-2j * np.pi * np.outer(x, kx)) * inside[:, None]).astype(np.complex64)
    return torch.tensor(along_y, device=device), torch.tensor(along_x.view(np.float32), device=device)


def shift_phases(shifts_in_boxes: torch.Tensor, box_size: int) -> torch.Tensor:
    """Return the `(B, P)` factors exp(-2πi k·t) that move images by `(B, 2)` fractions t = (x, y) of their box."""
    phase = (-2 * math.pi * shifts_in_boxes) @ half_disc(box_size, shifts_in_boxes.device).T
    return torch.complex(phase.cos(), phase.sin())


def shell_power(values: torch.Tensor, box_size: int) -> torch.Tensor:
    """Return the `(box_size // 2,)` mean power of `(B, P)` complex half-disc values in each shell."""
    shells = disc_shells(box_size, values.device)
    return torch.bincount(shells, torch.view_as_real(values).square().mean(0).sum(-1)) / torch.bincount(shells)


def sign_score(values: torch.Tensor, box_size: int) -> float:
    """Say in standard errors how much brighter than their edges the middles of `(B, P)` centred particles are.

    Positive means light on dark, as RELION extracts particles.
    """
    squared_radius = half_disc(box_size, values.device).square().sum(1)
    blob = (-2 * (math.pi * _BLOB_RADIUS) ** 2 * squared_radius).exp() * (squared_radius > 0)
    matches = values.real @ blob
    return float(matches.mean() / matches.std().clamp(min=1e-30) * math.sqrt(len(matches))) if len(matches) > 1 else 0.0


def electron_wavelength[Value: (float, torch.Tensor)](voltage: Value) -> Value:
    """Return λ in Å for a voltage in kV."""
    volts = 1e3 * voltage
    return 12.2639 / (volts + 0.97845e-6 * volts**2) ** 0.5


def contrast_transfer(
    frequency_per_angstrom: torch.Tensor,
    *,
    defocus_u: torch.Tensor,
    defocus_v: torch.Tensor,
    defocus_angle: torch.Tensor,
    voltage: torch.Tensor,
    spherical_aberration: torch.Tensor,
    amplitude_contrast: torch.Tensor,
    phase_shift: torch.Tensor,
    ctf_bfactor: torch.Tensor | None = None,
    ctf_scale: torch.Tensor | None = None,
    aberration: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `scale · exp(-B s² / 4) · sin(χ + asin w)`: RELION's sign, positive at low frequency.

    Here χ = π λ Δf(θ) s² - π/2 Cs λ³ s⁴ + φ. The parameters are `(B,)`, with the names and units of `io.Particles`.

    Args:
        frequency_per_angstrom: `(P, 2)` frequencies s, ordered (x, y).
        aberration: `(B, P)` radians to subtract from χ.
    Returns:
        `(B, P)`.
    """
    wavelength, twice_angle = electron_wavelength(voltage), 2 * defocus_angle.deg2rad()
    astigmatism = math.pi * wavelength * (defocus_u - defocus_v) / 2
    x, y = frequency_per_angstrom.T
    squared = x**2 + y**2
    terms = [
        (math.pi * wavelength * (defocus_u + defocus_v) / 2, squared),
        (astigmatism * twice_angle.cos(), x**2 - y**2),
        (astigmatism * twice_angle.sin(), 2 * x * y),
        (-math.pi / 2 * 1e7 * spherical_aberration * wavelength**3, squared**2),
        (phase_shift.deg2rad() + amplitude_contrast.asin(), torch.ones_like(x)),
    ]
    coefficients, shapes = zip(*terms, strict=True)
    phase = torch.stack(coefficients, 1) @ torch.stack(shapes)
    ctf = (phase if aberration is None else phase - aberration).sin()
    if ctf_bfactor is not None:
        ctf *= (-ctf_bfactor[:, None] * squared / 4).exp()
    return ctf if ctf_scale is None else ctf * ctf_scale[:, None]
