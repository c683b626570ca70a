"""The studies' outside baseline: transformers' ResNet, as a classifier and as a reconstruction's encoder."""

from typing import Any

import torch
from transformers import ResNetConfig, ResNetForImageClassification, ResNetModel
from transformers.models.resnet.modeling_resnet import ResNetConvLayer

from nuvit_hf.models.configuration_nuvit import NUViTConfig


class ResNetEncoder(ResNetModel):
    """Has one block for each of the `widths`, and a stem that halves the side, where ImageNet's quarters it."""

    def __init__(self, widths: list[int]) -> None:
        settings = {"embedding_size": widths[0], "hidden_sizes": widths, "depths": [1] * len(widths)}
        super().__init__(ResNetConfig(num_channels=1, layer_type="basic", **settings))
        self.embedder = ResNetConvLayer(1, widths[0], stride=2)

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> Any:
        """Give `(B, 1, H, W)` images a `(B, widths[-1])` `pooler_output`."""
        # These strides mark one channel as channels-last, which convolves fastest.
        outputs = super().forward(pixel_values[:, 0, :, :, None].permute(0, 3, 1, 2))
        outputs.pooler_output = outputs.pooler_output.flatten(1)
        return outputs


class ResNetClassifier(ResNetForImageClassification):
    """Has the classes of a NUViT with the config `like`, and averages over a mirror image if that does."""

    def __init__(self, widths: list[int], like: NUViTConfig) -> None:
        super().__init__(ResNetConfig(hidden_sizes=widths, depths=[1] * len(widths), num_labels=like.num_labels))
        self.resnet, self.averages_mirror = ResNetEncoder(widths), like.averages_mirror

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> Any:
        outputs = super().forward(pixel_values)
        if self.averages_mirror and not self.training:
            outputs.logits = (outputs.logits + super().forward(pixel_values.flip(-1)).logits) / 2
        return outputs
