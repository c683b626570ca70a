"""From normalised images to `pixel_values`. The processor and the model both call this, so their routes agree."""

import math

import torch
from torch.nn.functional import interpolate

from .cache import cached_tables
from .devices import constant
from .grids import Grid
from .nufft import NUFFT, traceable_transform
from .nufft_plans import Plan, plan_gridding
from .polar import conjugate, times_phase, turned

_DISC_RADIUS, _DISC_EDGE = 0.6, 0.2  # of the image's side: where the window ends, and the width of its fall
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


def fourier_resize(values: torch.Tensor, size: int, dims: int) -> torch.Tensor:
    """Bring the last `dims` axes of a real array to `size`, keeping the mean, the field of view and the centre.

    Only frequencies below both sizes' Nyquist are kept. The centre is index `n // 2`.
    """
    for axis in range(-dims, 0):
        if values.shape[axis] != size:
            spectrum = torch.fft.rfft(torch.fft.ifftshift(values, axis), dim=axis, norm="forward")
            spectrum = spectrum.narrow(axis, 0, (min(size, values.shape[axis]) + 1) // 2)
            values = torch.fft.fftshift(torch.fft.irfft(spectrum, size, axis, norm="forward"), axis)
    return values


def crop_volume(volumes: torch.Tensor, size: int) -> torch.Tensor:
    """Bring `(..., D, D, D)` volumes to another box and keep their spectra's values, so that slices still fit."""
    return fourier_resize(volumes, size, 3) * (volumes.shape[-1] / size) ** 3


def conform(images: torch.Tensor, num_channels: int, image_size: int, resampling: str) -> torch.Tensor:
    """Bring `(B, C, H, W)` images to `(B, num_channels, image_size, image_size)`, in float32 or complex64."""
    if images.is_complex():
        return torch.complex(
            *(conform(part, num_channels, image_size, resampling) for part in (images.real, images.imag))
        )
    images, channels = images.float(), images.shape[1]
    if (channels, num_channels) == (3, 1):
        green = images[:, 1:2]  # starting from one channel keeps a gray picture in RGB exactly as it is
        images = green + ((images - green) * constant(images.device, images.dtype, *_LUMA)[:, None, None]).sum(1, True)
    elif channels not in (1, num_channels):
        raise ValueError(f"The image has {channels} channels, but the model takes {num_channels}, or a gray image.")
    if resampling == "fourier":
        images = fourier_resize(images, image_size, 2)
    elif images.shape[2:] != (image_size, image_size):
        images = interpolate(images, (image_size, image_size), mode="bilinear", antialias=True)
    return images.expand(-1, num_channels, -1, -1)


def standardised(images: torch.Tensor) -> torch.Tensor:
    """Give each of `(B, C, H, W)` images a mean of 0 and a standard deviation of 1. A blank one stays blank."""
    deviation, mean = torch.std_mean(images, (1, 2, 3), correction=0, keepdim=True)
    return (images - mean) / deviation.clamp(min=1e-30).maximum(1e-5 * mean.abs())


@cached_tables
def _nufft(grid: Grid, backend: str) -> NUFFT:
    return NUFFT(grid.points(), (grid.image_size, grid.image_size), backend)


@cached_tables
def _plan(grid: Grid, device: torch.device) -> Plan:
    return plan_gridding(grid.points().reshape(-1, 2), (grid.image_size, grid.image_size), device)


@cached_tables
def _disc(size: int, device: torch.device) -> torch.Tensor:
    """Return a `(size, size)` window that is round, and falls from 1 to 0 as a squared sine.

    It is half way down at the square's edges. Ending within them would cost a lattice a third of its cells.
    """
    axis = (torch.arange(size, device=device) + 0.5) / size - 0.5
    return (
        (((_DISC_RADIUS - (axis[:, None] ** 2 + axis**2).sqrt()) / _DISC_EDGE).clamp(0, 1) * (math.pi / 2))
        .sin()
        .square()
    )


@cached_tables
def _origin_phases(grid: Grid, device: torch.device) -> torch.Tensor:
    """Return the `(shells, angles, 2)` phases along y and x of the half pixel by which the origin is off centre."""
    return torch.tensor(grid.points() * (1 - grid.image_size % 2) / 2, dtype=torch.float32, device=device)


def sample_spectrum(images: torch.Tensor, grid: Grid, backend: str) -> torch.Tensor:
    """Transform `(B, C, size, size)` images to `(B, C, shells, angles, 2)` real and imaginary parts.

    The values are divided by the image's side, so that white noise has the same power before and after.
    """
    if images.is_complex() and not grid.full_turn:
        raise ValueError("A complex image needs the whole spectrum. Use a config with full_turn=True.")
    if grid.in_disc:
        images = images * _disc(grid.image_size, images.device)
    if torch.compiler.is_compiling() and not images.is_complex():
        values = traceable_transform(images.flatten(0, 1) / grid.image_size, _plan(grid, images.device))
        spectra = values.reshape(*images.shape[:2], grid.num_shells, grid.num_angles, 2)
    else:
        spectra = torch.view_as_real(_nufft(grid, backend)(images / grid.image_size))
    return times_phase(spectra, -_origin_phases(grid, images.device).sum(-1)) if grid.in_disc else spectra


def turned_spectrum(images: torch.Tensor, grid: Grid, backend: str, turns: torch.Tensor) -> torch.Tensor:
    """Return `sample_spectrum`, with each image turned by its `(B,)` fraction of a turn in whole steps of the grid."""
    return turned(sample_spectrum(images, grid, backend), grid, (turns * 2 * grid.num_angles).long())


def mirrored(values: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Mirror `(B, C, H, W)` images left to right, or their `(B, C, shells, angles, 2)` polar spectra."""
    if values.ndim == 4:
        return values.flip(-1)
    spectra = values.flip(3) if grid.full_turn else conjugate(values.flip(3))  # F(ky, -kx) = conj F(-ky, kx)
    if grid.in_disc:
        return spectra
    phases = _origin_phases(grid._replace(num_shells=values.shape[2], num_angles=values.shape[3]), values.device)
    return times_phase(spectra, 2 * phases[..., 1])
