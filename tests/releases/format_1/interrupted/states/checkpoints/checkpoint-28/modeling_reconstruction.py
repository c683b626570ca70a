"""Heterogeneous reconstruction: a variational autoencoder whose encoder is NUViT."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import initialization
from transformers.utils import ModelOutput
from transformers.utils.generic import can_return_tuple

from .configuration_nuvit import NUViTConfig
from .modeling_nuvit import NUViTModel, NUViTPreTrainedModel
from .modeling_reconstruction import CoordinateDecoder, GridDecoder, Prototypes, Shortcut
from .particle_batch import ParticleBatch, to_images
from .particle_maps import StateMaps
from .particle_volumes import NUISANCES, FourierVolumes, SliceFit
from .tokens_particles import SliceTokens

_DECODERS = {"grid": GridDecoder, "coordinates": CoordinateDecoder}
_COORDINATE_REACH = 0.04  # of the box: how far from its middle the coordinate network's waves look, as in cryoDRGN
_LATENT_WEIGHT = 0.5  # with the waves' own start, the few latent inputs are drowned out and go unused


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
        sees_poses = config.token_kind == "slices"
        self.shortcut = Shortcut(config.num_volumes, config.latent_size) if sees_poses else None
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
            for index, layer in enumerate(layers[:-1]):  # no layer norm would mend a small start
                start = torch.randn_like(layer.weight) * layer.in_features**-0.5
                if index == 0:
                    start[:, -self.config.latent_size :].normal_(std=_LATENT_WEIGHT)
                initialization.copy_(layer.weight, start)
        elif isinstance(module, Shortcut):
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

    def posterior(self, batch: ParticleBatch, fit: SliceFit) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `(B, latent_size)` means and log variances of the particles' latents."""
        tokenizer = self.nuvit.embeddings.tokenizer
        if isinstance(tokenizer, SliceTokens):
            inputs = {"slice_features": tokenizer.features(fit)}
        else:
            flipped = torch.view_as_complex((batch.spectra * batch.ctf.sign()[..., None]).float())
            inputs = {"pixel_values": to_images(flipped, self.config.image_size)[:, None]}
        moments = self.latent_head(self.nuvit(**inputs, return_dict=True).pooler_output)
        mean, log_variance = moments.float().chunk(2, 1)
        if self.shortcut is not None:
            mean = mean + self.shortcut((fit.posterior[:, NUISANCES:] / fit.contrast[:, None]).to(self.dtype))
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
        **kwargs: Any,
    ) -> ReconstructionOutput:
        """Embed particles, given as the fields of a `ParticleBatch` on a box of `config.image_size`.

        In training, latents are drawn from their posterior with the `(B, latent_size)` normal `noise`, or with new.
        """
        batch = ParticleBatch(spectra, ctf, rotations)
        fit = self.volumes(batch)
        mean, log_variance = self.posterior(batch, fit)
        loss = None
        if return_loss:
            drawn = mean
            if self.training:
                drawn = mean + (torch.randn_like(mean) if noise is None else noise) * (log_variance / 2).exp()
            divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
            loss = (divergence - self.decoder(drawn.to(self.dtype), fit, batch)).mean()
        return ReconstructionOutput(loss=loss, latents=self.latents(batch, fit, mean), contrast=fit.contrast)

    def decode_volumes(self, latents: torch.Tensor) -> torch.Tensor:
        """Return the `(N, D, D, D)` full-size maps of `(N, L)` latents, indexed [z, y, x]."""
        if self.state_maps is None:
            raise ValueError("This model has no maps yet. `nuvit reconstruct` makes them when training ends.")
        return self.state_maps(latents.to(self.state_maps.anchors))
