"""A classifier's recipe, and its defaults."""

from typing import Literal

import torch
from pydantic import Field

from nuvit_hf.classify.augmentation import Augmentation
from nuvit_hf.models.configuration_nuvit import TOKENIZERS, NUViTConfig
from nuvit_hf.models.pattern_views import view_shape
from nuvit_hf.models.tokens_patterns import PATTERN_SETTINGS
from nuvit_hf.train.defaults import encoder_settings, image_model, image_row, schedule
from nuvit_hf.train.examples import Survey, TaskName
from nuvit_hf.train.hardware import is_large
from nuvit_hf.train.recipe import Recipe, Settings, SplitOptions, ignored
from nuvit_hf.train.settings_files import SettingsSource

MANY_EPOCHS = 30  # images that are seen this often would be learned by heart
_FINEST_PEAKS = 128  # the largest side at which spoke tokens are tried. A lattice's peaks do not survive much resizing
# For each spoke stem: its learning rate, and the factor on the examples that wave packets would see.
_SPOKE_SCHEDULES = {"peaks": (0.015, 0.6), "both": (0.015, 0.6), "object": (0.012, 3)}
_OBLONG, _MOST_TILES, _FINER_SIZES = 2.5, 32, (96, 128, 192, 256)
_PARTICLES_SEEN = 1_500_000
_LEAVES_TOKENS_OPEN = {"image_size", "num_channels", "full_turn", "resampling", "diffraction"}
_NOT_FOR_PATTERNS = {"shift", "turn", "tilt", "zoom", "erase", "mri"}
_PATTERNS_SEEN = 50_000
_CHOSEN_CHANGES = {"flip", "average_flips", "turn", "mirror", "tilt", "zoom", "contrast", "calm_fraction"}


class DataOptions(SplitOptions):
    """How labelled data is read. Whatever is None is found from the data.

    With `refit`, training goes on for half as many epochs again with the validation split added, once that is scored.
    `centre_by_shifts` and `flip_phases` correct particles for a model that takes no poses, by their shifts and CTFs.
    With `local_phase`, k-space and complex images keep the phase that is not smooth. `tiles` cuts each picture along
    its longer side, and the model takes the mean over the pieces. `folds` cross-validates on all of the data.
    """

    task: TaskName | None = None
    folds: int | None = Field(default=None, ge=2, le=100)
    tiles: int = Field(default=1, ge=1, le=64)
    label_column: str | None = None
    group_by: str | None = None
    refit: bool | None = None
    value_scale: Literal["8_bit", "as_stored", "bright_level", "standardised", "log_counts"] | None = None
    local_phase: bool | None = None
    centre_by_shifts: bool | None = None
    flip_phases: bool | None = None
    num_slices: int = Field(default=16, ge=1, le=1024)
    slice_plane: Literal["axial", "coronal", "sagittal"] | None = None
    field_of_view_mm: float | None = Field(default=None, gt=0, le=2000)


