"""From normalised images to `pixel_values`. The processor and the model both call this, so their routes agree."""

import torch
from torch.nn.functional import interpolate

from .cache import cached_tables
from .grids import Grid
from .nufft import NUFFT, GriddingPlan, plan_gridding, traceable_transform
from .transform import fourier_resize

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow


def conform(images: torch.Tensor, num_channels: int, image_size: int, resampling: str) -> torch.Tensor:
    """Bring `(B, C, H, W)` images to `(B, num_channels, image_size, image_size)`, in float32 or complex64."""
    if images.is_complex():
        return torch.complex(
            *(conform(part, num_channels, image_size, resampling) for part in (images.real, images.imag))
        )
    images, channels = images.float(), images.shape[1]
    if (channels, num_channels) == (3, 1):
        images = (images * images.new_tensor(_LUMA)[:, None, None]).sum(1, keepdim=True)
    elif channels not in (1, num_channels):
        raise ValueError(f"The image has {channels} channels, but the model takes {num_channels}, or a gray image.")
    if resampling == "fourier":
        images = fourier_resize(images, image_size, 2)
    elif images.shape[2:] != (image_size, image_size):
        images = interpolate(images, (image_size, image_size), mode="bilinear", antialias=True)
    return images.expand(-1, num_channels, -1, -1)


@cached_tables
def _nufft(grid: Grid, backend: str) -> NUFFT:
    return NUFFT(grid.points(), (grid.image_size, grid.image_size), backend)


@cached_tables
def _plan(grid: Grid, device: torch.device) -> GriddingPlan:
    return plan_gridding(grid.points().reshape(-1, 2), (grid.image_size, grid.image_size), device)


def sample_spectrum(images: torch.Tensor, grid: Grid, backend: str) -> torch.Tensor:
    """Transform `(B, C, size, size)` images to `(B, C, shells, angles, 2)` real and imaginary parts.

    The values are divided by the image's side, so that white noise has the same power before and after.
    """
    if images.is_complex() and not grid.full_turn:
        raise ValueError("A complex image needs the whole spectrum. Use a config with full_turn=True.")
    if torch.compiler.is_compiling() and not images.is_complex():
        values = traceable_transform(images.flatten(0, 1) / grid.image_size, _plan(grid, images.device))
        return values.reshape(*images.shape[:2], grid.num_shells, grid.num_angles, 2)
    return torch.view_as_real(_nufft(grid, backend)(images / grid.image_size))


@cached_tables
def _mirror_phases(grid: Grid, device: torch.device) -> torch.Tensor:
    """Return the phase that moves a mirror image back into its frame: an even side's centre is not the origin."""
    return torch.tensor(grid.points()[..., 1] * (1 - grid.image_size % 2), dtype=torch.float32, device=device)


def mirrored(values: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Mirror `(B, C, H, W)` real images left to right, or their `(B, C, shells, angles, 2)` half-turn polar spectra."""
    if values.ndim == 4:
        return values.flip(-1)
    phase = _mirror_phases(grid._replace(num_shells=values.shape[2], num_angles=values.shape[3]), values.device)
    real, imaginary = values.flip(3).unbind(-1)  # F(ky, -kx) is the conjugate of F(-ky, kx)
    cos, sin = phase.cos(), phase.sin()
    return torch.stack([real * cos + imaginary * sin, real * sin - imaginary * cos], -1)
