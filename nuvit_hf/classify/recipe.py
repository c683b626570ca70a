"""A classifier's recipe, and its defaults."""

from typing import Literal

import torch
from pydantic import Field

from nuvit_hf.classify.augmentation import Augmentation
from nuvit_hf.train.defaults import encoder_settings, image_defaults, schedule
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.recipe import Recipe, Settings, SplitOptions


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


def classification_defaults(survey: Survey, count: int, device: torch.device, chosen: Settings) -> Settings:
    """Return the recipe for any kind of labelled data. Particles get slice tokens if they have poses."""
    if survey.kind in ("images", "scans"):
        return image_defaults(survey, count, device, chosen)
    if chosen.get("token_kind", "slices" if survey.kind == "posed_particles" else "spectral") == "slices":
        model = {"token_kind": "slices", "image_size": min(survey.side, 48 if device.type == "cpu" else 64)}
        model |= {"num_volumes": 48, "num_rings": 3, "num_wedges": 2}
        model |= encoder_settings(chosen.get("hidden_size", 64), 2) | {"pooling": "cls"}
        training = schedule(count, 300_000, 20, 256, device) | {"class_balance": 1.0}
        return {"model": model, "training": training}
    paper = {"token_kind": "spectral", "resampling": "fourier", "image_size": min(survey.side, 64)}
    recipe = image_defaults(survey, count, device, paper | chosen)
    # A particle turned or mirrored is another view of the same molecule.
    return recipe | {"augmentation": {"shift": 1 / 32, "turn": True}}


def needs_refit(counts: dict[str, int]) -> bool:
    """Tell from the splits' sizes whether groups as large as folds have held out far more than validation needs."""
    return "test" in counts and counts["validation"] > counts["train"] / 4 and counts["train"] > 100


def for_fine_tuning(defaults: Settings, model: Settings) -> Settings:
    """Adapt a default recipe to start from a trained model with these settings."""
    return defaults | {"model": model, "training": defaults["training"] | {"learning_rate": 2e-3}}
