"""The default recipes: a fixed table, keyed by the data and the device."""

import math
from typing import NamedTuple

import torch

from nuvit_hf.train.examples import Survey
from nuvit_hf.train.hardware import fastest_precision
from nuvit_hf.train.recipe import Settings


class _Row(NamedTuple):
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


_CPU = (
    _Row(47, 32, 4, 96, 2, 64, 500_000, 40, 128),
    _Row(math.inf, 64, 8, 64, 2, 32, 80_000, 100, 64, local_layers=1),
)
_GPU = (
    _Row(47, 32, 8, 192, 6, 96, 4_000_000, 100, 512),
    _Row(95, 64, 8, 192, 6, 96, 4_000_000, 100, 512),
    _Row(math.inf, 128, 8, 192, 6, 96, 4_000_000, 100, 256),
)
_HEAD_WIDTH = 24
_MIN_STEPS, _ENOUGH_STEPS = 100, 1200
# For images of 64 pixels or more that are seen this many times, and would otherwise be learned by heart.
_MANY_EPOCHS = 30
_DISTORTIONS = {"shift": 1 / 8, "tilt": 20, "zoom": 0.2, "mirror": 0.35, "contrast": 0.3}
_CALM_FRACTION, _CALM_STEPS = 0.15, 200  # whichever is longer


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


def image_defaults(survey: Survey, count: int, device: torch.device, chosen: Settings) -> Settings:
    """Return the recipe for `count` training images, built around the model settings that are already `chosen`."""
    side, slices = chosen.get("image_size", survey.side), survey.num_slices
    row = next(row for row in (_CPU if device.type == "cpu" else _GPU) if side <= row.max_side)
    model: Settings = {
        "image_size": row.image_size,
        "num_channels": survey.num_channels,
        "token_kind": "wave_packets",
        "full_turn": survey.is_complex,
    }
    model |= encoder_settings(chosen.get("hidden_size", row.width), row.layers) | chosen
    size = model["image_size"]
    band = max(8, size * model.get("max_frequency", 1))  # the side of an image that just holds the sampled band
    if model["token_kind"] == "spectral":
        patch = chosen.get("patch_size", math.ceil(band / row.tokens_per_side)) or 1
        points = patch * math.ceil(band / patch)
        derived = {"patch_size": patch, "num_shells": points, "num_angles": points}
        derived["representation"] = "log_amplitude_phase"
    else:
        fitting = [patch for patch in range(2, size + 1) if size % patch == 0]
        derived = {"patch_size": min(fitting, key=lambda n: abs(math.log(n * row.tokens_per_side / size)), default=1)}
    if model["token_kind"] == "wave_packets":
        shells, angles = math.ceil(band * 0.75), math.ceil(band * 1.5) * (2 if model["full_turn"] else 1)
        derived |= {"num_shells": angles if model.get("grid_kind") == "cartesian" else shells, "num_angles": angles}
        derived |= {"num_scales": max(1, round(math.log2(band / 8))), "stem_size": row.stem_size}
        derived |= {"num_cell_layers": row.local_layers, "num_token_layers": row.local_layers}
    training = schedule(count, row.examples_seen // slices, row.max_epochs, max(4, row.max_batch // slices), device)
    training |= {"label_smoothing": 0.1, "class_balance": 1.0}
    # Never `flip`: it would erase any class that differs from another by its handedness.
    augmentation: Settings = {"shift": 1 / 16}
    if row.image_size >= 64 and training["epochs"] >= _MANY_EPOCHS and model["token_kind"] != "spectral":
        steps = training["epochs"] * math.ceil(count / training["batch_size"])
        augmentation = _DISTORTIONS | {"calm_fraction": round(min(1, max(_CALM_FRACTION, _CALM_STEPS / steps)), 2)}
        training["weight_decay"] = 0.2
    data = {"value_scale": survey.value_scale}
    return {"data": data, "model": model | derived, "augmentation": augmentation, "training": training}
