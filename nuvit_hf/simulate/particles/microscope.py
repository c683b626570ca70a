"""Form particle images: Image(k) = contrast · CTF(k/a) · exp(+2πi k·t) · Volume((kx, ky, 0)·R), plus noise."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from nuvit_hf.io.errors import needs_extra

VOLTAGE_KV = 300.0
SPHERICAL_ABERRATION_MM = 2.7
AMPLITUDE_CONTRAST = 0.1
NOISE_KNEE = 1 / 50  # 1/Å; coloured noise is flat below it
PIXELS_PER_BATCH = 2**24


@dataclass(frozen=True)
class Exposures:
    """How each of N particles is imaged."""

    rotations: np.ndarray  # (N, 3, 3)
    shifts_angstrom: np.ndarray  # (N, 2) x, y; the particle sits at minus this
    defocus: np.ndarray  # (N, 3) U and V in Å, and the angle of U in degrees
    contrast: np.ndarray  # (N,)
    b_factor: np.ndarray  # (N,) in Å², of a blur that the STAR file does not state

    def __getitem__(self, rows: np.ndarray | slice) -> "Exposures":
        return Exposures(**{name: values[rows] for name, values in vars(self).items()})


def contrast_transfer(
    frequencies: np.ndarray,
    defocus: np.ndarray,
    voltage_kv: float = VOLTAGE_KV,
    spherical_aberration_mm: float = SPHERICAL_ABERRATION_MM,
    amplitude_contrast: float = AMPLITUDE_CONTRAST,
    phase_shift_degrees: float = 0.0,
) -> np.ndarray:
    """Return the CTF with RELION's sign, which is positive at low frequency.

    Args:
        frequencies: `(points, 2)` x, y in 1/Å.
        defocus: `(N, 3)` U and V in Å, and the angle of U in degrees.
    Returns:
        `(N, points)` float32.
    """
    volts = 1e3 * voltage_kv
    wavelength = 12.2639 / np.sqrt(volts + 0.97845e-6 * volts**2)
    x, y = frequencies.T
    squared = x**2 + y**2
    mean, half_difference = defocus[:, :2].mean(1), (defocus[:, 0] - defocus[:, 1]) / 2
    twice_angle = 2 * np.radians(defocus[:, 2])
    # Δf(θ)·|s|² is a quadratic form in s, so the whole batch is one matrix product.
    form = np.stack([mean, half_difference * np.cos(twice_angle), half_difference * np.sin(twice_angle)], axis=1)
    terms = np.pi * wavelength * np.stack([squared, x**2 - y**2, 2 * x * y])
    aberration = np.pi / 2 * 1e7 * spherical_aberration_mm * wavelength**3 * squared**2
    offset = np.radians(phase_shift_degrees) + np.arcsin(amplitude_contrast) - aberration
    return np.sin(form.astype(np.float32) @ terms.astype(np.float32) + offset.astype(np.float32))


class Microscope:
    """Makes `(N, D, D)` float32 images, indexed [n, y, x], of a box `field_of_view` Å wide."""

    def __init__(self, box_size: int, field_of_view: float, noise_colour: float) -> None:
        with needs_extra("cryoem"):
            import finufft

        self.box_size, self.field_of_view, self.noise_colour = box_size, field_of_view, noise_colour
        self.batch_size = PIXELS_PER_BATCH // box_size**2
        axis = np.rint(fft.fftfreq(box_size) * box_size)
        cycles = np.stack(np.meshgrid(axis, axis), axis=-1)  # per box; [y, x] -> (kx, ky)
        radius = np.linalg.norm(cycles, axis=-1)
        half = np.s_[:, : box_size // 2 + 1]
        self._half_disc = radius[half] < box_size / 2
        self._frequencies = (cycles[half][self._half_disc] / field_of_view).astype(np.float32)
        power = (1 + (radius / field_of_view / NOISE_KNEE) ** 2) ** (-noise_colour / 2)
        self.mean_noise_power = float(power.mean())  # relative to that at zero frequency
        self._noise_filter = np.sqrt(power[half] / self.mean_noise_power).astype(np.float32)
        self._nufft = finufft.Plan(2, (box_size,) * 3, isign=-1, eps=4e-3, dtype="complex64", upsampfac=1.25)

    def clean_images(self, volume: np.ndarray, exposures: Exposures) -> np.ndarray:
        """Project a `(D, D, D)` volume, indexed [z, y, x], up to the Nyquist frequency."""
        count, size = len(exposures.rotations), self.box_size
        radians_per_angstrom = 2 * np.pi * self._frequencies.T
        planes = (exposures.rotations[:, :2] * self.field_of_view / size).astype(np.float32)
        self._nufft.setpts(*((planes[..., axis] @ radians_per_angstrom).ravel() for axis in (2, 1, 0)))
        values = self._nufft.execute(volume.astype(np.complex64, order="C")).reshape(count, -1)

        # Half a box more moves the origin from index 0 to D // 2.
        phase = (exposures.shifts_angstrom + self.field_of_view / 2).astype(np.float32) @ radians_per_angstrom
        gain = contrast_transfer(self._frequencies, exposures.defocus) * exposures.contrast[:, None].astype(np.float32)
        if exposures.b_factor.any():
            gain *= np.exp(-np.outer(exposures.b_factor, (self._frequencies**2).sum(1) / 4))
        transfer = np.empty_like(values)
        transfer.real, transfer.imag = gain * np.cos(phase), gain * np.sin(phase)
        spectra = np.zeros((count, *self._half_disc.shape), np.complex64)
        spectra[:, self._half_disc] = values * transfer
        return fft.irfft2(spectra, overwrite_x=True)

    def noise(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw Gaussian noise of unit variance, whose power is proportional to (1 + (s / knee)²)^(−colour / 2)."""
        white = rng.standard_normal((count, self.box_size, self.box_size), np.float32)
        return fft.irfft2(fft.rfft2(white) * self._noise_filter) if self.noise_colour else white
