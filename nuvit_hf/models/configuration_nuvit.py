"""The settings of a NUViT model and of the grid that it samples."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.activations import ACT2FN
from transformers.configuration_utils import PreTrainedConfig

from .grids import Grid, check_grid
from .nufft import BACKENDS
from .tokens import Tokenizer, require_divisible
from .tokens_images import PixelTokens, SpectralTokens
from .tokens_packets import WavePacketTokens
from .tokens_particles import SliceTokens
from .tokens_patterns import PatternTokens
from .tokens_spokes import SpokeTokens

TOKENIZERS: dict[str, type[Tokenizer]] = {
    "spectral": SpectralTokens,
    "wave_packets": WavePacketTokens,
    "spokes": SpokeTokens,
    "pixels": PixelTokens,
    "slices": SliceTokens,
}

_CHOICES = {
    "token_kind": tuple(TOKENIZERS),
    "resampling": ("bilinear", "fourier"),
    "grid_kind": ("polar", "cartesian"),
    "representation": ("amplitude_phase", "log_amplitude_phase", "real_imaginary"),
    "stem_kind": ("flat", "pyramid"),
    "spoke_stem": ("peaks", "object", "both"),
    "decoder_kind": ("grid", "coordinates"),
    "pooling": ("cls", "mean"),
    "nufft_backend": BACKENDS,
    "hidden_act": tuple(ACT2FN),
}
_LIMITS_FROM_ZERO = {
    "num_hidden_layers": 128,
    "num_fine_layers": 16,
    "num_cell_layers": 16,
    "num_token_layers": 16,
    "fine_stem_size": 2048,
}
_LIMITS = {
    "hidden_size": 8192,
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
    "norm_group_size": 65536,
    "num_spokes": 256,
    "num_harmonics": 256,
    "num_volumes": 256,
    "latent_size": 128,
    "decoder_size": 4096,
    "num_decoder_layers": 16,
    "num_rings": 32,
    "num_wedges": 32,
}


@strict
class NUViTConfig(PreTrainedConfig):
    """With no arguments, the paper's NUViT-S. The encoder's settings are named as in `ViTConfig`.

    Args:
        image_size: The side that images are resized to, in pixels.
        num_channels: 1 for gray, 3 for colour, or any other count.
        token_kind: "spectral" (the paper's patches of the sampled spectrum), "wave_packets", "spokes" (which ignore
            turns), "pixels" (a plain ViT), or "slices" (for cryo-EM particles with poses; `image_size`
            is then the box that they are cropped to).
        resampling: How images are resized: "bilinear", or "fourier", which crops or pads their spectra.
        patch_size: A token's side: in grid points for spectral tokens, otherwise in pixels.
        grid_kind: "polar", or "cartesian", where `num_shells` counts rows and `num_angles` columns.
        max_frequency: The grid's outer edge, as a fraction of Nyquist.
        full_turn: Sample the whole disc, as complex images need.
        representation: What spectral tokens hold: "amplitude_phase", "log_amplitude_phase" or "real_imaginary".
        channel_embedding: Add a learned vector that tells a spectral token which of its two kinds it is.
        num_scales, num_orientations: The wave packets' octaves, and their wedges per half turn.
        stem_kind: What mixes wave packets into tokens: a "pyramid" with batch norm, which learns more, or "flat".
        stem_size, fine_stem_size: The stem's width on the cells, and a pyramid's on half cells (0 for none).
            For spokes, `stem_size` is the number of the object stem's templates.
        num_fine_layers: A pyramid's residual layers on the half cells.
        signed_detail: Give the stem the sign of the finest detail too, which the packets' moduli lose.
        norm_group_size: In training, batch norm takes its statistics from groups of this many images.
        num_cell_layers, num_token_layers: Further 3 × 3 residual layers there, on the cells and then on the tokens.
            Those of spoke tokens work on each token alone.
        spoke_stem: What spoke tokens are made from: the "peaks" of the amplitudes, one compact "object", or "both".
        num_spokes, num_harmonics: The number of spoke tokens, and of each shell's harmonics that the object stem sees.
        find_centre: The object stem learns to centre a bright object, up to a sixth of the side from the middle.
        diffraction: Spoke tokens read the polar views of diffraction patterns, which are not transformed.
        fixed_direction: Tell those tokens their angles, for classes that differ in how a pattern is turned.
        num_volumes, num_rings, num_wedges: The volumes that slice tokens match, and their patches of the half disc.
        num_voxels, volume_grid_size: The voxels inside those volumes' mask, and the side of the grid on which they
            are sliced. Training sets both; 0 means the whole box, on a grid twice its size.
        position_bandwidth: σ of the random Fourier features, in cycles per half of the grid or image.
        pooling: Read out the CLS token ("cls"), or do without one and average the tokens ("mean").
        mirror_invariant: Average `pooler_output` over an image and its mirror image, in training too.
        symmetric_labels: Classes that a left-right mirror leaves as they are. While all of a classifier's labels are
            among them, it averages its logits over an image and its mirror image.
        nufft_backend: "auto" or "torchkbnufft".
        latent_size, decoder_size, num_decoder_layers: For reconstruction, the latent's length and the decoder's shape.
        decoder_kind: "grid", which weights the volumes, or "coordinates", the paper's network over frequencies.
        decoder_scale: The Fourier value that an output of 1 from that network stands for. Training sets it.
        num_prototypes, map_layout: The shapes of what is fitted after a reconstruction's training, which sets them.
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
    resampling: str = "bilinear"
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
    stem_kind: str = "flat"
    stem_size: int = 64
    fine_stem_size: int = 0
    num_fine_layers: int = 0
    signed_detail: bool = False
    norm_group_size: int = 64
    num_cell_layers: int = 0
    num_token_layers: int = 0
    spoke_stem: str = "both"
    num_spokes: int = 32
    num_harmonics: int = 9
    find_centre: bool = False
    diffraction: bool = False
    fixed_direction: bool = False
    num_volumes: int = 12
    num_rings: int = 3
    num_wedges: int = 2
    num_voxels: int = 0
    volume_grid_size: int = 0
    position_bandwidth: float | int = 1.0
    pooling: str = "cls"
    mirror_invariant: bool = False
    symmetric_labels: list | None = None
    nufft_backend: str = "auto"
    latent_size: int = 8
    decoder_kind: str = "grid"
    decoder_scale: float = 1.0
    decoder_size: int = 64
    num_decoder_layers: int = 2
    num_prototypes: int = 0
    map_layout: dict | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.get("num_labels") == 1 and getattr(self, "problem_type", None) == "single_label_classification":
            self.problem_type = "regression"  # a classifier's checkpoint, opened with one output
        super().__post_init__(**kwargs)
        self.check()

    def check(self) -> None:
        """Refuse settings that do not fit together. Models check again, since `from_pretrained` can change them."""
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}.")
        for least, limits in enumerate((_LIMITS_FROM_ZERO, _LIMITS)):
            for name, limit in limits.items():
                if not least <= getattr(self, name) <= limit:
                    raise ValueError(f"{name} is {getattr(self, name)}, but must be from {least} to {limit}.")
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range", "layer_norm_eps"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} is {getattr(self, name)}, but must be from 0 to 1.")
        check_grid(self.num_shells, self.num_angles, self.max_frequency)
        require_divisible(self, "hidden_size", "num_attention_heads")
        if self.pooling == "cls" and not self.num_hidden_layers:
            raise ValueError("With num_hidden_layers 0 the CLS token sees nothing. Add a layer, or use mean pooling.")
        if self.fixed_direction and not self.diffraction:
            raise ValueError("fixed_direction is for diffraction patterns. For images, choose wave_packets.")
        self.tokens.check(self)
        if (self.symmetric_labels or self.mirror_invariant) and (self.tokens.needs_poses or self.grid_kind != "polar"):
            raise ValueError("Only models of images, on a polar grid or on pixels, can average over a mirror.")

    def resized(self, image_size: int) -> dict[str, int]:
        """Return the settings with which trained weights read images of another size."""
        if image_size != self.image_size and not self.tokens.fits_other_sizes(self):
            raise ValueError(f"These weights read only images of {self.image_size} pixels. Leave the image size out.")
        grid = self.tokens.scaled_grid(self.num_shells, self.num_angles, image_size / self.image_size)
        return {"image_size": image_size, **grid}

    @property
    def tokens(self) -> type[Tokenizer]:
        """The class that makes tokens of `token_kind`, which also says what they need."""
        return PatternTokens if self.diffraction else TOKENIZERS[self.token_kind]

    @property
    def averages_mirror(self) -> bool:
        """Whether a mirror changes none of the classes. New classes, as in fine-tuning, are not taken to be so."""
        return bool(self.symmetric_labels) and set((self.id2label or {}).values()) <= set(self.symmetric_labels or ())

    @property
    def grid(self) -> Grid:
        """Where the model samples the spectrum of an image that it is given."""
        resolution, in_disc = (self.num_shells, self.num_angles), self.tokens.turns_with_image
        return Grid(self.grid_kind, *resolution, self.max_frequency, self.full_turn, self.image_size, in_disc)
