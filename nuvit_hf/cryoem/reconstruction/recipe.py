"""A reconstruction's recipe, its defaults, and what it will cost."""

import math

import torch
from pydantic import Field

from nuvit_hf.cryoem.consensus import backprojection_grid
from nuvit_hf.cryoem.finished_maps import memory_needed
from nuvit_hf.models.configuration_nuvit import TOKENIZERS, NUViTConfig
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.defaults import encoder_settings, image_model, image_row, schedule
from nuvit_hf.train.hardware import is_large
from nuvit_hf.train.recipe import RECONSTRUCTION_SETTINGS, Recipe, Section, Settings, SplitOptions, ignored
from nuvit_hf.train.resources import Needs
from nuvit_hf.train.settings_files import SettingsSource

CLUSTERS, FRAMES = 10, 12  # an analysis's defaults
EXTRA_ROUNDS = 2  # unless the epochs are given
_WARM = 56_000  # particles seen in a round, by a model that starts from the axes of change
_LONG_PASS = 1e8  # pixels. A pass over fewer ends before its sums are saved


class ParticleOptions(SplitOptions):
    """`many_species` chooses defaults for a mixture of unrelated molecules. If None, the check of the poses decides."""

    check_poses: bool = True
    many_species: bool | None = None


class MapOptions(Section):
    """The states' maps are the consensus plus at most `num_changes` changes, on a box of at most `box_size`.

    With `num_prototypes`, that many discrete states are fitted first, and place the particles among the latents.
    If it is None, only a continuous motion gets them, and only if they can lie far closer together than the noise.
    """

    num_prototypes: int | None = Field(default=None, ge=0, le=2048)
    num_changes: int = Field(default=24, ge=1, le=256)
    box_size: int = Field(default=128, ge=16, le=512, multiple_of=2)


class ReconstructionRecipe(Recipe):
    """With `guide_volumes`, the decoder's volumes also learn by probabilistic PCA, which needs no encoder.

    Without it, an encoder that sees no poses and a decoder that knows no states may each wait for the other.
    While the validation loss still falls, training is repeated from where it ended, up to `extra_rounds` times.
    """

    extra_rounds: int = Field(default=0, ge=0, le=100)
    guide_volumes: bool = False
    data: ParticleOptions = ParticleOptions()
    maps: MapOptions = MapOptions()

    def refuse_ignored(self, config: NUViTConfig, origin: SettingsSource) -> None:
        """Stop at a setting that would make no difference to a reconstruction with this model."""
        self.refuse_unused(config, origin, RECONSTRUCTION_SETTINGS)
        if self.guide_volumes and config.decoder_kind != "grid":
            raise ignored(origin, "guide_volumes", "the coordinate decoder has no volumes")
        for name in ("label_smoothing", "class_balance"):
            if getattr(self.training, name):
                raise ignored(origin, f"training.{name}", "a reconstruction has no classes")


def reconstruction_defaults(
    box: int, pixel_size: float, count: int, device: torch.device, chosen: Settings, many_species: bool
) -> Settings:
    """Return the recipe for `count` training particles. Training sees them at about 12 Å a pixel."""
    training_box = min(box, max(32, min(even_size(box * pixel_size / 12), 64 if is_large(device) else 48)))
    model: Settings = {"token_kind": "slices", "image_size": training_box, "num_volumes": 12, "latent_size": 6}
    model |= encoder_settings(chosen.get("hidden_size", 96 if many_species else 48), 1) | {"pooling": "cls"}
    maps = {}
    if many_species:
        model |= {"num_volumes": 56, "latent_size": 20, "decoder_size": 256}
        maps = {"num_prototypes": 200, "num_changes": 64}
    if not (is_warm := TOKENIZERS[chosen.get("token_kind", "slices")].needs_poses):
        if chosen["token_kind"] == "spokes":
            model = {name: model[name] for name in ("image_size", *RECONSTRUCTION_SETTINGS) if name in model}
            model["spoke_stem"] = "object"
        model = image_model(image_row((model | chosen)["image_size"], device), model | chosen)
    if has_spokes := model["token_kind"] == "spokes":  # without poses there is far more to learn
        training = schedule(count, 600_000, 40, 128, device)
    else:
        training = schedule(count, 200_000 if many_species else _WARM if is_warm else 150_000, 20, 256, device)
    training |= {
        "precision": "float32",
        "learning_rate": 0.002 if has_spokes else 0.01 if many_species else 0.018 if is_warm else 0.012,
    }
    recipe = {"data": {"many_species": many_species}, "model": model, "training": training, "maps": maps}
    return recipe | {"guide_volumes": has_spokes and model.get("decoder_kind", "grid") == "grid"}


def analysis_needs(
    count: int, full_box: int, box: int, frame_box: int, clusters: int, frames: int, backprojects: bool
) -> Needs:
    """Return what it takes to analyse a run at `full_box` into maps of `box` and three trajectories of `frame_box`."""
    maps = 4 * ((clusters * (1 + 3 * backprojects) + 2) * box**3 + 3 * frames * frame_box**3)
    memory = max(1.0 + 62 * full_box**3 / 1e9, backprojects * (memory_needed(box) + 22 * full_box**3 / 1e9))
    return Needs(memory + 300 * count / 1e9, 0.03 + (maps + 400 * count) / 1e9)


def reconstruction_needs(count: int, box: int, config: NUViTConfig, maps: MapOptions, analysis: bool) -> Needs:
    """Return what `count` particles need at this box: the memory of each process, and the run folder at its largest."""
    change_box = max(config.image_size, min(maps.box_size, box))
    cropped, changes = 12 * count * math.pi / 8 * config.image_size**2, maps.num_changes * change_box**3
    grid = backprojection_grid(box)
    cropped_twice = cropped * (1 + min(1, 100_000 / count))  # the test of variability copies so many
    memory = max(70 * box**3 + 42 * grid**3, 35 * box**3 + 55 * changes) + cropped_twice

    def saved(sums: float, size: int) -> float:
        return 2 * sums if count * size**2 > _LONG_PASS else 0  # a new save is written before the last is removed

    sums = 12 * grid**3
    checkpoints = cropped_twice + max(sums, saved(sums, box)) + 8 * box**3 + saved(40 * changes, change_box)
    results = 19 * box**3 + 2 * changes + 200 * count
    later = analysis_needs(count, box, box, change_box, CLUSTERS, FRAMES, True).disk if analysis else 0
    return Needs(1.2 + memory / 1e9, results / 1e9 + max(0.03 + checkpoints / 1e9, later), cropped / 1e9)
