"""A recipe: everything that decides a run's result, apart from the data."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import yaml
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator
from ruamel.yaml import YAML, YAMLError

from nuvit_hf.data.augmentation import Augmentation
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig

Settings = dict[str, Any]
RecipeSource = str | Path | Mapping[str, Any] | None
_SET_BY_TRAINING = ("num_voxels", "volume_grid_size", "num_prototypes", "map_layout")
MODEL_SETTINGS = {
    name: kind for name, kind in inspect.get_annotations(NUViTConfig).items() if name not in _SET_BY_TRAINING
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SplitOptions(_Section):
    """With no fraction, a tenth of the examples is held out, up to 2,500."""

    validation_fraction: float | None = Field(default=None, gt=0, lt=1)


class DataOptions(SplitOptions):
    """How labelled data is read. Whatever is None is found from the data."""

    label_column: str | None = None
    group_by: str | None = None
    value_scale: Literal["8_bit", "as_stored"] | None = None


class ParticleOptions(SplitOptions):
    """`many_species` chooses defaults for a mixture of unrelated molecules. If None, the check of the poses decides."""

    check_poses: bool = True
    many_species: bool | None = None


class MapOptions(_Section):
    """The states' maps are the consensus plus at most `num_changes` changes, on a box of at most `box_size`.

    With `num_prototypes`, that many discrete states are fitted first, and place the particles among the latents.
    """

    num_prototypes: int = Field(default=0, ge=0, le=2048)
    num_changes: int = Field(default=24, ge=1, le=256)
    box_size: int = Field(default=128, ge=16, le=512, multiple_of=2)


class Schedule(_Section):
    """How the weights are fitted. `batch_size` is the total over all processes."""

    epochs: float = Field(default=1, gt=0)
    batch_size: int = Field(default=64, ge=1)
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float = Field(default=6e-3, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    warmup_fraction: float = Field(default=0.03, ge=0, le=1)
    decay_fraction: float = Field(default=0.7, ge=0, le=1)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    precision: Literal["float32", "bfloat16"] = "float32"


class Recipe(_Section):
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
                raise ValueError(_unknown(name, MODEL_SETTINGS))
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

    def config(self, origin: RecipeSource, **extra: Any) -> NUViTConfig:
        """Build the model's config. `origin` is what the recipe was read from, for errors."""
        try:
            return NUViTConfig(**self.model, **extra)
        except (ValueError, StrictDataclassError) as error:
            raise InputError(f"{_name(origin)}, model: {' '.join(str(error).split())}") from error

    def as_yaml(self, compact: bool = False) -> str:
        """Return text that `read_recipe` reads back, with a line for each key or, if `compact`, fewer."""
        return yaml.safe_dump(self.model_dump(), sort_keys=False, default_flow_style=None if compact else False)


class ClassificationRecipe(Recipe):
    data: DataOptions = DataOptions()
    augmentation: Augmentation = Augmentation()


class ReconstructionRecipe(Recipe):
    data: ParticleOptions = ParticleOptions()
    maps: MapOptions = MapOptions()


Kind = TypeVar("Kind", bound=Recipe)


def _name(recipe: RecipeSource) -> str:
    return str(recipe) if isinstance(recipe, str | Path) else "The recipe"


def _unknown(key: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(key).lower(), list(known), 1)
    return f"{key} is not a known key. " + (f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(known)}")


def read_recipe(recipe: RecipeSource, kind: type[Kind], **overrides: Any) -> Kind:
    """Check a YAML file, or the same settings as a mapping. `overrides` that are not None replace its own."""
    if any(value is not None for value in overrides.values()):
        return read_recipe(overrides, kind).over(read_recipe(recipe, kind).model_dump(exclude_unset=True))
    origin, settings = _name(recipe), recipe
    if isinstance(recipe, str | Path):
        try:
            settings = YAML(typ="safe", pure=True).load(
                Path(recipe).read_bytes()
            )  # unlike PyYAML, it refuses a repeated key
        except (OSError, YAMLError) as error:
            raise InputError(
                f"{origin} cannot be read as YAML ({' '.join(str(error).partition('To suppress')[0].split())}). "
                "Correct it."
            ) from error
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{origin} must hold 'key: value' lines, under {', '.join(kind.model_fields)}.")
    try:
        return kind.model_validate({key: value for key, value in (settings or {}).items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        *sections, key = map(str, first["loc"])
        if first["type"] == "extra_forbidden":
            owner = type(getattr(kind(), sections[0])) if sections else kind
            where, problem = sections, _unknown(key, owner.model_fields)
        else:
            where, problem = [*sections, key], first["msg"].removeprefix("Value error, ")
        raise InputError(f"{', '.join([origin, *where])}: {problem}") from error
