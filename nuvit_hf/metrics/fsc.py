"""Fourier shell correlation between maps."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from nuvit_hf.models.devices import widest_float

HALF_MAP_THRESHOLD = 0.143
_AXES = (-3, -2, -1)
_SLAB = 64  # sections that are summed at once, since their doubles would take as much memory as two maps
_RANDOMISE_BELOW = 0.8
_SETTLING_SHELLS = 2  # a mask blurs the step at which the random phases begin


class HalfMapCurves(NamedTuple):
    """`(D // 2,)` FSCs of two half maps. `randomised` is masked, with random phases from shell `first_random` on."""

    unmasked: torch.Tensor
    masked: torch.Tensor
    randomised: torch.Tensor
    corrected: torch.Tensor
    first_random: int


def shell_radii(size: int, device: torch.device) -> torch.Tensor:
    """Return the `(size, size, size // 2 + 1)` radii in Fourier voxels, in the layout of `rfftn`."""
    full, half = (
        torch.fft.fftfreq(size, 1 / size, device=device).round() ** 2,
        torch.arange(size // 2 + 1, device=device) ** 2,
    )
    return (full[:, None, None] + full[:, None] + half).sqrt()


def shell_numbers(size: int, device: torch.device) -> torch.Tensor:
    """Return each Fourier voxel's shell: its `shell_radii`, rounded."""
    return shell_radii(size, device).round_().int()


def shell_sums(values: torch.Tensor, shells: torch.Tensor) -> torch.Tensor:
    """Sum `(..., D, D, D // 2 + 1)` values of a symmetric function over the whole of each shell below D // 2."""
    size = values.shape[-2]
    copies = torch.full((values.shape[-1],), 2.0, dtype=widest_float(values.device), device=values.device)
    copies[0] = 1
    rows = values.reshape(-1, *values.shape[-3:])
    sums = copies.new_zeros(len(rows), size // 2 + 1)
    for start in range(0, size, _SLAB):
        index = shells[start : start + _SLAB].clamp(max=size // 2).flatten()
        for total, row in zip(sums, rows, strict=True):
            total += torch.bincount(index, (row[start : start + _SLAB] * copies).flatten(), len(total))
    return sums[:, :-1].reshape(*values.shape[:-3], -1)


def spectra_correlation(first: torch.Tensor, second: torch.Tensor, shells: torch.Tensor) -> torch.Tensor:
    """Return the `(..., D // 2)` correlations of two `rfftn` spectra over shells. An empty shell scores 0."""
    cross, *powers = (
        shell_sums(a.real * b.real + a.imag * b.imag, shells)
        for a, b in ((first, second), (first, first), (second, second))
    )
    return (cross / (powers[0].sqrt() * powers[1].sqrt()).clamp(min=torch.finfo(cross.dtype).tiny)).float()


def fsc(first: torch.Tensor, second: torch.Tensor, *, cryodrgn_shells: bool = False) -> torch.Tensor:
    """Return the `(..., D // 2)` correlation of `(..., D, D, D)` maps. Shell i lies at i / D cycles per voxel.

    Each voxel counts in the shell of its rounded radius, and shell 0 is 1 by convention. The maps may be on any
    device, and the curve is on the CPU.

    Args:
        cryodrgn_shells: Count radii from i - 1 up to i in shell i. That flatters the resolution by half a shell, and
            serves only to compare with cryoDRGN's figures.
    """
    size, device = first.shape[-1], first.device
    shells = shell_radii(size, device).int() + 1 if cryodrgn_shells else shell_numbers(size, device)
    first, second = (torch.fft.rfftn(volume.float(), dim=_AXES) for volume in (first, second))
    curve = spectra_correlation(first, second, shells).cpu()
    curve[..., 0] = 1
    return curve


def corrected_fsc(halves: torch.Tensor, mask: torch.Tensor) -> HalfMapCurves:
    """Correlate `(2, D, D, D)` half maps under a `(D, D, D)` mask, and take out the correlation that the mask makes.

    From the shell in which the unmasked FSC falls below 0.8, each half gets random phases of its own. What still
    correlates there under the mask, n, is the mask's doing, and the corrected curve is (masked - n) / (1 - n).
    That is the high-resolution noise substitution of Chen et al. (2013).
    """
    size, generator = len(mask), torch.Generator().manual_seed(0)
    unmasked, masked = fsc(*halves), fsc(*halves * mask)
    first_random = int((unmasked >= _RANDOMISE_BELOW).cumprod(0).sum())
    is_kept = shell_numbers(size, mask.device) < first_random

    def scrambled(half: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(half.shape, generator=generator).to(half.device)
        phases = torch.fft.rfftn(noise).sgn()  # symmetric, as a real map's are
        return torch.fft.irfftn(torch.fft.rfftn(half) * phases.masked_fill_(is_kept, 1), half.shape) * mask

    randomised, corrected = fsc(*map(scrambled, halves)), masked.clone()
    beyond = slice(first_random + _SETTLING_SHELLS, None)
    corrected[beyond] = ((masked - randomised) / (1 - randomised).clamp(min=1e-6))[beyond].clamp(min=-1)
    return HalfMapCurves(unmasked, masked, randomised, corrected, first_random)


def fsc_auc(curve: torch.Tensor) -> torch.Tensor:
    """Return the area under `(..., D // 2)` curves, over cycles per voxel. The most is ½ - 1 / D."""
    return torch.trapezoid(curve, dx=1 / (2 * curve.shape[-1]))


def per_image_fsc_auc(maps: Iterable[torch.Tensor], truths: Iterable[torch.Tensor]) -> float:
    """Return the mean FSC-AUC of `(D, D, D)` maps, each decoded from one image, against those images' true maps."""
    return float(
        torch.stack(
            [fsc_auc(fsc(found, true.to(found.device))) for found, true in zip(maps, truths, strict=True)]
        ).mean()
    )


def resolution(curve: torch.Tensor, field_of_view: float, threshold: float = HALF_MAP_THRESHOLD) -> float:
    """Return the length, in the unit of `field_of_view`, at which a curve first falls below the threshold."""
    return field_of_view / max(last_shell_above(curve, threshold), 1)


def last_shell_above(curve: torch.Tensor, threshold: float) -> float:
    """Return the shell, interpolated, at which a curve first falls below the threshold, or its last shell."""
    below = (curve < threshold).nonzero()
    if not len(below):
        return len(curve) - 1.0
    shell = int(below[0])
    return shell - float((threshold - curve[shell]) / (curve[shell - 1] - curve[shell])) if shell else 0.0
