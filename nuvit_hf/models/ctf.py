"""The contrast transfer function of an electron microscope."""

import math

import torch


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
) -> torch.Tensor:
    """Return `scale · exp(-B s² / 4) · sin(χ + asin w)`: RELION's sign, positive at low frequency.

    Here χ = π λ Δf(θ) s² - π/2 Cs λ³ s⁴ + φ. The parameters are `(B,)`, with the names and units of `io.Particles`.

    Args:
        frequency_per_angstrom: `(P, 2)` frequencies s, ordered (x, y).
    Returns:
        `(B, P)`.
    """
    volts, twice_angle = 1e3 * voltage, 2 * defocus_angle.deg2rad()
    wavelength = 12.2639 / (volts + 0.97845e-6 * volts**2).sqrt()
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
    ctf = (torch.stack(coefficients, 1) @ torch.stack(shapes)).sin()
    if ctf_bfactor is not None and ctf_bfactor.any():
        ctf *= (-ctf_bfactor[:, None] * squared / 4).exp()
    return ctf if ctf_scale is None else ctf * ctf_scale[:, None]
