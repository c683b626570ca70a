"""The settings of a NUViT model and of the grid that it samples."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.activations import ACT2FN
from transformers.configuration_utils import PreTrainedConfig

from .grids import Grid, check_grid
from .nufft import BACKENDS

_CHOICES = {
    "token_kind": ("spectral", "wave_packets", "pixels"),
    "grid_kind": ("polar", "cartesian"),
    "representation": ("amplitude_phase", "log_amplitude_phase", "real_imaginary"),
    "pooling": ("cls", "mean"),
    "nufft_backend": BACKENDS,
    "hidden_act": tuple(ACT2FN),
}
_LIMITS = {
    "hidden_size": 8192,
    "num_hidden_layers": 128,
    "num_attention_heads": 128,
    "intermediate_size": 32768,
    "image_size": 2048,
    "num_channels": 128,
    "patch_size": 2048,
    "num_shells": 2048,
    "num_angles": 4096,
    "num_scales": 8,
    "num_orientations": 32,
    "stem_size": 2048,
}


@strict
class NUViTConfig(PreTrainedConfig):
    """With no arguments, the paper's NUViT-S. The encoder's settings are named as in `ViTConfig`.

    Args:
        image_size: The side that images are resized to, in pixels.
        num_channels: 1 for gray, 3 for colour, or any other count.
        token_kind: "spectral" (the paper's patches of the sampled spectrum), "wave_packets", or "pixels" (a plain ViT).
        patch_size: A token's side: in grid points for spectral tokens, otherwise in pixels.
        grid_kind: "polar", or "cartesian", where `num_shells` counts rows and `num_angles` columns.
        max_frequency: The grid's outer edge, as a fraction of Nyquist.
        full_turn: Sample the whole disc, as complex images need.
        representation: What spectral tokens hold: "amplitude_phase", "log_amplitude_phase" or "real_imaginary".
        channel_embedding: Add a learned vector that tells a spectral token which of its two kinds it is.
        num_scales, num_orientations: The wave packets' octaves, and their wedges per half turn.
        stem_size: The width of the local layer that mixes wave packets into tokens.
        position_bandwidth: σ of the random Fourier features, in cycles per half of the grid or image.
        pooling: Read out the CLS token ("cls"), or do without one and average the tokens ("mean").
        nufft_backend: "auto" or "torchkbnufft".
    """

    model_type = "nuvit"

    hidden_size: int = 384
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 1536
    hidden_act: str = "gelu"
    hidden_dropout_prob: float | int = 0.0
    attention_probs_dropout_prob: float | int = 0.0
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-6
    image_size: int = 128
    num_channels: int = 1
    token_kind: str = "spectral"
    patch_size: int = 16
    grid_kind: str = "polar"
    num_shells: int = 128
    num_angles: int = 128
    max_frequency: float | int = 1.0
    full_turn: bool = False
    representation: str = "amplitude_phase"
    channel_embedding: bool = True
    num_scales: int = 2
    num_orientations: int = 6
    stem_size: int = 64
    position_bandwidth: float | int = 1.0
    pooling: str = "cls"
    nufft_backend: str = "auto"

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.check()

    def check(self) -> None:
        """Refuse settings that do not fit together. Models check again, since `from_pretrained` can change them."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}.")
        for name, limit in _LIMITS.items():
            if not 1 <= getattr(self, name) <= limit:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be from 1 to {limit}.")
        check_grid(self.num_shells, self.num_angles, self.max_frequency)
        patched = ("num_shells", "num_angles") if self.token_kind == "spectral" else ("image_size",)
        for whole, part in [("hidden_size", "num_attention_heads"), *((name, "patch_size") for name in patched)]:
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(
                    f"{whole} is {getattr(self, whole)}, which is not divisible by {part}, {getattr(self, part)}. "
                    "Change one of them."
                )
        radial_steps = self.num_shells if self.grid_kind == "polar" else min(self.num_shells, self.num_angles) // 4
        too_coarse = 2**self.num_scales > radial_steps or 2 * self.num_orientations > self.num_angles
        if self.token_kind == "wave_packets" and too_coarse:
            raise ValueError(
                f"A grid of {self.num_shells} × {self.num_angles} is too coarse for these wave packets. "
                "Raise num_shells and num_angles, or lower num_scales and num_orientations."
            )

    @property
    def grid(self) -> Grid:
        """Where the model samples the spectrum of an image that it is given."""
        return Grid(
            self.grid_kind, self.num_shells, self.num_angles, self.max_frequency, self.full_turn, self.image_size
        )
