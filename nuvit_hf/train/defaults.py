"""What the tasks' default recipes share: a fixed table of encoders, keyed by the images' size and the device."""

import math
from typing import NamedTuple

import torch

from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.train.hardware import fastest_precision, is_large
from nuvit_hf.train.recipe import Settings


class ImageRow(NamedTuple):
    """Settings for images of up to `max_side` pixels. A run sees about `examples_seen` images.

    `width` and `layers` are those of a transformer on patches, and `pyramid` has the settings for wave packets.
    """

    max_side: float
    image_size: int
    tokens_per_side: int
    width: int
    layers: int
    examples_seen: int
    max_epochs: int
    max_batch: int
    pyramid: Settings


def _pyramid(widths: tuple[int, int, int], depths: tuple[int, int, int], orientations: int = 6) -> Settings:
    """Name the widths on half cells, cells and tokens, and the layers on cells, on tokens and with attention."""
    names = ("fine_stem_size", "stem_size", "hidden_size", "num_cell_layers", "num_token_layers", "num_hidden_layers")
    return dict(zip(names, (*widths, *depths), strict=True)) | {"num_orientations": orientations}


# Within a CPU's few minutes, time spent on attention behind the pyramid is better spent on more images.
_SMALL = (
    ImageRow(47, 32, 4, 96, 2, 700_000, 40, 128, _pyramid((0, 64, 128), (2, 1, 0))),
    ImageRow(math.inf, 64, 8, 64, 2, 80_000, 100, 64, _pyramid((16, 32, 128), (1, 1, 0), orientations=4)),
)
_LARGE_PYRAMID = _pyramid((64, 128, 192), (2, 2, 2))
_LARGE = (
    ImageRow(47, 32, 4, 192, 6, 4_000_000, 100, 512, _LARGE_PYRAMID),
    ImageRow(95, 64, 8, 192, 6, 4_000_000, 100, 512, _LARGE_PYRAMID),
    ImageRow(math.inf, 128, 8, 192, 6, 4_000_000, 100, 256, _LARGE_PYRAMID),
)
_WHOLE_STEM = {"num_scales", "stem_size", "num_cell_layers", "num_token_layers"}
_OBJECT_RINGS = 16  # to which a grid for one object is cut; noise swamps a particle's finer detail
_HEAD_WIDTH = 24
_MIN_STEPS, _ENOUGH_STEPS = 100, 1200


def encoder_settings(width: int, layers: int) -> Settings:
    """Return a small encoder's settings."""
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": next(
            n for n in range(max(1, width // _HEAD_WIDTH), 0, -1) if width % (2 * n) == 0 or n == 1
        ),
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


def _spoke_model(model: Settings, chosen: Settings) -> Settings:
    """Return the settings of spoke tokens for the `model`'s images, around those that are already `chosen`."""
    stem, size = chosen.get("spoke_stem", "both"), model["image_size"]
    is_object = stem == "object"
    reach = chosen.get("max_frequency", min(1.0, round(2 * _OBJECT_RINGS / size, 2)) if is_object else 0.9)
    spokes = chosen.get("num_spokes", 16 if is_object or (stem == "peaks" and not model["full_turn"]) else 32)
    step = max(1, spokes) * (2 if stem == "peaks" and not model["full_turn"] else 1)
    angles = step * math.ceil(size * reach / (1.1 if is_object else 0.9) / step) * (2 if model["full_turn"] else 1)
    settings = encoder_settings(chosen.get("hidden_size", 96), 1 if is_object else 2)
    settings |= {"spoke_stem": stem, "num_spokes": spokes, "max_frequency": reach, "num_angles": angles}
    settings["num_shells"] = math.ceil(size * reach / (2 if is_object else 1.8))
    if stem != "peaks":
        harmonics = max(2, min(12, round(0.4 * size * reach)))
        settings |= {"stem_size": 256, "num_harmonics": harmonics, "num_token_layers": int(is_object)}
    return settings


def image_model(row: ImageRow, chosen: Settings) -> Settings:
    """Return the settings of an encoder of images, built around those that are already `chosen`."""
    model: Settings = {
        "image_size": row.image_size,
        "num_channels": 1,
        "token_kind": "wave_packets",
        "full_turn": False,
    }
    model |= chosen
    if model["token_kind"] == "spokes":
        return model | _spoke_model(model, chosen) | chosen
    own: Settings = {"hidden_size": row.width}
    if model["token_kind"] == "wave_packets":
        # A run's recipe.yaml spells out the whole stem. One that names no kind is a flat stem's, and must repeat it.
        kind = chosen.get("stem_kind", NUViTConfig.stem_kind if _WHOLE_STEM.issubset(chosen) else "pyramid")
        flat = {name: row.pyramid[name] for name in ("stem_size", "num_cell_layers", "num_token_layers")}
        own = (row.pyramid if kind == "pyramid" else own | flat) | {"stem_kind": kind}
        if chosen.get("pooling") == "cls":  # which sees the tokens only through attention
            own["num_hidden_layers"] = row.layers
    model |= encoder_settings((own | chosen)["hidden_size"], row.layers) | own | chosen
    size = model["image_size"]
    sampled_side = max(8, size * model.get("max_frequency", 1))  # of an image whose Nyquist is the grid's edge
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
        derived |= {"num_scales": max(1, round(math.log2(sampled_side / 8)))}
    return model | derived | chosen
