"""A recipe: everything that decides a run's result, apart from the data."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from nuvit_hf.data.augmentation import Augmentation
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig

Settings = dict[str, Any]
MODEL_SETTINGS = inspect.get_annotations(NUViTConfig)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class DataOptions(_Section):
    """How DATA is read. Whatever is None is found from the data."""

    label_column: str | None = None
    group_by: str | None = None
    validation_fraction: float | None = Field(None, gt=0, lt=1)
    value_scale: Literal["8_bit", "as_stored"] | None = None


class Schedule(_Section):
    """How the weights are fitted. `batch_size` is the total over all processes."""

    epochs: float = Field(1, gt=0)
    batch_size: int = Field(64, ge=1)
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(6e-3, gt=0)
    weight_decay: float = Field(0.05, ge=0)
    warmup_fraction: float = Field(0.03, ge=0, le=1)
    decay_fraction: float = Field(0.7, ge=0, le=1)
    label_smoothing: float = Field(0.1, ge=0, lt=1)
    precision: Literal["float32", "bfloat16"] = "float32"


class Recipe(_Section):
    """`model` holds `NUViTConfig` settings."""

    seed: int = Field(0, ge=0, lt=2**32)
    data: DataOptions = DataOptions()
    model: Settings = {}
    augmentation: Augmentation = Augmentation()
    training: Schedule = Schedule()

    @field_validator("model")
    @classmethod
    def _typed_model_settings(cls, settings: Settings) -> Settings:
        typed = {}
        for name, value in settings.items():
            if name not in MODEL_SETTINGS:
                raise ValueError(_unknown(name, MODEL_SETTINGS))
            try:
                typed[name] = TypeAdapter(MODEL_SETTINGS[name]).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"{name} is {value!r}. {error.errors()[0]['msg']}") from error
        return typed

    def over(self, defaults: Settings) -> "Recipe":
        """Fill in what this recipe leaves unsaid."""
        said = self.model_dump(exclude_unset=True)
        merged = {key: defaults[key] | value for key, value in said.items() if isinstance(defaults.get(key), dict)}
        return Recipe(**(defaults | said | merged))

    def config(self, origin: str, **extra: Any) -> NUViTConfig:
        """Build the model's config. `origin` names the recipe in errors."""
        try:
            return NUViTConfig(**self.model, **extra)
        except (ValueError, StrictDataclassError) as error:
            raise InputError(f"{origin}, model: {' '.join(str(error).split())}") from error

    def as_yaml(self, compact: bool = False) -> str:
        """Return text that `read_recipe` reads back, with a line for each key or, if `compact`, fewer."""
        return yaml.safe_dump(self.model_dump(), sort_keys=False, default_flow_style=None if compact else False)


def _unknown(key: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(key).lower(), list(known), 1)
    return f"{key} is not a known key. " + (f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(known)}")


def read_recipe(recipe: str | Path | Mapping[str, Any] | None) -> Recipe:
    """Check a YAML file, or the same settings as a mapping."""
    origin, settings = "The recipe", recipe
    if isinstance(recipe, str | Path):
        origin = str(recipe)
        try:
            settings = yaml.safe_load(Path(recipe).read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise InputError(
                f"{origin} cannot be read as YAML ({' '.join(str(error).split())}). Correct it."
            ) from error
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{origin} must hold 'key: value' lines, under {', '.join(Recipe.model_fields)}.")
    try:
        return Recipe.model_validate({key: value for key, value in (settings or {}).items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        *sections, key = map(str, first["loc"])
        if first["type"] == "extra_forbidden":
            owner = type(getattr(Recipe(), sections[0])) if sections else Recipe
            where, problem = sections, _unknown(key, owner.model_fields)
        else:
            where, problem = [*sections, key], first["msg"].removeprefix("Value error, ")
        raise InputError(f"{', '.join([origin, *where])}: {problem}") from error
