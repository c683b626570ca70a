"""The ways in which an image becomes tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from .cache import cached_tables
from .grids import Grid, describe_descriptor
from .tokens import Tokenizer, require_divisible
from .transform import conform, sample_spectrum

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig

_AMPLITUDE_FLOOR = 1e-4  # below this, a phase is rounding error


def _patches(values: torch.Tensor, size: int) -> torch.Tensor:
    """Cut `(B, C, rows, columns, F)` into `(B, patches, C · size · size · F)`, row by row."""
    blocks = values.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return blocks.permute(0, 2, 4, 1, 3, 5, 6).flatten(3).flatten(1, 2)


def cell_centres(side: int, device: torch.device) -> torch.Tensor:
    """Return the `(side², 2)` centres (y, x) of a square's equal cells, row by row, within ±1."""
    axis = (torch.arange(side, device=device) * 2 + 1) / side - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1).flatten(0, 1)


@cached_tables
def _patch_frequencies(grid: Grid, size: int, device: torch.device) -> torch.Tensor:
    """Return the mean frequency of each patch, as a fraction of the grid's reach."""
    points = grid.points().reshape(grid.num_shells // size, size, -1, size, 2) / (math.pi * grid.max_frequency)
    return torch.tensor(points.mean((1, 3)).reshape(-1, 2), dtype=torch.float32, device=device)


class ImageTokenizer(Tokenizer):
    """Tokens of images, which it brings to the config's size and channels."""

    inputs: ClassVar[tuple[str, ...]] = ("pixel_values",)
    settings: ClassVar[tuple[str, ...]] = ("num_channels", "resampling", "patch_size")

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        require_divisible(config, "image_size", "patch_size")

    def conformed(self, pixel_values: torch.Tensor | None) -> torch.Tensor:
        """Bring normalised `(B, C, H, W)` images to `(B, num_channels, image_size, image_size)`."""
        config = self.config
        if pixel_values is None:
            raise ValueError(f"A model with {config.token_kind} tokens needs pixel_values.")
        if pixel_values.ndim != 4:
            spectra = f", or spectra (B, {config.num_channels}, shells, angles, 2)" if self.reads_spectrum else ""
            raise ValueError(
                f"pixel_values has shape {tuple(pixel_values.shape)}, but must be images (B, C, H, W){spectra}."
            )
        if not (pixel_values.is_floating_point() or pixel_values.is_complex()):
            raise ValueError(f"pixel_values has type {pixel_values.dtype}. Normalise the images, or use the processor.")
        return conform(pixel_values, config.num_channels, config.image_size, config.resampling)


class PixelTokens(ImageTokenizer):
    """Square patches of pixels: a plain ViT."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        self.projection = nn.Linear(config.num_channels * config.patch_size**2, config.hidden_size)

    def forward(self, pixel_values: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        images, size = self.conformed(pixel_values), self.config.patch_size
        if images.is_complex():
            raise ValueError("Pixel tokens take real images. For complex ones, choose another token_kind.")
        tokens = self.projection(_patches(images[..., None], size).to(self.projection.weight.dtype))
        return tokens, cell_centres(images.shape[-1] // size, images.device)


class GridTokenizer(ImageTokenizer):
    """Tokens of a spectrum that was sampled on the config's grid, by the processor or here. Subclasses `embed` it."""

    inputs = ("pixel_values", "grid")
    settings = (
        *ImageTokenizer.settings,
        *("grid_kind", "num_shells", "num_angles", "max_frequency", "full_turn", "nufft_backend"),
    )
    reads_spectrum = True
    _has_checked_grid = False

    def embed(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the tokens and positions of `(B, C, shells, angles, 2)` float32 samples on this grid."""
        raise NotImplementedError

    def forward(
        self, pixel_values: torch.Tensor | None = None, grid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        config, spectra = self.config, pixel_values
        if spectra is None or spectra.ndim != 5 or (spectra.shape[1], spectra.shape[4]) != (config.num_channels, 2):
            spectra = sample_spectrum(self.conformed(pixel_values), config.grid, config.nufft_backend)
        if grid is not None:
            self._check_grid(grid)
        shells, angles = spectra.shape[2:4]
        return self.embed(spectra.float(), config.grid._replace(num_shells=shells, num_angles=angles))

    def _check_grid(self, descriptor: torch.Tensor) -> None:
        """Refuse another processor's output. Training on a GPU checks one batch, since each check would stall it."""
        if self.training and self._has_checked_grid and not descriptor.is_cpu:
            return
        expected = self.config.grid.descriptor()
        agrees = (descriptor == descriptor.new_tensor(expected)).all(-1)
        if torch.compiler.is_compiling():
            torch._assert_async(agrees.all(), "The processor's grid is not the model's.")
            return
        if not agrees.all():
            raise ValueError(
                f"The processor sampled {describe_descriptor(descriptor[~agrees][0].tolist())}, but the model expects "
                f"{describe_descriptor(expected)}. Use NUViTImageProcessor.from_config(model.config)."
            )
        self._has_checked_grid = self.training


class SpectralTokens(GridTokenizer):
    """The paper's tokens: two for each patch of the grid, amplitude and phase or real and imaginary part."""

    settings = (*GridTokenizer.settings, "representation", "channel_embedding")

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        points = config.num_channels * config.patch_size**2
        widths = (1, 1) if config.representation == "real_imaginary" else (1, 2)
        # A bias for each kind of token would be a channel embedding too, and could not be switched off.
        self.projections = nn.ModuleList(nn.Linear(points * n, config.hidden_size, bias=False) for n in widths)
        self.channel_embedding = nn.Embedding(2, config.hidden_size) if config.channel_embedding else None

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        require_divisible(config, "num_shells", "patch_size")
        require_divisible(config, "num_angles", "patch_size")

    def embed(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        size = self.config.patch_size
        if grid.num_shells % size or grid.num_angles % size:
            raise ValueError(
                f"A grid of {grid.num_shells} × {grid.num_angles} is not divisible by patch_size, {size}. "
                "Choose num_shells and num_angles that are."
            )
        first, second = spectra[..., :1], spectra[..., 1:]
        if self.config.representation != "real_imaginary":
            amplitude = (first.square() + second.square() + _AMPLITUDE_FLOOR**2).sqrt()
            first = amplitude.log() if self.config.representation == "log_amplitude_phase" else amplitude
            second = spectra / amplitude
        dtype = next(self.parameters()).dtype
        pairs = zip(self.projections, (first, second), strict=True)
        tokens = torch.stack([projection(_patches(values, size).to(dtype)) for projection, values in pairs], 1)
        if self.channel_embedding is not None:
            tokens = tokens + self.channel_embedding.weight[:, None]
        return tokens.flatten(1, 2), _patch_frequencies(grid, size, spectra.device).repeat(2, 1)
