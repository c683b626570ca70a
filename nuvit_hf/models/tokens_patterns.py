"""Spoke tokens of a diffraction pattern, whose polar view takes the place of a sampled spectrum."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .grids import Grid
from .tokens_spokes import PeakStem, SpokeTokens, log_shells, ring

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig

PATTERN_SETTINGS = {"token_kind": "spokes", "spoke_stem": "peaks", "full_turn": True, "num_channels": 1}
_INNERMOST = 0.06  # of the view's radius. Within it lies the beam or its stop


class PatternStem(PeakStem):
    """Sees each shell's mean, which holds the rings, and what is left of the view, which holds the spots."""

    def __init__(self, config: NUViTConfig, step: int) -> None:
        super().__init__(config, step, 4 * max(1, round(config.num_shells / 6)))

    def features(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        values = log_shells(grid, self.shells, _INNERMOST, spectra.device) @ spectra
        means = values.mean(3, keepdim=True)
        return torch.cat([2 * (values - means), means.expand_as(values)], 1)


class PatternTokens(SpokeTokens):
    """They go round the whole turn, since Friedel's law is not exact, and how it fails can be a class."""

    reads_spectrum, reads_patterns, peak_stem = False, True, PatternStem

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        for name, value in (PATTERN_SETTINGS | {"max_frequency": 1}).items():
            if getattr(config, name) != value:
                raise ValueError(f"{name} is {getattr(config, name)}, but diffraction patterns need {value}.")
        super().check(config)

    def forward(
        self, pixel_values: torch.Tensor | None = None, grid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        shape = (1, self.config.num_shells, self.config.num_angles)
        if pixel_values is None or pixel_values.shape[1:] != shape or self.peaks is None:
            raise ValueError(
                f"This model reads the polar views of diffraction patterns, of shape {shape} each. Give the patterns "
                "to its processor, and pass on the pixel_values."
            )
        tokens = self.layers(self.peaks(pixel_values.float(), self.config.grid))
        return tokens, ring(self.config.num_spokes, self.span, tokens.device)