class ClassificationRecipe(Recipe):
    """With `trials`, short runs choose the tokens and the augmentation, as far as the recipe leaves them open.

    With `calibrate`, the logits are divided by the temperature that suits the validation split.
    """

    trials: bool = False
    calibrate: bool = False
    data: DataOptions = DataOptions()
    augmentation: Augmentation = Augmentation()

    @property
    def leaves_tokens_open(self) -> bool:
        """Whether the settings that were given would suit any kind of token."""
        return set(self.model) <= _LEAVES_TOKENS_OPEN

    @property
    def leaves_augmentation_open(self) -> bool:
        """Whether none of the changes that trials choose was given."""
        return _CHOSEN_CHANGES.isdisjoint(self.augmentation.model_fields_set)

    def refuse_ignored(self, config: NUViTConfig, survey: Survey, origin: SettingsSource) -> None:
        """Stop at a setting that would make no difference to this model or on this data."""
        self.refuse_unused(config, origin)
        if config.tokens.needs_poses and (changed := self.augmentation.model_dump(exclude_defaults=True)):
            raise ignored(origin, f"augmentation.{next(iter(changed))}", "particles with poses are not augmented")
        scales = (None, "as_stored") if config.tokens.needs_poses else (None, "as_stored", "standardised")
        if survey.is_particles and self.data.value_scale not in scales:
            raise ignored(origin, "data.value_scale", "particles are scaled by their noise")
        for name in ("centre_by_shifts", "flip_phases"):
            if getattr(self.data, name) is not None and (config.tokens.needs_poses or not survey.is_particles):
                raise ignored(origin, f"data.{name}", "it is for particles, and a model that takes no poses")
        if self.data.tiles > 1 and survey.kind != "images":
            raise ignored(origin, "data.tiles", "it is for pictures")
        if self.data.local_phase and not survey.has_phase:
            raise ignored(origin, "data.local_phase", "this data is not all k-space or gray complex images")
        if survey.kind == "patterns":
            changes = self.augmentation.model_dump(include=_NOT_FOR_PATTERNS, exclude_defaults=True)
            names = [f"augmentation.{name}" for name in changes]
            if "image_size" in self.model and "num_shells" not in self.model:
                names.append("model.image_size")
            for name in names:
                raise ignored(origin, name, "a diffraction pattern is read on a grid of num_shells × num_angles")
        if survey.is_particles and self.trials:
            raise ignored(origin, "trials", "particles have no up, so there is nothing to choose")


