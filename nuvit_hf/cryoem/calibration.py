"""The noise's spectrum, and whether the particles are light on dark or dark on light."""

import math

import torch

from nuvit_hf.cryoem.backprojection import Backprojection
from nuvit_hf.models.particle_batch import ParticleBatch, from_rfft, half_disc, to_images
from nuvit_hf.models.particle_images import SURE_SIGN, shell_power

_BACKGROUND_FROM, _BACKGROUND_FULL = 0.38, 0.48  # radii as fractions of the box
_LEAST_NOISE = 0.01  # of a shell's power, so that clean projections can be whitened too

_CLEAR_SKEW = 0.3


def noise_power(values: torch.Tensor, box_size: int) -> torch.Tensor:
    """Estimate the noise's `(box_size // 2,)` power from the solvent around centred particles, `(B, P)` complex."""
    axis = (torch.arange(box_size, device=values.device) - box_size // 2) / box_size
    ramp = (torch.hypot(axis[:, None], axis) - _BACKGROUND_FROM) / (_BACKGROUND_FULL - _BACKGROUND_FROM)
    window = (ramp.clamp(0, 1) * math.pi / 2).sin() ** 2

    def windowed(spectra: torch.Tensor) -> torch.Tensor:
        return shell_power(from_rfft(torch.fft.rfft2(to_images(spectra, box_size) * window, norm="ortho")), box_size)

    # The window smears power past the disc's edge. A flat spectrum, smeared alike, shows how much.
    kx, ky = half_disc(box_size, values.device).long().T
    disc = torch.zeros_like(window)
    disc[ky, kx] = disc[-ky, -kx] = 1
    kernel = torch.fft.fft2(window, norm="forward").abs() ** 2
    flat = torch.fft.irfft2(torch.fft.rfft2(disc) * torch.fft.rfft2(kernel))[ky, kx]
    total = shell_power(values, box_size)
    estimate = windowed(values) / shell_power(flat.sqrt()[None].to(torch.complex64), box_size)
    # Normalisation often sets every image's mean, or its solvent's, to zero. That is no sign of low noise.
    total[0], estimate[0] = total[:2].max(), estimate[:2].max()
    return estimate.clamp(_LEAST_NOISE * total, total).clamp(min=1e-8 * float(total.max()))


def map_sign_score(batch: ParticleBatch, box_size: int) -> float:
    """Return a sure score, or 0, from the skew of a backprojection: a molecule fills less of the box than solvent does.

    Unlike `sign_score`, this holds for a hollow particle that reaches the edges of its box.
    """
    sums = Backprojection(box_size, 2 * box_size, batch.ctf.device)
    sums.add(batch)
    density = sums.maps().flatten()
    skew = float((((density - density.mean()) / density.std()) ** 3).mean())
    return math.copysign(2 * SURE_SIGN, skew) if abs(skew) > _CLEAR_SKEW else 0.0
