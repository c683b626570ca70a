"""NUViT as transformers models. Module names follow ViT's, so that LoRA targets carry over."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import initialization
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, PreTrainedModel
from transformers.utils.generic import can_return_tuple

from .configuration_nuvit import NUViTConfig
from .particle_volumes import FourierVolumes
from .remote_code import class_reference, save_code
from .tokens_spokes import Centring, ObjectStem, ring_rotations, rotated
from .transform import mirrored

_POSITION_FREQUENCIES = 32

_FEW_TOKENS = 200  # below this, a CPU's SDPA is up to 12 times slower to train in bfloat16 than eager attention


VIT_MASKS = ("attention_mask", "bool_masked_pos", "head_mask")


def refuse_ignored(inputs: dict[str, Any], config: NUViTConfig) -> None:
    """Stop if any of these inputs, which the model has no use for, is given."""
    for name, value in inputs.items():
        if value is not None:
            raise ValueError(f"A NUViT with {config.token_kind} tokens would ignore {name}. Leave it out.")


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
        self.tokenizer: Any = config.tokens(config)
        self.positions = (
            None if config.tokens.turns_with_image and not config.fixed_direction else FourierPositions(config)
        )
        has_cls = config.pooling == "cls" and not config.tokens.has_summary_token
        self.cls_token = nn.Parameter(torch.empty(1, 1, config.hidden_size)) if has_cls else None
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, **inputs: torch.Tensor | None) -> torch.Tensor:
        """Return `(B, T, hidden)`. The inputs are those of `NUViTModel.forward`."""
        taken = self.config.tokens.inputs
        tokens, positions = self.tokenizer(**{name: inputs.get(name) for name in taken})
        refuse_ignored({name: value for name, value in inputs.items() if name not in taken}, self.config)
        if self.positions is not None:
            tokens = tokens + self.positions(positions)
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(tokens.shape[0], -1, -1), tokens], 1)
        return self.dropout(tokens)


def eager_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float,
    dropout: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend over `(B, heads, T, D)` inputs. Return `(B, T, heads, D)` outputs and `(B, heads, T, T)` weights."""
    weights = (query @ key.mT * scaling).softmax(-1, dtype=torch.float32).to(query.dtype)
    weights = nn.functional.dropout(weights, dropout, module.training)
    return (weights @ value).transpose(1, 2), weights


class NUViTAttention(nn.Module):
    is_causal = False  # transformers' SDPA wrapper assumes the opposite

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.config = config
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(4)
        )

    def forward(self, tokens: torch.Tensor, output_attentions: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        query, key, value = (
            projection(tokens).unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        rotations = None
        if self.config.tokens.turns_with_image:
            count = self.config.num_spokes
            width = self.config.hidden_size // self.config.num_attention_heads
            rotations = ring_rotations(count, width, self.config.pooling == "cls", tokens.device)
            query, key, value = (rotated(values, rotations) for values in (query, key, value))
        is_faster = query.is_cpu and query.dtype == torch.bfloat16 and tokens.shape[1] < _FEW_TOKENS
        # Only eager attention has weights.
        implementation = "eager" if output_attentions or is_faster else self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager_attention)
        dropout = self.config.attention_probs_dropout_prob if self.training else 0.0
        mixed, weights = attend(self, query, key, value, None, scaling=query.shape[-1] ** -0.5, dropout=dropout)
        if rotations is not None:
            mixed = rotated(mixed.transpose(1, 2), rotations, -1).transpose(1, 2)
        return self.o_proj(mixed.flatten(2)), weights


class NUViTMLP(nn.Module):
    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACT2FN[config.hidden_act]
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.activation(self.fc1(tokens)))


