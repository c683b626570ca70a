"""A recipe: everything that decides a run's result, apart from the data."""

import inspect
from typing import Any, Literal, Self, TypeVar

import yaml
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.train.settings_files import SettingsSource, origin_of, read_settings, unknown_key

Settings = dict[str, Any]
_UNNAMED = "The recipe"
_SET_BY_TRAINING = (
    "num_voxels",
    "volume_grid_size",
    "decoder_scale",
    "num_prototypes",
    "map_layout",
    "symmetric_labels",
)
MODEL_SETTINGS = {
    name: kind for name, kind in inspect.get_annotations(NUViTConfig).items() if name not in _SET_BY_TRAINING
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SplitOptions(Section):
    """With no fraction, a tenth of the examples is held out, up to 2,500."""

    validation_fraction: float | None = Field(default=None, gt=0, lt=1)


class Schedule(Section):
    """How the weights are fitted. `batch_size` is the total over all processes.

    An example's weight in the loss is its class's count to the power of minus `class_balance`.
    """

    epochs: float = Field(default=1, gt=0)
    batch_size: int = Field(default=64, ge=1)
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(default=6e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    warmup_fraction: float = Field(default=0.03, ge=0, le=1)
    decay_fraction: float = Field(default=0.7, ge=0, le=1)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    class_balance: float = Field(default=0.0, ge=0, le=1)
    precision: Literal["float32", "bfloat16"] = "float32"


class Recipe(Section):
    """What every task's recipe has. `model` holds `NUViTConfig` settings."""

    seed: int = Field(default=0, ge=0, lt=2**32)
    model: Settings = {}
    training: Schedule = Schedule()

    @field_validator("model")
    @classmethod
    def _typed_model_settings(cls, settings: Settings) -> Settings:
        typed = {}
        for name, value in settings.items():
            if name not in MODEL_SETTINGS:
                raise ValueError(unknown_key(name, MODEL_SETTINGS))
            try:
                typed[name] = TypeAdapter(MODEL_SETTINGS[name]).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"{name} is {value!r}. {error.errors()[0]['msg']}") from error
        return typed

    def over(self, defaults: Settings) -> Self:
        """Fill in what this recipe leaves unsaid."""
        said = self.model_dump(exclude_unset=True)
        merged = {key: defaults[key] | value for key, value in said.items() if isinstance(defaults.get(key), dict)}
        return type(self)(**(defaults | said | merged))

    def config(self, origin: SettingsSource, **extra: Any) -> NUViTConfig:
        """Build the model's config. `origin` is what the recipe was read from, for errors."""
        try:
            return NUViTConfig(**self.model, **extra)
        except (ValueError, StrictDataclassError) as error:
            raise InputError(f"{origin_of(origin, _UNNAMED)}, model: {' '.join(str(error).split())}") from error

    def as_yaml(self, compact: bool = False) -> str:
        """Return text that `read_recipe` reads back, with a line for each key or, if `compact`, fewer."""
        return yaml.safe_dump(self.model_dump(), sort_keys=False, default_flow_style=None if compact else False)


Kind = TypeVar("Kind", bound=Recipe)


def read_recipe(recipe: SettingsSource, kind: type[Kind], **overrides: Any) -> Kind:
    """Check a YAML file, or the same settings as a mapping. `overrides` that are not None replace its own."""
    said = read_settings(recipe, kind, _UNNAMED)
    return read_settings(overrides, kind, _UNNAMED).over(said.model_dump(exclude_unset=True))
