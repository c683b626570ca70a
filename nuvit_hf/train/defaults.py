"""What the tasks' default recipes share: a fixed table of encoders, keyed by the images' size and the device."""

import math
from typing import NamedTuple

import torch

from nuvit_hf.train.hardware import fastest_precision, is_large
from nuvit_hf.train.recipe import Settings


class ImageRow(NamedTuple):
    """Settings for images of up to `max_side` pixels. A run sees about `examples_seen` images."""

    max_side: float
    image_size: int
    tokens_per_side: int
    width: int
    layers: int
    stem_size: int
    examples_seen: int
    max_epochs: int
    max_batch: int
    local_layers: int = 0


_SMALL = (
    ImageRow(47, 32, 4, 96, 2, 64, 500_000, 40, 128),
    ImageRow(math.inf, 64, 8, 64, 2, 32, 80_000, 100, 64, local_layers=1),
)
_LARGE = (
    ImageRow(47, 32, 8, 192, 6, 96, 4_000_000, 100, 512),
    ImageRow(95, 64, 8, 192, 6, 96, 4_000_000, 100, 512),
    ImageRow(math.inf, 128, 8, 192, 6, 96, 4_000_000, 100, 256),
)
_HEAD_WIDTH = 24
_MIN_STEPS, _ENOUGH_STEPS = 100, 1200


def encoder_settings(width: int, layers: int) -> Settings:
    """Return a small encoder's settings."""
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": next(n for n in range(max(1, width // _HEAD_WIDTH), 0, -1) if width % n == 0),
        "intermediate_size": 2 * width,
        "initializer_range": 0.05,
        "pooling": "mean",
    }


def schedule(count: int, examples_seen: int, max_epochs: int, max_batch: int, device: torch.device) -> Settings:
    """Return a schedule for `count` training examples. Small sets get small batches, to have enough steps."""
    epochs = min(round(examples_seen / count), max_epochs)
    batch_size = min(max_batch, 2 ** int(math.log2(max(16, count / 50, count * epochs / _ENOUGH_STEPS))))
    epochs = max(epochs, math.ceil(_MIN_STEPS / math.ceil(count / batch_size)))
    return {"epochs": epochs, "batch_size": batch_size, "precision": fastest_precision(device)}


def image_row(side: int, device: torch.device) -> ImageRow:
    """Return the table's row for images of this side, in pixels."""
    return next(row for row in (_LARGE if is_large(device) else _SMALL) if side <= row.max_side)


def image_model(row: ImageRow, chosen: Settings) -> Settings:
    """Return the settings of an encoder of images, built around those that are already `chosen`."""
    model: Settings = {
        "image_size": row.image_size,
        "num_channels": 1,
        "token_kind": "wave_packets",
        "full_turn": False,
    }
    model |= encoder_settings(chosen.get("hidden_size", row.width), row.layers) | chosen
    size = model["image_size"]
    sampled_side = max(
        8, size * model.get("max_frequency", 1)
    )  # the side of an image whose Nyquist frequency is the grid's edge
    if model["token_kind"] == "spectral":
        patch = chosen.get("patch_size", math.ceil(sampled_side / row.tokens_per_side)) or 1
        points = patch * math.ceil(sampled_side / patch)
        derived = {"patch_size": patch, "num_shells": points, "num_angles": points}
        derived["representation"] = "log_amplitude_phase"
    else:
        fitting = [patch for patch in range(2, size + 1) if size % patch == 0]
        derived = {"patch_size": min(fitting, key=lambda n: abs(math.log(n * row.tokens_per_side / size)), default=1)}
    if model["token_kind"] == "wave_packets":
        shells, angles = (
            math.ceil(sampled_side * 0.75),
            math.ceil(sampled_side * 1.5) * (2 if model["full_turn"] else 1),
        )
        derived |= {"num_shells": angles if model.get("grid_kind") == "cartesian" else shells, "num_angles": angles}
        derived |= {"num_scales": max(1, round(math.log2(sampled_side / 8))), "stem_size": row.stem_size}
        derived |= {"num_cell_layers": row.local_layers, "num_token_layers": row.local_layers}
    return model | derived
