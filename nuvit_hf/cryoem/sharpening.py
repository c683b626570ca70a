"""A map's hand and its B-factor."""

import math

import numpy as np
import torch

from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.fsc import shell_numbers, shell_radii, shell_sums

_AXES = (-3, -2, -1)
_GUINIER_START, _FEWEST_SHELLS = 10.0, 5  # in Å: coarser than that, the fold and the solvent shape the spectrum
_MOST_GAIN = 1e6  # beyond it, float32's rounding errors swamp the map


def flip_hand(volume: torch.Tensor) -> torch.Tensor:
    """Mirror `(..., D, D, D)` maps, indexed [z, y, x], in the plane z = D // 2, so that their centre stays put."""
    return volume.flip(-3).roll(1 - volume.shape[-3] % 2, -3)


def check_b_factor(b_factor: float, pixel_size: float) -> None:
    """Refuse a B-factor, in Å², that a map with pixels of `pixel_size` Å cannot bear."""
    if not (lowest := -16 * pixel_size**2 * math.log(_MOST_GAIN)) <= b_factor < math.inf:
        raise InputError(f"--b-factor {b_factor:g} would leave only noise. Give one above {lowest:.0f} Å².")


def guinier_b_factor(weighted: torch.Tensor, width_angstrom: float, resolution_angstrom: float) -> float:
    """Return the B-factor that levels the amplitudes of a `(D, D, D)` FSC-weighted map from 10 Å to its resolution.

    That is the method of Rosenthal and Henderson (2003). It gives 0 for a map with too few shells in that range.
    """
    shells = shell_numbers(len(weighted), weighted.device)
    amplitudes = torch.fft.rfftn(weighted).abs()
    means = (shell_sums(amplitudes, shells) / shell_sums(torch.ones_like(amplitudes), shells)).numpy(force=True)
    frequencies = np.arange(len(means)) / width_angstrom
    fitted = (frequencies >= 1 / _GUINIER_START) & (frequencies <= 1 / resolution_angstrom) & (means > 0)
    if fitted.sum() < _FEWEST_SHELLS:
        return 0.0
    return min(0.0, 4 * float(np.polyfit(frequencies[fitted] ** 2, np.log(means[fitted]), 1)[0]))


def apply_b_factor(volume: torch.Tensor, b_factor: float, pixel_size: float) -> torch.Tensor:
    """Multiply the spectra of `(..., D, D, D)` maps by exp(-B s² / 4), with s in 1/Å.

    Args:
        b_factor: B in Å². As in RELION, a negative one sharpens and a positive one blurs. The gain stops changing
            at the Nyquist frequency, so that the corners of the spectrum are not blown up.
        pixel_size: In Å.
    """
    if not b_factor:
        return volume
    size = volume.shape[-1]
    frequencies = shell_radii(size, volume.device).clamp(max=size / 2) / (size * pixel_size)
    spectra = torch.fft.rfftn(volume, dim=_AXES) * (-b_factor / 4 * frequencies**2).exp()
    return torch.fft.irfftn(spectra, volume.shape[-3:], dim=_AXES)
