"""The ways in which an image becomes tokens.

Each tokenizer returns `(B, T, hidden)` tokens and their `(T, 2)` positions (y, x) within ±1.
"""

import math

import torch
from torch import nn

from .cache import cached_tables
from .configuration_nuvit import NUViTConfig
from .grids import Grid
from .precision import full_precision
from .wave_packets import Band, wave_packets

_OPPONENT_COLOURS = ((1 / 3, 1 / 3, 1 / 3), (1.0, 0.0, -1.0), (-0.75, 1.5, -0.75))  # brightness first
_AMPLITUDE_FLOOR = 1e-4  # below this, a phase is rounding error
_PACKET_FLOOR = 0.02  # in standard deviations of the pixels; about the noise of an 8-bit picture
_TYPICAL_PACKET = 0.075


def _patches(values: torch.Tensor, size: int) -> torch.Tensor:
    """Cut `(B, C, rows, columns, F)` into `(B, patches, C · size · size · F)`, row by row."""
    blocks = values.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return blocks.permute(0, 2, 4, 1, 3, 5, 6).flatten(3).flatten(1, 2)


def _cell_centres(side: int, device: torch.device) -> torch.Tensor:
    axis = (torch.arange(side, device=device) * 2 + 1) / side - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="ij"), -1).flatten(0, 1)


@cached_tables
def _patch_frequencies(grid: Grid, size: int, device: torch.device) -> torch.Tensor:
    """Return the mean frequency of each patch, as a fraction of the grid's reach."""
    points = grid.points().reshape(grid.num_shells // size, size, -1, size, 2) / (math.pi * grid.max_frequency)
    return torch.tensor(points.mean((1, 3)).reshape(-1, 2), dtype=torch.float32, device=device)


class PixelTokens(nn.Module):
    """Square patches of pixels: a plain ViT."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.patch_size = config.patch_size
        self.projection = nn.Linear(config.num_channels * config.patch_size**2, config.hidden_size)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = self.projection(_patches(images[..., None], self.patch_size).to(self.projection.weight.dtype))
        return tokens, _cell_centres(images.shape[-1] // self.patch_size, images.device)


class SpectralTokens(nn.Module):
    """The paper's tokens: two for each patch of the grid, amplitude and phase or real and imaginary part."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config
        points = config.num_channels * config.patch_size**2
        widths = (1, 1) if config.representation == "real_imaginary" else (1, 2)
        # A bias for each kind of token would be a channel embedding too, and could not be switched off.
        self.projections = nn.ModuleList(nn.Linear(points * n, config.hidden_size, bias=False) for n in widths)
        self.channel_embedding = nn.Embedding(2, config.hidden_size) if config.channel_embedding else None

    def forward(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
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


class LocalLayer(nn.Module):
    """A pre-norm residual layer that mixes each place of a `(B, width, side, side)` map with its neighbours."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(width, eps=eps)
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        normalised = self.layernorm(values.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return values + self.convolution(nn.functional.gelu(normalised))


class WavePacketTokens(nn.Module):
    """One token for each place in the image, made from the wave packets around it.

    Every token has 2 × 2 cells. A cell projects the packets of all scales that lie in it, and a token the cells in and
    beside it. Colour is read as brightness and two differences, and the finest scale sees brightness alone.
    """

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config
        cells, turns = 2 * config.image_size // config.patch_size, 2 if config.full_turn else 1
        finest = (
            config.patch_size * config.max_frequency / 4
        )  # positions across a cell: one per two band-limited pixels
        steps = [max(1, round(finest / 2**scale)) for scale in range(config.num_scales)]
        self.low_pass = Band(0.9 * config.max_frequency, 0, cells * steps[0])
        self.bands = [
            Band(2.2 * config.max_frequency / 2**scale, config.num_orientations, cells * step)
            for scale, step in enumerate(steps)
        ]
        self.fine_channels = 1 if config.num_channels == 3 else config.num_channels
        widths = [turns * config.num_orientations * config.num_channels] * config.num_scales
        widths[0] = turns * (config.num_channels + config.num_orientations * self.fine_channels)
        self.cells = nn.ModuleList(
            nn.Conv2d(width, config.stem_size, step + 2 * (step > 1), step, int(step > 1))
            for width, step in zip(widths, steps, strict=True)
        )
        self.projection = nn.Conv2d(config.stem_size, config.hidden_size, 3, stride=2, padding=1)
        self.cell_layers, self.token_layers = (
            nn.Sequential(*(LocalLayer(width, config.layer_norm_eps) for _ in range(count)))
            for width, count in [
                (config.stem_size, config.num_cell_layers),
                (config.hidden_size, config.num_token_layers),
            ]
        )
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def features(self, spectra: torch.Tensor, grid: Grid) -> list[torch.Tensor]:
        """Map `(B, C, shells, angles, 2)` spectra to one `(B, features, side, side)` map per scale.

        The features are the packets' log moduli. The first map starts with the signed low-pass image.
        """
        count, flat = spectra.shape[0], spectra.flatten(2)
        if self.config.num_channels == 3:
            flat = flat.new_tensor(_OPPONENT_COLOURS) @ flat
        table = flat.permute(2, 1, 0).contiguous()

        def as_map(values: torch.Tensor) -> torch.Tensor:
            """`(F, side, side, C · B)` to `(B, side, side, F · C)`."""
            return values.unflatten(-1, (-1, count)).permute(4, 1, 2, 0, 3).flatten(3)

        maps = []
        for scale, band in enumerate(self.bands):
            packets = wave_packets((table if scale else table[:, : self.fine_channels]).flatten(1), grid, band)
            power = torch.addcmul(packets[:, 0].square(), packets[:, 1], packets[:, 1])
            maps.append(as_map((power + _PACKET_FLOOR**2).log() / 2 - math.log(_TYPICAL_PACKET)))
        low_pass = wave_packets(table.flatten(1), grid, self.low_pass)[0, : 2 if grid.full_turn else 1]
        maps[0] = torch.cat([as_map(low_pass), maps[0]], -1)
        return [values.contiguous().permute(0, 3, 1, 2) for values in maps]  # channels last, which convolves fastest

    def forward(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        with full_precision(spectra):
            maps = self.features(spectra, grid)
        dtype = self.layernorm.weight.dtype
        first, *rest = (cell(values.to(dtype)) for cell, values in zip(self.cells, maps, strict=True))
        cells = nn.functional.gelu(self.cell_layers(sum(rest, first)))
        tokens = self.token_layers(self.projection(cells)).permute(0, 2, 3, 1)
        return self.layernorm(tokens.flatten(1, 2)), _cell_centres(tokens.shape[1], tokens.device)
