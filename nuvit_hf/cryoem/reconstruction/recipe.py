"""A reconstruction's recipe, its defaults, and what it will cost."""

import math

import torch
from pydantic import Field

from nuvit_hf.models.configuration_nuvit import TOKENIZERS, NUViTConfig
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.defaults import encoder_settings, image_model, image_row, schedule
from nuvit_hf.train.hardware import is_large
from nuvit_hf.train.recipe import RECONSTRUCTION_SETTINGS, Recipe, Section, Settings, SplitOptions, ignored
from nuvit_hf.train.settings_files import SettingsSource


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

    def refuse_ignored(self, config: NUViTConfig, origin: SettingsSource) -> None:
        """Stop at a setting that would make no difference to a reconstruction with this model."""
        self.refuse_unused(config, origin, RECONSTRUCTION_SETTINGS)
        for name in ("label_smoothing", "class_balance"):
            if getattr(self.training, name):
                raise ignored(origin, f"training.{name}", "a reconstruction has no classes")


def reconstruction_defaults(
    box: int, pixel_size: float, count: int, device: torch.device, chosen: Settings, many_species: bool
) -> Settings:
    """Return the recipe for `count` training particles. Training sees them at about 12 Å a pixel."""
    training_box = min(box, max(32, min(even_size(box * pixel_size / 12), 64 if is_large(device) else 48)))
    model: Settings = {"token_kind": "slices", "image_size": training_box, "num_volumes": 12, "latent_size": 6}
    model |= encoder_settings(chosen.get("hidden_size", 96 if many_species else 48), 1 if many_species else 2) | {
        "pooling": "cls"
    }
    maps = {}
    if many_species:
        model |= {"num_volumes": 56, "latent_size": 20, "decoder_size": 256}
        maps = {"num_prototypes": 200, "num_changes": 64}
    if not TOKENIZERS[chosen.get("token_kind", "slices")].needs_poses:
        model = image_model(image_row((model | chosen)["image_size"], device), model | chosen)
    training = schedule(count, 200_000 if many_species else 150_000, 20, 256, device)
    training |= {"precision": "float32", "learning_rate": 0.01 if many_species else 0.012}
    return {"data": {"many_species": many_species}, "model": model, "training": training, "maps": maps}


def reconstruction_needs(count: int, box: int, config: NUViTConfig, maps: MapOptions) -> tuple[float, float]:
    """Return the gigabytes of memory, for each process, and of disk that `count` particles need at this box."""
    change_box = max(config.image_size, min(maps.box_size, box))
    cropped = 12 * count * math.pi / 8 * config.image_size**2
    memory = max(100 * box**3, 55 * maps.num_changes * change_box**3) + cropped
    return 1.2 + memory / 1e9, (cropped + 100 * box**3) / 1e9
