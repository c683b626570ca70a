"""Discrete states that sharpen the latents of a mixture of species. `analysis.prototypes` fits them."""

import torch
from torch import nn

from .configuration_nuvit import NUViTConfig
from .particle_volumes import SliceFit


def prototype_posterior(
    gram: torch.Tensor, matches: torch.Tensor, coefficients: torch.Tensor, prior: torch.Tensor
) -> torch.Tensor:
    """Return `(N, A)` probabilities of prototypes with `(A, K)` coefficients, given `SliceFit.normal_equations`."""
    squares = gram.flatten(1) @ (coefficients[:, :, None] * coefficients[:, None]).flatten(1).T
    posterior = (matches @ coefficients.T - squares / 2 + prior.log()).softmax(1)
    return posterior * (posterior > 1e-12)  # subnormal numbers would slow every product with it


class Prototypes(nn.Module):
    """Discrete states: each one's coefficients on the model's volumes, its share, and its place among the latents."""

    coefficients: torch.Tensor
    prior: torch.Tensor
    places: torch.Tensor

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        for name, shape in (("coefficients", [config.num_volumes]), ("prior", []), ("places", [config.latent_size])):
            self.register_buffer(name, torch.empty(config.num_prototypes, *shape, dtype=torch.float32))

    def forward(self, fit: SliceFit) -> torch.Tensor:
        """Return each particle's `(B, latent_size)` expected place."""
        return prototype_posterior(*fit.normal_equations(), self.coefficients, self.prior) @ self.places