def spoke_candidates(survey: Survey, default_size: int) -> dict[str, Settings]:
    """Return, by name, the model settings that trials compare with wave packets of `default_size`."""
    if survey.kind == "patterns":
        return {"spokes with a fixed direction": {"fixed_direction": True}}
    size = max(default_size, min(survey.side // 32 * 32, _FINEST_PEAKS)) if survey.kind == "images" else default_size
    return {
        "spokes of peaks": {"token_kind": "spokes", "spoke_stem": "peaks", "image_size": size},
        "spokes of an object": {"token_kind": "spokes", "spoke_stem": "object", "find_centre": True},
    }


def finer_reading(survey: Survey, first: ClassificationRecipe) -> tuple[str, Settings] | None:
    """Return a name and the settings of a reading that keeps what the `first` recipe's resizing loses, if much.

    A run then sees fewer pictures, so that it takes at most about twice as long.
    """
    size, tiles = first.model["image_size"], min(round(survey.aspect), _MOST_TILES)
    if survey.kind != "images" or survey.is_complex:
        return None
    if survey.aspect >= _OBLONG and survey.side * survey.aspect**0.5 > 2 * size:
        return f"in {tiles} tiles", {"data": {"tiles": tiles}}
    finer = next((x for x in _FINER_SIZES if x >= survey.detail_side), _FINER_SIZES[-1])
    if survey.detail_side <= 1.25 * size or finer <= size:
        return None
    epochs = max(1, round(first.training.epochs * min(1, 2 * (size / finer) ** 2)))
    return f"at {finer} pixels", {"model": {"image_size": finer}, "training": {"epochs": epochs}}


def image_defaults(
    survey: Survey, count: int, device: torch.device, chosen: Settings, epochs: float | None = None
) -> Settings:
    """Return the recipe for `count` training images, around the `chosen` model settings and any `epochs`."""
    row, slices = image_row(chosen.get("image_size", survey.side), device), survey.num_slices
    model = image_model(row, {"num_channels": survey.num_channels, "full_turn": survey.is_complex} | chosen)
    rate, factor = _SPOKE_SCHEDULES[model["spoke_stem"]] if model["token_kind"] == "spokes" else (None, 1)
    seen = round(row.examples_seen * factor) // slices
    training = schedule(count, seen, row.max_epochs, max(4, row.max_batch // slices), device)
    training |= {"label_smoothing": 0.1, "class_balance": 1.0}
    if row.image_size >= 64 and (epochs or training["epochs"]) >= MANY_EPOCHS and model["token_kind"] != "spectral":
        training["weight_decay"] = 0.2
        if model.get("stem_kind") == "pyramid":
            training["learning_rate"] = 0.003
    if rate:
        training |= {"learning_rate": rate, "weight_decay": 0.2}
    # Only a small shift. Mirroring, tilt, zoom and contrast can each erase a class, so trials decide on those.
    augmentation = {"shift": 0 if model.get("spoke_stem") == "peaks" else 1 / 16}  # amplitudes ignore a shift
    data = {"value_scale": survey.value_scale}
    return {"data": data, "model": model, "augmentation": augmentation, "training": training}


def _particle_image_defaults(
    survey: Survey, count: int, device: torch.device, chosen: Settings, epochs: float | None
) -> Settings:
    """Return the recipe for particles whose poses are unknown or unused."""
    model = {"token_kind": "spokes", "resampling": "fourier", "image_size": min(survey.side, 64)}
    has_spokes = (model | chosen)["token_kind"] == "spokes"
    if has_spokes:
        model |= {"spoke_stem": "object", "find_centre": not survey.has_shifts}
    recipe = image_defaults(survey, count, device, model | chosen, epochs)
    # A particle turned or mirrored is another view of the same molecule.
    if not has_spokes:
        return recipe | {"augmentation": {"shift": 1 / 32, "turn": True}}
    recipe["data"] = {
        "value_scale": "standardised",
        "centre_by_shifts": survey.has_shifts,
        "flip_phases": survey.has_ctf,
    }
    recipe["training"] |= schedule(count, _PARTICLES_SEEN * (4 if is_large(device) else 1), 60, 256, device)
    recipe["training"] |= {"label_smoothing": 0.0, "weight_decay": 0.25}
    return recipe | {"augmentation": {"flip": True, "average_flips": True, "noise": 0.4}}


def _pattern_defaults(survey: Survey, count: int, device: torch.device, chosen: Settings) -> Settings:
    """Return the recipe for diffraction patterns."""
    shells, angles = view_shape(survey.side, 192 if is_large(device) else 96)
    model = encoder_settings(chosen.get("hidden_size", 96), 2) | PATTERN_SETTINGS | {"diffraction": True}
    model |= {
        "image_size": 2 * chosen.get("num_shells", shells),
        "num_shells": shells,
        "num_angles": angles,
        "num_spokes": 32,
    }
    training = schedule(count, _PATTERNS_SEEN * (20 if is_large(device) else 1), 60, 64, device)
    training |= {"label_smoothing": 0.1, "class_balance": 1.0, "learning_rate": 0.015, "weight_decay": 0.2}
    return {"data": {"value_scale": survey.value_scale}, "model": model | chosen, "training": training}


def classification_defaults(
    survey: Survey, count: int, device: torch.device, chosen: Settings, epochs: float | None = None
) -> Settings:
    """Return the recipe for any kind of labelled data. Particles get slice tokens if they have poses."""
    if survey.kind == "patterns":
        return _pattern_defaults(survey, count, device, chosen)
    if not survey.is_particles:
        return image_defaults(survey, count, device, chosen, epochs)
    if TOKENIZERS[chosen.get("token_kind", "slices" if survey.kind == "posed_particles" else "spokes")].needs_poses:
        model = {"token_kind": "slices", "image_size": min(survey.side, 64 if is_large(device) else 48)}
        model |= {"num_volumes": 48, "num_rings": 3, "num_wedges": 2}
        model |= encoder_settings(chosen.get("hidden_size", 64), 2) | {"pooling": "cls"}
        training = schedule(count, 300_000, 20, 256, device) | {"class_balance": 1.0}
        return {"model": model, "training": training}
    return _particle_image_defaults(survey, count, device, chosen, epochs)


def needs_refit(counts: dict[str, int]) -> bool:
    """Tell from the splits' sizes whether the validation split is too large to leave out of training.

    That happens where the groups are a few folds, one of which must be held out whole.
    """
    return "test" in counts and counts["validation"] > counts["train"] / 4 and counts["train"] > 100


def for_fine_tuning(defaults: Settings, model: Settings) -> Settings:
    """Adapt a default recipe to start from a trained model with these settings."""
    rate = 4e-4 if model.get("stem_kind") == "pyramid" else 2e-3  # a pyramid's convolutions take 5 times the rate
    return defaults | {"model": model, "training": defaults["training"] | {"learning_rate": rate}}
