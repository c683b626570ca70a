"""From a model's inputs to the sequence that its encoder reads."""

import math

import torch
from torch import nn

from .configuration_nuvit import NUViTConfig
from .grids import describe_descriptor
from .particle_batch import ParticleBatch
from .tokens_images import PixelTokens, SpectralTokens, WavePacketTokens
from .tokens_particles import NEEDS_POSES, SliceTokens
from .transform import conform, sample_spectrum

_TOKENIZERS = {
    "spectral": SpectralTokens,
    "wave_packets": WavePacketTokens,
    "pixels": PixelTokens,
    "slices": SliceTokens,
}
_POSITION_FREQUENCIES = 32


class FourierPositions(nn.Module):
    """A learned projection of random Fourier features, which embeds any continuous 2D position."""

    frequencies: torch.Tensor

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.empty(2, _POSITION_FREQUENCIES, dtype=torch.float32))
        self.projection = nn.Linear(2 * _POSITION_FREQUENCIES, config.hidden_size)

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        """Map `(T, 2)` positions to `(T, hidden)`."""
        phase = 2 * math.pi * (positions[:, :, None] * self.frequencies.float()).sum(1)  # no matmul: stays float32
        return self.projection(torch.cat([phase.cos(), phase.sin()], -1).to(self.projection.weight.dtype))


class NUViTEmbeddings(nn.Module):
    """Tokens of the configured kind, plus their positions, behind a CLS token if the model pools by one."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = _TOKENIZERS[config.token_kind](config)
        self.positions = FourierPositions(config)
        has_cls = config.pooling == "cls" and config.token_kind != "slices"  # their first token is the whole image
        self.cls_token = nn.Parameter(torch.empty(1, 1, config.hidden_size)) if has_cls else None
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(
        self,
        pixel_values: torch.Tensor | None,
        grid: torch.Tensor | None,
        particles: ParticleBatch | None,
        slice_features: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return `(B, T, hidden)`. The inputs are those of `NUViTModel.forward`."""
        if isinstance(self.tokenizer, SliceTokens):
            if slice_features is None:
                if particles is None:
                    raise ValueError(NEEDS_POSES)
                slice_features = self.tokenizer.features(self.tokenizer.volumes(particles))
            tokens, positions = self.tokenizer(slice_features)
        elif pixel_values is None:
            raise ValueError(f"A model with {self.config.token_kind} tokens needs pixel_values.")
        else:
            tokens, positions = self._image_tokens(pixel_values, grid)
        tokens = tokens + self.positions(positions)
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        return self.dropout(tokens)

    def _image_tokens(self, values: torch.Tensor, descriptor: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        config = self.config
        if values.ndim == 4:
            if not (values.is_floating_point() or values.is_complex()):
                raise ValueError(f"pixel_values has type {values.dtype}. Normalise the images, or use the processor.")
            values = conform(values, config.num_channels, config.image_size, config.resampling)
            if config.token_kind == "pixels":
                return self.tokenizer(values)
            values = sample_spectrum(values, config.grid, config.nufft_backend)
        if config.token_kind == "pixels" or values.ndim != 5 or values.shape[1::3] != (config.num_channels, 2):
            spectra = (
                "" if config.token_kind == "pixels" else f", or spectra (B, {config.num_channels}, shells, angles, 2)"
            )
            raise ValueError(f"pixel_values has shape {tuple(values.shape)}, but must be images (B, C, H, W){spectra}.")
        if descriptor is not None:
            self._check_descriptor(descriptor)
        return self.tokenizer(
            values.float(), config.grid._replace(num_shells=values.shape[2], num_angles=values.shape[3])
        )

    def _check_descriptor(self, descriptor: torch.Tensor) -> None:
        expected = self.config.grid.descriptor()
        agrees = (descriptor == descriptor.new_tensor(expected)).all(-1)
        if torch.compiler.is_compiling():
            torch._assert_async(agrees.all(), "The processor's grid is not the model's.")
        elif not agrees.all():
            raise ValueError(
                f"The processor sampled {describe_descriptor(descriptor[~agrees][0].tolist())}, but the model expects "
                f"{describe_descriptor(expected)}. Use NUViTImageProcessor.from_config(model.config)."
            )
