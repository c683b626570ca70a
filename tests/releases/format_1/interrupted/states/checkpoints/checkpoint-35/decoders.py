"""Decoders: from a latent to how that state differs from the consensus, and how well that explains the particle."""

import math
from itertools import pairwise

import torch
from torch import nn

from .configuration_nuvit import NUViTConfig
from .particle_batch import ParticleBatch
from .particle_volumes import BASIS, SliceFit
from .precision import full_precision

_COORDINATE_FREQUENCIES = 32


def _perceptron(inputs: int, outputs: int, config: NUViTConfig) -> nn.Sequential:
    widths = [inputs] + [config.decoder_size] * config.num_decoder_layers
    hidden = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], outputs))


class Shortcut(nn.Module):
    """A linear map that starts as the identity, as far as its shape allows.

    With one in the encoder and one in the decoder, a new model is a probabilistic PCA and learns from its first step.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values @ self.weight.T


class GridDecoder(nn.Module):
    """`V(z) = V₀ + Σ cₖ(z) Vₖ`: a small network weights the model's volumes, whose slices are already at hand."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.coefficients = _perceptron(config.latent_size, config.num_volumes, config)
        self.shortcut = Shortcut(config.latent_size, config.num_volumes)

    def forward(self, latents: torch.Tensor, fit: SliceFit, batch: ParticleBatch) -> torch.Tensor:
        """Map `(B, latent_size)` latents to their `(B,)` `SliceFit.gain`."""
        coefficients = (self.coefficients(latents) + self.shortcut(latents)).float() * fit.contrast[:, None]
        with full_precision(coefficients):
            return fit.basis_gain(coefficients)


class CoordinateDecoder(nn.Module):
    """The paper's decoder, after cryoDRGN's: a network that is run once for every Fourier pixel."""

    frequencies: torch.Tensor

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.empty(3, _COORDINATE_FREQUENCIES, dtype=torch.float32))
        self.values = _perceptron(2 * _COORDINATE_FREQUENCIES + config.latent_size, 2, config)
        self.scale = config.decoder_scale

    def forward(self, latents: torch.Tensor, fit: SliceFit, batch: ParticleBatch) -> torch.Tensor:
        """Map `(B, latent_size)` latents to their `(B,)` `SliceFit.gain`."""
        # Points are flipped as the stencil's are, so the network learns one half of the symmetric spectrum.
        with full_precision(latents):
            points = fit.points @ batch.rotations[:, :2].float()
            points = torch.where(fit.stencil.flipped[..., None], -points, points)
            phase = points @ (2 * math.pi * self.frequencies.float())
        waves = (phase.cos().to(latents), phase.sin().to(latents))
        inputs = torch.cat([*waves, latents[:, None].expand(-1, phase.shape[1], -1)], -1)
        gains = self.scale * fit.ctf * fit.contrast[:, None]
        prediction = (self.values(inputs).float() * gains[..., None]).flatten(1)
        with full_precision(prediction):
            return fit.gain(prediction.square().sum(1), (prediction[:, None] @ fit.design[..., : BASIS.start])[:, 0])
