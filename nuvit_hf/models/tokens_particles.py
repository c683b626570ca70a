"""Tokens for particles with poses: how well each polar patch of the image matches slices of the model's volumes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from .particle_batch import ParticleBatch, polar_patches
from .particle_volumes import BASIS, NUISANCE, RESIDUAL, FourierVolumes, SliceFit
from .tokens import Tokenizer

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig

NEEDS_POSES = (
    "This model needs each particle's pose and CTF, which images alone do not give. Pass a refinement's .star or .cs "
    "file to nuvit, or `rotations`, `ctf` and `pixel_size` to the processor."
)
_LARGEST_BOX = 192
_LEAST_ENERGY = 0.1  # in units of the noise's variance; keeps an empty patch from dividing by zero
_MATCH_UNIT, _LOG_ENERGY_UNIT = 2, 6  # typical sizes, which bring both features near ±1


class SliceTokens(Tokenizer):
    """One token for the whole image, and one for each ring and wedge."""

    inputs = ("spectra", "ctf", "rotations", "particle_features")
    settings = ("num_volumes", "num_rings", "num_wedges")
    needs_poses = has_summary_token = True

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.volumes = FourierVolumes(config)
        self.projection = nn.Linear(3 * config.num_volumes, config.hidden_size)

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        if config.image_size % 2 or not 8 <= config.image_size <= _LARGEST_BOX:
            raise ValueError(
                f"image_size is {config.image_size}, but slices need an even box from 8 to {_LARGEST_BOX}."
            )

    @staticmethod
    @torch.no_grad()
    def features(fit: SliceFit) -> torch.Tensor:
        """Return `(B, T, 3K)` features, with errors of contrast and pose taken out.

        For each volume they are its slice's inner product with the residual over the patch, divided by the root of
        the slice's energy there; the log of that energy; and the volume's coefficient in the fit of the whole image.
        """
        grams, contrast = torch.cat([fit.gram[:, None], fit.patch_grams], 1), fit.contrast[:, None, None]
        explained = (fit.nuisances[:, None, :, None] * grams[:, :, NUISANCE, BASIS]).sum(2)
        energy = grams.diagonal(0, 2, 3)[..., BASIS] + _LEAST_ENERGY
        matches = (grams[:, :, RESIDUAL, BASIS] - explained) / (energy.sqrt() * contrast)
        coefficients = fit.coefficients[:, None].expand_as(matches)
        return torch.cat([(matches / _MATCH_UNIT).asinh(), energy.log() / _LOG_ENERGY_UNIT, coefficients], -1)

    def forward(
        self,
        spectra: torch.Tensor | None = None,
        ctf: torch.Tensor | None = None,
        rotations: torch.Tensor | None = None,
        particle_features: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if particle_features is None:
            if spectra is None or ctf is None or rotations is None:
                raise ValueError(NEEDS_POSES)
            particle_features = self.features(self.volumes(ParticleBatch(spectra, ctf, rotations)))
        tokens = self.projection(particle_features.to(self.projection.weight.dtype))
        return tokens, nn.functional.pad(polar_patches(*self.volumes.patches, tokens.device)[2], (0, 0, 1, 0))
