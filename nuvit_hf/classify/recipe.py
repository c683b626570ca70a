"""A classifier's recipe, and its defaults."""

from typing import Literal

import torch
from pydantic import Field

from nuvit_hf.classify.augmentation import Augmentation
from nuvit_hf.models.configuration_nuvit import TOKENIZERS, NUViTConfig
from nuvit_hf.train.defaults import encoder_settings, image_model, image_row, schedule
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.hardware import is_large
from nuvit_hf.train.recipe import Recipe, Settings, SplitOptions, ignored
from nuvit_hf.train.settings_files import SettingsSource

_MANY_EPOCHS = 30  # images of 64 pixels or more that are seen this often would be learned by heart


class DataOptions(SplitOptions):
    """How labelled data is read. Whatever is None is found from the data.

    With `refit`, training goes on for half as many epochs again with the validation split added, once that is scored.
    """

    label_column: str | None = None
    group_by: str | None = None
    refit: bool | None = None
    value_scale: Literal["8_bit", "as_stored", "bright_level"] | None = None
    num_slices: int = Field(default=16, ge=1, le=1024)
    slice_plane: Literal["axial", "coronal", "sagittal"] | None = None
    field_of_view_mm: float | None = Field(default=None, gt=0, le=2000)


class ClassificationRecipe(Recipe):
    data: DataOptions = DataOptions()
    augmentation: Augmentation = Augmentation()

    def refuse_ignored(self, config: NUViTConfig, survey: Survey, origin: SettingsSource) -> None:
        """Stop at a setting that would make no difference to this model or on this data."""
        self.refuse_unused(config, origin)
        if config.tokens.needs_poses and (changed := self.augmentation.model_dump(exclude_defaults=True)):
            raise ignored(origin, f"augmentation.{next(iter(changed))}", "particles with poses are not augmented")
        if survey.is_particles and self.data.value_scale not in (None, "as_stored"):
            raise ignored(origin, "data.value_scale", "particles are scaled by their noise")


def image_defaults(
    survey: Survey, count: int, device: torch.device, chosen: Settings, epochs: float | None = None
) -> Settings:
    """Return the recipe for `count` training images, around the `chosen` model settings and any `epochs`."""
    row, slices = image_row(chosen.get("image_size", survey.side), device), survey.num_slices
    model = image_model(row, {"num_channels": survey.num_channels, "full_turn": survey.is_complex} | chosen)
    training = schedule(count, row.examples_seen // slices, row.max_epochs, max(4, row.max_batch // slices), device)
    training |= {"label_smoothing": 0.1, "class_balance": 1.0}
    # Only a small shift: mirroring, tilt, zoom and contrast each erase classes of side, angle, size or brightness.
    augmentation = {"shift": 1 / 16}
    if row.image_size >= 64 and (epochs or training["epochs"]) >= _MANY_EPOCHS and model["token_kind"] != "spectral":
        training["weight_decay"] = 0.2
    data = {"value_scale": survey.value_scale}
    return {"data": data, "model": model, "augmentation": augmentation, "training": training}


def classification_defaults(
    survey: Survey, count: int, device: torch.device, chosen: Settings, epochs: float | None = None
) -> Settings:
    """Return the recipe for any kind of labelled data. Particles get slice tokens if they have poses."""
    if not survey.is_particles:
        return image_defaults(survey, count, device, chosen, epochs)
    if TOKENIZERS[chosen.get("token_kind", "slices" if survey.kind == "posed_particles" else "spectral")].needs_poses:
        model = {"token_kind": "slices", "image_size": min(survey.side, 64 if is_large(device) else 48)}
        model |= {"num_volumes": 48, "num_rings": 3, "num_wedges": 2}
        model |= encoder_settings(chosen.get("hidden_size", 64), 2) | {"pooling": "cls"}
        training = schedule(count, 300_000, 20, 256, device) | {"class_balance": 1.0}
        return {"model": model, "training": training}
    paper = {"token_kind": "spectral", "resampling": "fourier", "image_size": min(survey.side, 64)}
    recipe = image_defaults(survey, count, device, paper | chosen, epochs)
    # A particle turned or mirrored is another view of the same molecule.
    return recipe | {"augmentation": {"shift": 1 / 32, "turn": True}}


def needs_refit(counts: dict[str, int]) -> bool:
    """Tell from the splits' sizes whether the validation split is too large to leave out of training.

    That happens where the groups are a few folds, one of which must be held out whole.
    """
    return "test" in counts and counts["validation"] > counts["train"] / 4 and counts["train"] > 100


def for_fine_tuning(defaults: Settings, model: Settings) -> Settings:
    """Adapt a default recipe to start from a trained model with these settings."""
    return defaults | {"model": model, "training": defaults["training"] | {"learning_rate": 2e-3}}