class NUViTLayer(GradientCheckpointingLayer):
    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.layernorm_before = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.attention = NUViTAttention(config)
        self.layernorm_after = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = NUViTMLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, tokens: torch.Tensor, output_attentions: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Map `(B, T, hidden)` tokens to the same shape, with `(B, heads, T, T)` attention weights on request."""
        mixed, weights = self.attention(self.layernorm_before(tokens), output_attentions)
        tokens = tokens + self.dropout(mixed)
        return tokens + self.dropout(self.mlp(self.layernorm_after(tokens))), weights


class NUViTPreTrainedModel(PreTrainedModel):
    config: NUViTConfig
    base_model_prefix = "nuvit"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # the losses are means, so Trainer must divide by the accumulation steps
    _no_split_modules = ["NUViTEmbeddings", "NUViTLayer"]
    _supports_sdpa = True
    auto_class_name = "AutoModel"

    def save_pretrained(self, save_directory: str | Path, *args: Any, with_code: bool = True, **kwargs: Any) -> None:
        """Save as any model does and, unless `with_code` is false, add the code that `trust_remote_code` loads."""
        self.config.__dict__.pop("auto_map", None)
        if with_code and type(self).__module__.rpartition(".")[0] == __package__:  # not for a user's subclass
            classes: dict[str, type] = {
                "AutoConfig": NUViTConfig,
                "AutoModel": NUViTModel,
                self.auto_class_name: type(self),
            }
            self.config.auto_map = {name: class_reference(kind) for name, kind in classes.items()}
            save_code(self, save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, FourierPositions):
            initialization.normal_(module.frequencies, std=self.config.position_bandwidth)
        elif isinstance(module, FourierVolumes):
            initialization.copy_(module.voxels, torch.arange(len(module.voxels)))
            initialization.zeros_(module.fixed)
            initialization.constant_(module.scale, len(module.voxels) ** -0.5)
            initialization.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, Centring | ObjectStem):
            for weight in module.parameters(recurse=False):
                initialization.zeros_(weight)
        elif isinstance(module, NUViTEmbeddings) and module.cls_token is not None:
            initialization.normal_(module.cls_token, std=self.config.initializer_range)


class NUViTModel(NUViTPreTrainedModel):
    """The encoder, with no head."""

    def __init__(self, config: NUViTConfig) -> None:
        config.check()
        super().__init__(config)
        self.embeddings = NUViTEmbeddings(config)
        self.layers = nn.ModuleList(NUViTLayer(config) for _ in range(config.num_hidden_layers))
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.post_init()

    @property
    def volumes(self) -> FourierVolumes:
        """The volumes of a model with slice tokens."""
        if not self.config.tokens.needs_poses:
            raise AttributeError("Only a model with slice tokens has volumes.")
        return self.embeddings.tokenizer.volumes

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    @can_return_tuple
    def forward(
        self,
        pixel_values: torch.Tensor | None = None,
        grid: torch.Tensor | None = None,
        spectra: torch.Tensor | None = None,
        ctf: torch.Tensor | None = None,
        rotations: torch.Tensor | None = None,
        particle_features: torch.Tensor | None = None,
        slice_counts: torch.Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """Encode a batch. `pooler_output` is the CLS token or the tokens' mean, as `config.pooling` says.

        Args:
            pixel_values: The processor's spectra, `(B, C, shells, angles, 2)` at any resolution of the config's grid.
                Or normalised images, `(B, C, H, W)`, which go through the processor's own transform here.
            grid: The processor's `(B, 4)` description of its grid, checked when given.
            spectra, ctf, rotations: For slice tokens, in place of `pixel_values`: the fields of a `ParticleBatch`.
            particle_features: Or what `SliceTokens.features` makes of those, where that is already at hand.
            slice_counts: For MRI scans, `(N,)` counts of the rows of `pixel_values` that belong to each.
                `pooler_output` is then the mean over a scan's rows, `(N, hidden)`.
        """
        keep_weights = self.config.output_attentions if output_attentions is None else output_attentions
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        refuse_ignored({name: kwargs.get(name) for name in VIT_MASKS}, self.config)
        inputs = {
            "pixel_values": pixel_values,
            "grid": grid,
            "spectra": spectra,
            "ctf": ctf,
            "rotations": rotations,
            "particle_features": particle_features,
        }
        outputs = self._encode(inputs, keep_weights, keep_states)
        pooled = outputs.pooler_output
        if pixel_values is not None and self.config.mirror_invariant:
            other = self._encode({"pixel_values": mirrored(pixel_values, self.config.grid)}, False, False)
            pooled = (pooled + other.pooler_output) / 2
        if slice_counts is not None:
            scans = torch.repeat_interleave(slice_counts, output_size=len(pooled))
            sums = pooled.new_zeros(len(slice_counts), pooled.shape[1]).index_add(0, scans, pooled)
            pooled = sums / slice_counts[:, None]
        outputs.pooler_output = pooled
        return outputs

    def _encode(self, inputs: dict[str, Any], keep_weights: bool, keep_states: bool) -> Any:
        tokens, states, attentions = self.embeddings(**inputs), [], []
        for layer in self.layers:
            if keep_states:
                states.append(tokens)
            tokens, weights = layer(tokens, keep_weights)
            if keep_weights:
                attentions.append(weights)
        normalised = self.layernorm(tokens)
        return BaseModelOutputWithPooling(
            last_hidden_state=normalised,
            pooler_output=normalised[:, 0] if self.config.pooling == "cls" else normalised.mean(1),
            hidden_states=(*states, tokens) if keep_states else None,
            attentions=tuple(attentions) if keep_weights else None,
        )


class NUViTForImageClassification(NUViTPreTrainedModel):
    """The encoder with a linear head, for single-label, multi-label or regression targets."""

    auto_class_name = "AutoModelForImageClassification"

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        if config.num_labels == 1 and config.problem_type == "single_label_classification":
            config.problem_type = (
                "regression"  # as in the config, whose labels `from_pretrained` may since have changed
            )
        self.num_labels = config.num_labels
        self.nuvit = NUViTModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels) if config.num_labels else nn.Identity()
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        grid: torch.Tensor | None = None,
        spectra: torch.Tensor | None = None,
        ctf: torch.Tensor | None = None,
        rotations: torch.Tensor | None = None,
        particle_features: torch.Tensor | None = None,
        slice_counts: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """Classify a batch; the inputs are those of `NUViTModel.forward`.

        Args:
            labels: `(B,)` class numbers, `(B, num_labels)` floats for several labels at once, or regression targets.
                `config.problem_type` chooses the loss; left unset, it follows from the labels, as in ViT.
        """
        outputs = self.nuvit(
            pixel_values, grid, spectra, ctf, rotations, particle_features, slice_counts, return_dict=True, **kwargs
        )
        pooled = outputs.pooler_output
        needs_mirror = self.config.averages_mirror and not self.config.mirror_invariant  # or the encoder has averaged
        if pixel_values is not None and needs_mirror and not self.training:
            other = self.nuvit(mirrored(pixel_values, self.config.grid), slice_counts=slice_counts, return_dict=True)
            pooled = (pooled + other.pooler_output) / 2
        logits = self.classifier(pooled)
        return ImageClassifierOutput(
            loss=None if labels is None else self.loss_function(labels, logits, self.config),
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
