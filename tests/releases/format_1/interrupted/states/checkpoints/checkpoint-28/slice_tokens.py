"""Tokens for particles with poses: how well each polar patch of the image matches slices of the model's volumes."""

import torch
from torch import nn

from .configuration_nuvit import NUViTConfig
from .particle_batch import polar_patches
from .particle_volumes import BASIS, ERRORS, NUISANCES, FourierVolumes, SliceFit

NEEDS_POSES = (
    "This model needs each particle's pose and CTF, which images alone do not give. Pass a refinement's .star or .cs "
    "file to nuvit, or `spectra`, `ctf` and `rotations` to the model."
)


class SliceTokens(nn.Module):
    """One token for the whole image, which serves as the CLS token, and one for each ring and wedge."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.volumes = FourierVolumes(config)
        self.projection = nn.Linear(3 * config.num_volumes, config.hidden_size)

    @torch.no_grad()
    def features(self, fit: SliceFit) -> torch.Tensor:
        """Return `(B, T, 3K)` features, with errors of contrast and pose taken out.

        For each volume they are its slice's inner product with the residual over the patch, divided by the root of
        the slice's energy there; the log of that energy; and the volume's coefficient in the fit of the whole image.
        """
        grams, count = torch.cat([fit.gram[:, None], fit.patch_grams], 1), fit.patch_grams.shape[1] + 1
        errors, contrast = fit.posterior[:, None, :NUISANCES, None], fit.contrast[:, None, None]
        energy = grams.diagonal(0, 2, 3)[..., BASIS] + 0.1
        matches = (grams[:, :, 0, BASIS] - (errors * grams[:, :, ERRORS, BASIS]).sum(2)) / (energy.sqrt() * contrast)
        coefficients = (fit.posterior[:, None, NUISANCES:] / contrast).expand(-1, count, -1)
        return torch.cat([(matches / 2).asinh(), energy.log() / 6, coefficients], -1)

    def forward(self, features: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        centres = polar_patches(*self.volumes.patches, features.device)[2]
        return self.projection(features.to(self.projection.weight.dtype)), nn.functional.pad(centres, (0, 0, 1, 0))
