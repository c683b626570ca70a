"""The local layers that turn maps of wave packets into tokens. Every token has 2 × 2 cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.functional import batch_norm, gelu, max_pool2d

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig


def packet_projection(features: int, width: int, step: int, bias: bool) -> nn.Conv2d:
    """Return a map from packets to places that are `step` packets apart. Each also sees the packets just outside it."""
    return nn.Conv2d(features, width, step + 2 * (step > 1), step, int(step > 1), bias=bias)


class GroupedBatchNorm(nn.BatchNorm2d):
    """Batch norm over consecutive groups of images, so that a batch gives the same whole as cut between its groups.

    A frozen one, as under LoRA, keeps its statistics too: an adapter would not save new ones.
    """

    def __init__(self, width: int, group_size: int) -> None:
        super().__init__(width)
        self.group_size = group_size

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.weight.requires_grad):
            return self._by_running_statistics(values)
        groups = [
            nn.BatchNorm2d.forward(self, group)
            if group.numel() > group.shape[1]
            else self._by_running_statistics(group)
            for group in values.split(self.group_size)
        ]
        return groups[0] if len(groups) == 1 else torch.cat(groups)

    def _by_running_statistics(self, values: torch.Tensor) -> torch.Tensor:
        return batch_norm(values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class NormalisedSum(nn.Module):
    """Convolve each of some `(B, features, rows, columns)` maps to one shape, add them, normalise, and apply GELU."""

    def __init__(self, convolutions: Sequence[nn.Conv2d], group_size: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(convolutions)
        self.norm = GroupedBatchNorm(convolutions[0].out_channels, group_size)

    def forward(self, *maps: torch.Tensor) -> torch.Tensor:
        first, *rest = (convolve(values) for convolve, values in zip(self.convolutions, maps, strict=True))
        return gelu(self.norm(sum(rest, first)))


class Stage(nn.Module):
    """One resolution of a pyramid. It takes in the stage before and some scales of packets, then mixes neighbours."""

    def __init__(self, entries: Sequence[nn.Conv2d], depth: int, group_size: int) -> None:
        super().__init__()
        width = entries[0].out_channels
        self.entry = NormalisedSum(entries, group_size)
        self.layers = nn.ModuleList(
            NormalisedSum([nn.Conv2d(width, width, 3, padding=1, bias=False)], group_size) for _ in range(depth)
        )

    def forward(self, *maps: torch.Tensor) -> torch.Tensor:
        values = self.entry(*maps)
        for layer in self.layers:
            values = values + layer(values)
        return values


class Pyramid(nn.Module):
    """Stages on half cells (with a `fine_stem_size`), cells and tokens. A scale enters at the first that it fills.

    Args:
        features, steps: For each scale, finest first, the features of its map and its packets across a cell.
    """

    def __init__(self, config: NUViTConfig, features: Sequence[int], steps: Sequence[int]) -> None:
        super().__init__()
        is_fine = [config.fine_stem_size > 0 and step % 2 == 0 for step in steps]
        self.scales = [[scale for scale, fine in enumerate(is_fine) if fine == wanted] for wanted in (True, False)] + [
            []
        ]
        shapes = [
            (config.fine_stem_size, config.num_fine_layers, 2),
            (config.stem_size, config.num_cell_layers, 1),
            (config.hidden_size, config.num_token_layers, 1),
        ]
        if not any(is_fine):
            del self.scales[0], shapes[0]
        self.stages, before = nn.ModuleList(), 0
        for scales, (width, depth, places) in zip(self.scales, shapes, strict=True):
            entries = [nn.Conv2d(before, width, 3, padding=1, bias=False)] if before else []
            for scale in scales:
                if scale == 0 and steps[0] == places:  # the first layer of all must see its neighbours
                    entries.append(nn.Conv2d(features[0], width, 3, padding=1, bias=False))
                else:
                    entries.append(packet_projection(features[scale], width, steps[scale] // places, bias=False))
            self.stages.append(Stage(entries, depth, config.norm_group_size))
            before = width

    def forward(self, maps: Sequence[torch.Tensor]) -> torch.Tensor:
        """Map one `(B, features, side, side)` map for each scale to `(B, hidden, tokens, tokens)`."""
        values = self.stages[0](*(maps[scale] for scale in self.scales[0]))
        for index in range(1, len(self.stages)):
            values = self.stages[index](max_pool2d(values, 2), *(maps[scale] for scale in self.scales[index]))
        return values


class LocalLayer(nn.Module):
    """A pre-norm residual layer that mixes each place of a `(B, width, side, side)` map with its neighbours."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(width, eps=eps)
        self.convolution = nn.Conv2d(width, width, 3, padding=1, bias=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        normalised = self.layernorm(values.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return values + self.convolution(gelu(normalised))
