"""What a run will cost, from its sizes. The rates were measured on one core of an AMD EPYC with AVX2."""

import math

from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.train.recipe import ReconstructionRecipe


def reconstruction_cost(
    count: int, stored_box: int, box: int, config: NUViTConfig, recipe: ReconstructionRecipe
) -> tuple[float, float]:
    """Return rough minutes and gigabytes for `count` particles that are stored at one box and mapped at another."""
    change_box, changes = max(config.image_size, min(recipe.maps.box_size, box)), recipe.maps.num_changes
    points, change_points, band_points = (math.pi / 8 * size**2 for size in (box, change_box, config.image_size))
    weights = 8 * config.num_hidden_layers * config.hidden_size**2
    tokens = 1 + config.num_rings * config.num_wedges if config.token_kind == "slices" else 64
    step = band_points * (400 + 35 * config.num_volumes) + 0.5 * tokens * weights
    if config.decoder_kind == "coordinates":
        step += 0.2 * band_points * config.num_decoder_layers * config.decoder_size**2
    nanoseconds = 30 * stored_box**2 + 250 * points + (150 + changes * change_box / 3.3) * change_points
    nanoseconds += (recipe.training.epochs + 1) * step
    memory = max(100 * box**3, 55 * changes * change_box**3) + 12 * count * band_points
    analysis_seconds = 10 + 3e-6 * box**3 + 3e-5 * count
    return (20 + count * nanoseconds / 1e9 + analysis_seconds) / 60, 1.2 + memory / 1e9
