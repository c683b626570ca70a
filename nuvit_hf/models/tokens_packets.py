"""Tokens for places in the image, made from the wave packets around them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import nn

from .devices import constant, full_precision
from .grids import Grid
from .packet_stems import LocalLayer, Pyramid, packet_projection
from .tokens_images import GridTokenizer, cell_centres
from .wave_packets import Band, wave_packets

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig

# A 3 × 3 matrix, row by row, from RGB to brightness, red against blue, and green against both.
_OPPONENT_COLOURS = (1 / 3, 1 / 3, 1 / 3, 1.0, 0.0, -1.0, -0.75, 1.5, -0.75)
# A 4 × 4 matrix from a 2 × 2 block to its mean and its three differences, which in pictures come out about as large.
_MEAN_AND_DETAILS = (*(0.25,) * 4, *(1.0, -1.0, 1.0, -1.0), *(1.0, 1.0, -1.0, -1.0), *(2.0, -2.0, -2.0, 2.0))
_TYPICAL_PACKET = 0.075  # dividing by it brings the packets' logarithms near 0
_FINEST_FREQUENCY = 2.2  # in radians per pixel, where Nyquist is π: the finest wedges fill the grid's top octave
# For each stem, the low-pass disc's standard deviation in radians per pixel, and the floor of the packets' moduli in
# standard deviations of the pixels, which is about the noise of an 8-bit picture.
_LOW_PASS_AND_FLOOR = {"flat": (0.9, 0.02), "pyramid": (1.4, 0.03)}


class WavePacketTokens(GridTokenizer):
    """One token for each place in the image, made from the wave packets around it.

    Colour is read as brightness and two differences, and the finest scale sees brightness alone. The stem is a
    `Pyramid`, or it is "flat": every scale is projected straight onto the cells, and the layers have no batch norm.
    """

    settings = (
        *GridTokenizer.settings,
        *("num_scales", "num_orientations", "stem_size", "num_cell_layers", "num_token_layers"),
        *("stem_kind", "fine_stem_size", "num_fine_layers", "signed_detail", "norm_group_size"),
    )

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        cells, turns = 2 * config.image_size // config.patch_size, 2 if config.full_turn else 1
        # The finest packets lie two pixels apart, or further on a narrower grid. This many fit across a cell.
        finest = config.patch_size * config.max_frequency / 4
        steps = [max(1, round(finest / 2**scale)) for scale in range(config.num_scales)]
        low_pass_width, self.floor = _LOW_PASS_AND_FLOOR[config.stem_kind]
        density = 2 if config.signed_detail else 1
        self.low_pass = Band(density * low_pass_width * config.max_frequency, 0, density * cells * steps[0])
        self.bands = [
            Band(_FINEST_FREQUENCY * config.max_frequency / 2**scale, config.num_orientations, cells * step)
            for scale, step in enumerate(steps)
        ]
        self.fine_channels = 1 if config.num_channels == 3 else config.num_channels
        widths = [turns * config.num_orientations * config.num_channels] * config.num_scales
        widths[0] = turns * (density**2 * config.num_channels + config.num_orientations * self.fine_channels)
        if config.stem_kind == "pyramid":
            self.pyramid = Pyramid(config, widths, steps)
            return
        self.cells = nn.ModuleList(
            packet_projection(width, config.stem_size, step, bias=True)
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

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        super().check(config)
        shells, angles = config.num_shells, config.num_angles
        radial_steps = shells if config.grid_kind == "polar" else min(shells, angles) // 4
        if 2**config.num_scales > radial_steps or 2 * config.num_orientations > angles:
            raise ValueError(
                f"A grid of {shells} × {angles} is too coarse for these wave packets. "
                "Raise num_shells and num_angles, or lower num_scales and num_orientations."
            )

    @classmethod
    def unused_by_stem(cls, config: NUViTConfig) -> tuple[str, ...]:
        return ("fine_stem_size", "num_fine_layers", "norm_group_size") if config.stem_kind == "flat" else ()

    @classmethod
    def scaled_grid(cls, num_shells: int, num_angles: int, factor: float) -> dict[str, int]:
        """Keep the grid's density, since a packet is an integral over it."""
        return {"num_shells": round(num_shells * factor), "num_angles": round(num_angles * factor)}

    def features(self, spectra: torch.Tensor, grid: Grid, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        """Map `(B, C, shells, angles, 2)` spectra to one `(B, features, side, side)` map per scale.

        The features are the packets' log moduli. The first map starts with the signed low-pass image. The sums of
        waves are taken in `dtype`.
        """
        count, flat = spectra.shape[0], spectra.flatten(2)
        if self.config.num_channels == 3:
            flat = constant(flat.device, flat.dtype, *_OPPONENT_COLOURS).view(3, 3) @ flat
        table = flat.permute(2, 1, 0).contiguous()

        def as_map(values: torch.Tensor) -> torch.Tensor:
            """`(F, side, side, C · B)` to `(B, side, side, F · C)`."""
            return values.unflatten(-1, (-1, count)).permute(4, 1, 2, 0, 3).flatten(3)

        maps = []
        for scale, band in enumerate(self.bands):
            packets = wave_packets((table if scale else table[:, : self.fine_channels]).flatten(1), grid, band, dtype)
            power = torch.addcmul(packets[:, 0].square(), packets[:, 1], packets[:, 1])
            maps.append(as_map((power + self.floor**2).log() / 2 - math.log(_TYPICAL_PACKET)))
        low_pass = wave_packets(table.flatten(1), grid, self.low_pass, dtype)[0, : 2 if grid.full_turn else 1]
        if self.config.signed_detail:
            quarters = torch.stack([low_pass[:, row::2, column::2] for row in (0, 1) for column in (0, 1)])
            haar = constant(quarters.device, quarters.dtype, *_MEAN_AND_DETAILS).view(4, 4)
            low_pass = (haar @ quarters.flatten(1)).view(-1, *quarters.shape[2:])
        maps[0] = torch.cat([as_map(low_pass), maps[0]], -1)
        return [values.contiguous().permute(0, 3, 1, 2) for values in maps]  # channels last, which convolves fastest

    def embed(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        # Rounding to bfloat16 leaves an error far below the floor, and takes a third off the packets' time.
        is_mixed = not spectra.is_meta and torch.is_autocast_enabled(spectra.device.type)
        is_rounded = is_mixed and torch.get_autocast_dtype(spectra.device.type) == torch.bfloat16
        with full_precision(spectra):
            maps = self.features(spectra, grid, torch.bfloat16 if is_rounded and self.training else torch.float32)
        if not is_mixed:
            maps = [values.to(next(self.parameters()).dtype) for values in maps]
        if self.config.stem_kind == "pyramid":
            tokens = self.pyramid(maps).permute(0, 2, 3, 1)
        else:
            first, *rest = (cell(values) for cell, values in zip(self.cells, maps, strict=True))
            cells = nn.functional.gelu(self.cell_layers(sum(rest, first)))
            tokens = self.layernorm(self.token_layers(self.projection(cells)).permute(0, 2, 3, 1))
        return tokens.flatten(1, 2), cell_centres(tokens.shape[1], tokens.device)
