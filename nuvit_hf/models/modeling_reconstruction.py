"""Heterogeneous reconstruction: a variational autoencoder whose encoder is NUViT."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from transformers import initialization
from transformers.utils import ModelOutput
from transformers.utils.generic import can_return_tuple

from .configuration_nuvit import NUViTConfig
from .devices import full_precision
from .modeling_nuvit import VIT_MASKS, NUViTModel, NUViTPreTrainedModel, refuse_ignored
from .particle_batch import ParticleBatch, to_images
from .particle_maps import StateMaps
from .particle_volumes import BASIS, FourierVolumes, SliceFit
from .transform import turned_spectrum

_COORDINATE_FREQUENCIES = 32

_COORDINATE_REACH = 0.04  # of the box: how far from its middle the coordinate network's waves look, as in cryoDRGN
# That network has 64 inputs for the frequency and only a few for the latent. If all started with equally small weights,
# it would learn to ignore the latent. So the latent's weights start with this larger standard deviation.
_LATENT_WEIGHT = 0.5


def _perceptron(inputs: int, outputs: int, config: NUViTConfig) -> nn.Sequential:
    widths = [inputs] + [config.decoder_size] * config.num_decoder_layers
    hidden = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], outputs))


class SkipProjection(nn.Module):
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
        self.shortcut = SkipProjection(config.latent_size, config.num_volumes)

    def forward(self, latents: torch.Tensor, fit: SliceFit, batch: ParticleBatch) -> torch.Tensor:
        """Map `(B, latent_size)` latents to their `(B,)` `SliceFit.log_likelihood_ratio`."""
        coefficients = (self.coefficients(latents) + self.shortcut(latents)).float() * fit.contrast[:, None]
        with full_precision(coefficients):
            return fit.basis_likelihood_ratio(coefficients)


class CoordinateDecoder(nn.Module):
    """The paper's decoder, after cryoDRGN's: a network that is run once for every Fourier pixel."""

    frequencies: torch.Tensor

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.empty(3, _COORDINATE_FREQUENCIES, dtype=torch.float32))
        self.values = _perceptron(2 * _COORDINATE_FREQUENCIES + config.latent_size, 2, config)
        self.scale = config.decoder_scale

    def forward(self, latents: torch.Tensor, fit: SliceFit, batch: ParticleBatch) -> torch.Tensor:
        """Map `(B, latent_size)` latents to their `(B,)` `SliceFit.log_likelihood_ratio`."""
        # Points are flipped as the stencil's are, so the network learns one half of the symmetric spectrum.
        with full_precision(latents):
            points = fit.points @ batch.rotations[:, :2].float()
            points = torch.where(fit.stencil.flipped[..., None], -points, points)
            phase = points @ (2 * math.pi * self.frequencies.float())
        waves = (phase.cos().to(latents), phase.sin().to(latents))
        inputs = torch.cat([*waves, latents[:, None].expand(-1, phase.shape[1], -1)], -1)
        factors = self.scale * fit.ctf * fit.contrast[:, None]
        prediction = (self.values(inputs).float() * factors[..., None]).flatten(1)
        with full_precision(prediction):
            return fit.log_likelihood_ratio(
                prediction.square().sum(1), (prediction[:, None] @ fit.vectors[..., : BASIS.start])[:, 0]
            )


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


_DECODERS = {"grid": GridDecoder, "coordinates": CoordinateDecoder}


@dataclass
class ReconstructionOutput(ModelOutput):
    """Attributes:
    loss: The negative evidence lower bound in nats per particle, counted from the consensus's.
    latents: `(B, L)` each particle's state.
    contrast: `(B,)` each particle's contrast relative to the consensus.
    """

    loss: torch.Tensor | None = None
    latents: torch.Tensor | None = None
    contrast: torch.Tensor | None = None


class NUViTForReconstruction(NUViTPreTrainedModel):
    """Gives each particle a latent, and each latent a 3D map.

    With slice tokens the encoder shares the decoder's volumes. With any other kind it sees the phase-flipped image
    and no pose, as in the paper.
    """

    main_input_name = "spectra"
    auto_class_name = "AutoModelForPreTraining"

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        self.nuvit = NUViTModel(config)
        self.latent_head = nn.Linear(config.hidden_size, 2 * config.latent_size)
        sees_poses = config.tokens.needs_poses
        self.shortcut = SkipProjection(config.num_volumes, config.latent_size) if sees_poses else None
        self.decoder = _DECODERS[config.decoder_kind](config)
        self.own_volumes = None if sees_poses else FourierVolumes(config)
        self.prototypes = Prototypes(config) if config.num_prototypes else None
        self.state_maps = StateMaps(config) if config.map_layout else None
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # transformers passes only the modules that hold a tensor themselves.
        super()._init_weights(module)
        if isinstance(module, CoordinateDecoder):
            initialization.normal_(module.frequencies, std=_COORDINATE_REACH)
            layers = [layer for layer in module.values if isinstance(layer, nn.Linear)]
            # This network has no layer norms, so the encoder's small initial weights would shrink its signal at
            # every layer. These keep the variance.
            for index, layer in enumerate(layers[:-1]):
                start = torch.randn_like(layer.weight) * layer.in_features**-0.5
                if index == 0:
                    start[:, -self.config.latent_size :].normal_(std=_LATENT_WEIGHT)
                initialization.copy_(layer.weight, start)
        elif isinstance(module, SkipProjection):
            initialization.copy_(module.weight, torch.eye(*module.weight.shape))

    @property
    def volumes(self) -> FourierVolumes:
        """The volumes on the band that training sees."""
        return self.own_volumes or self.nuvit.volumes

    def set_prototypes(self, tensors: dict[str, torch.Tensor]) -> None:
        """Give a trained model the buffers of its `Prototypes`, which then place the particles."""
        self.config.num_prototypes = len(tensors["prior"])
        self.prototypes = Prototypes(self.config).to(self.device)
        self.prototypes.load_state_dict(tensors)

    def set_state_maps(self, tensors: dict[str, torch.Tensor]) -> StateMaps:
        """Finish a trained model with the buffers of its `StateMaps`."""
        self.config.map_layout = {name: list(tensor.shape) for name, tensor in tensors.items()}
        self.state_maps = StateMaps(self.config).to(self.device)
        self.state_maps.load_state_dict(tensors)
        return self.state_maps

    def posterior(
        self, batch: ParticleBatch, fit: SliceFit, turns: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `(B, latent_size)` means and log variances of the particles' latents. `turns` are `forward`'s."""
        if self.config.tokens.needs_poses:
            inputs = {"particle_features": self.nuvit.embeddings.tokenizer.features(fit)}
        else:
            flipped = torch.view_as_complex((batch.spectra * batch.ctf.sign()[..., None]).float())
            config = self.config
            images = to_images(flipped, config.image_size, config.grid.in_disc)[:, None]
            if turns is not None:
                images = torch.where(turns[:, None, None, None] < 0, images.flip(-1), images)
                images = turned_spectrum(images, config.grid, config.nufft_backend, turns)
            inputs = {"pixel_values": images}
        moments = self.latent_head(self.nuvit(**inputs, return_dict=True).pooler_output)
        mean, log_variance = moments.float().chunk(2, 1)
        if self.shortcut is not None:
            mean = mean + self.shortcut(fit.coefficients.to(self.dtype))
        return mean, log_variance

    def latents(self, batch: ParticleBatch, fit: SliceFit, means: torch.Tensor | None = None) -> torch.Tensor:
        """Return the particles' `(B, L)` latents: the posterior `means`, or their expected place among any prototypes.

        A finished model keeps only the principal axes that are in use.
        """
        if self.prototypes is not None:
            means = self.prototypes(fit)
        elif means is None:
            means = self.posterior(batch, fit)[0]
        return means if self.state_maps is None else self.state_maps.on_axes(means)

    @can_return_tuple
    def forward(
        self,
        spectra: torch.Tensor,
        ctf: torch.Tensor,
        rotations: torch.Tensor,
        return_loss: bool = True,
        noise: torch.Tensor | None = None,
        volume_noise: torch.Tensor | None = None,
        turns: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ReconstructionOutput:
        """Embed particles, given as the fields of a `ParticleBatch` on a box of `config.image_size`.

        In training, latents are drawn from their posterior with the `(B, latent_size)` normal `noise`, or with new.
        With `(B, num_volumes)` normal `volume_noise`, the volumes also learn by `SliceFit.marginal_gradient`. With
        `(B,)` `turns`, spoke tokens see each image turned by that fraction of a turn, and mirrored if it is negative.
        """
        refuse_ignored({name: kwargs.get(name) for name in ("pixel_values", *VIT_MASKS)}, self.config)
        batch = ParticleBatch(spectra, ctf, rotations)
        fit = self.volumes(batch)
        mean, log_variance = self.posterior(batch, fit, turns)
        loss = None
        if return_loss:
            drawn = mean
            if self.training:
                drawn = mean + (torch.randn_like(mean) if noise is None else noise) * (log_variance / 2).exp()
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
            loss = (divergence - self.decoder(drawn.to(self.dtype), fit, batch)).mean()
            if volume_noise is not None:
                with full_precision(volume_noise):
                    loss = loss - fit.marginal_gradient(volume_noise).mean()
        return ReconstructionOutput(loss=loss, latents=self.latents(batch, fit, mean), contrast=fit.contrast)

    def decode_volumes(self, latents: torch.Tensor) -> torch.Tensor:
        """Return the `(N, D, D, D)` full-size maps of `(N, L)` latents, indexed [z, y, x]."""
        if self.state_maps is None:
            raise ValueError("This model has no maps yet. `nuvit reconstruct` makes them when training ends.")
        return self.state_maps(latents.to(self.state_maps.anchors))
