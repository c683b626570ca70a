"""NUViT as transformers models."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.modeling_utils import PreTrainedModel
from transformers.utils.generic import can_return_tuple

from .configuration_nuvit import NUViTConfig
from .modeling_nuvit import FourierPositions, NUViTEmbeddings, NUViTLayer
from .particle_batch import ParticleBatch
from .particle_volumes import FourierVolumes
from .remote_code import class_reference, save_code
from .tokens_particles import SliceTokens
from .transform import mirrored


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
        if not isinstance(self.embeddings.tokenizer, SliceTokens):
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
        slice_features: torch.Tensor | None = None,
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
            slice_features: Or what `SliceTokens.features` makes of those, where that is already at hand.
            slice_counts: For MRI scans, `(N,)` counts of the rows of `pixel_values` that belong to each.
                `pooler_output` is then the mean over a scan's rows, `(N, hidden)`.
        """
        keep_weights = self.config.output_attentions if output_attentions is None else output_attentions
        keep_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        particles = (
            None if spectra is None or ctf is None or rotations is None else ParticleBatch(spectra, ctf, rotations)
        )
        tokens = self.embeddings(pixel_values, grid, particles, slice_features)
        states, attentions = [], []
        for layer in self.layers:
            if keep_states:
                states.append(tokens)
            tokens, weights = layer(tokens, keep_weights)
            if keep_weights:
                attentions.append(weights)
        normalised = self.layernorm(tokens)
        pooled = normalised[:, 0] if self.config.pooling == "cls" else normalised.mean(1)
        if slice_counts is not None:
            scans = torch.repeat_interleave(slice_counts, output_size=len(pooled))
            sums = pooled.new_zeros(len(slice_counts), pooled.shape[1]).index_add(0, scans, pooled)
            pooled = sums / slice_counts[:, None]
        return BaseModelOutputWithPooling(
            last_hidden_state=normalised,
            pooler_output=pooled,
            hidden_states=(*states, tokens) if keep_states else None,
            attentions=tuple(attentions) if keep_weights else None,
        )


class NUViTForImageClassification(NUViTPreTrainedModel):
    """The encoder with a linear head, for single-label, multi-label or regression targets."""

    auto_class_name = "AutoModelForImageClassification"

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.nuvit = NUViTModel(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels) if config.num_labels else nn.Identity()
        self.post_init()

    def train(self, mode: bool = True) -> "NUViTForImageClassification":
        """Training may give the labels new meanings under their old names, so it ends any averaging over a mirror."""
        if mode:
            self.config.symmetric_labels = None
        return super().train(mode)

    @can_return_tuple
    def forward(
        self,
        pixel_values: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        grid: torch.Tensor | None = None,
        spectra: torch.Tensor | None = None,
        ctf: torch.Tensor | None = None,
        rotations: torch.Tensor | None = None,
        slice_features: torch.Tensor | None = None,
        slice_counts: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        """Classify a batch; the inputs are those of `NUViTModel.forward`.

        Args:
            labels: `(B,)` class numbers, `(B, num_labels)` floats for several labels at once, or regression targets.
                `config.problem_type` chooses the loss; left unset, it follows from the labels, as in ViT.
        """
        outputs = self.nuvit(
            pixel_values, grid, spectra, ctf, rotations, slice_features, slice_counts, return_dict=True, **kwargs
        )
        pooled = outputs.pooler_output
        if pixel_values is not None and self.config.averages_mirror and not self.training:
            other = self.nuvit(mirrored(pixel_values, self.config.grid), slice_counts=slice_counts, return_dict=True)
            pooled = (pooled + other.pooler_output) / 2
        logits = self.classifier(pooled)
        return ImageClassifierOutput(
            loss=None if labels is None else self.loss_function(labels, logits, self.config),
            logits=logits,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
