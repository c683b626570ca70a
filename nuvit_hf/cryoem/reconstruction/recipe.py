"""A reconstruction's recipe, its defaults, and what it will cost."""

import math

import torch
from pydantic import Field

from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.defaults import encoder_settings, image_defaults, schedule
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.recipe import Recipe, Section, Settings, SplitOptions


class ParticleOptions(SplitOptions):
    """`many_species` chooses defaults for a mixture of unrelated molecules. If None, the check of the poses decides."""

    check_poses: bool = True
    many_species: bool | None = None


class MapOptions(Section):
    """The states' maps are the consensus plus at most `num_changes` changes, on a box of at most `box_size`.

    With `num_prototypes`, that many discrete states are fitted first, and place the particles among the latents.
    """

    num_prototypes: int = Field(default=0, ge=0, le=2048)
    num_changes: int = Field(default=24, ge=1, le=256)
    box_size: int = Field(default=128, ge=16, le=512, multiple_of=2)


class ReconstructionRecipe(Recipe):
    data: ParticleOptions = ParticleOptions()
    maps: MapOptions = MapOptions()


def reconstruction_defaults(
    box: int, pixel_size: float, count: int, device: torch.device, chosen: Settings, many_species: bool
) -> Settings:
    """Return the recipe for `count` training particles. Training sees them at about 12 Å a pixel."""
    band = min(box, max(32, min(even_size(box * pixel_size / 12), 48 if device.type == "cpu" else 64)))
    model: Settings = {"token_kind": "slices", "image_size": band, "num_volumes": 12, "latent_size": 6}
    model |= encoder_settings(chosen.get("hidden_size", 96 if many_species else 48), 1 if many_species else 2) | {
        "pooling": "cls"
    }
    maps = {}
    if many_species:
        model |= {"num_volumes": 56, "latent_size": 20, "decoder_size": 256}
        maps = {"num_prototypes": 200, "num_changes": 64}
    if chosen.get("token_kind", "slices") != "slices":
        survey = Survey("particles", band, 1, "as_stored", False)
        model = image_defaults(survey, count, device, model | chosen)["model"]
    training = schedule(count, 200_000 if many_species else 150_000, 20, 256, device)
    training |= {"precision": "float32", "learning_rate": 0.01 if many_species else 0.012}
    return {"data": {"many_species": many_species}, "model": model, "training": training, "maps": maps}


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
