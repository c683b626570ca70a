"""A recipe: everything that decides a run's result, apart from the data."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

import yaml
from huggingface_hub.errors import StrictDataclassError
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import TOKENIZERS, NUViTConfig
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


RECONSTRUCTION_SETTINGS = ("num_volumes", "latent_size", "decoder_kind", "decoder_size", "num_decoder_layers")


def unused_settings(token_kind: str, also_used: Iterable[str] = ()) -> set[str]:
    """Return the model settings that make no difference with these tokens, unless the task has `also_used` them."""
    optional = {name for tokens in TOKENIZERS.values() for name in tokens.settings} | {*RECONSTRUCTION_SETTINGS}
    return optional - {*TOKENIZERS[token_kind].settings, *also_used}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SplitOptions(Section):
    """With no fraction, a tenth of the examples is held out, up to 2,500."""

    validation_fraction: float | None = Field(default=None, gt=0, lt=1)


class Schedule(Section):
    """How the weights are fitted. `batch_size` is the total over all processes.

    An example's weight in the loss is its class's count to the power of minus `class_balance`.
    `gradient_accumulation_steps` cuts each process's share of a batch into that many parts, which only saves memory.
    With `patience`, training stops after so many of its ten validations without a lower loss, at its best weights.
    """

    epochs: float = Field(default=1, gt=0)
    batch_size: int = Field(default=64, ge=1)
    patience: int | None = Field(default=None, ge=1)
    gradient_accumulation_steps: int = Field(default=1, ge=1, le=4096)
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
            if isinstance(value, str):  # each of the config's strings is a choice, in lower case
                value = value.strip().lower()
            try:
                typed[name] = TypeAdapter(MODEL_SETTINGS[name]).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"{name} is {value!r}. {error.errors()[0]['msg']}") from error
        if typed.get("token_kind", "spectral") not in TOKENIZERS:
            raise ValueError(f"token_kind is {typed['token_kind']!r}, but must be one of {', '.join(TOKENIZERS)}.")
        return typed

    def over(self, defaults: Settings) -> Self:
        """Fill in what this recipe leaves unsaid."""
        said = self.model_dump(exclude_unset=True)
        merged = {key: defaults[key] | value for key, value in said.items() if isinstance(defaults.get(key), dict)}
        return type(self)(**(defaults | said | merged))

    def said(self) -> list[str]:
        """List the settings that were given and bear on the result, such as "training.epochs"."""
        given = self.model_dump(exclude_unset=True)
        names = [f"{key}.{name}" for key, section in given.items() if isinstance(section, dict) for name in section]
        names += [key for key, value in given.items() if not isinstance(value, dict)]
        return sorted(set(names) - {"training.gradient_accumulation_steps"})

    def refuse_unused(self, config: NUViTConfig, origin: SettingsSource, also_used: Iterable[str] = ()) -> None:
        """Stop at a model setting that would be ignored. Beside a `token_kind`, one at its default is let through."""
        default = NUViTConfig()
        for name in sorted(unused_settings(config.token_kind, also_used) & set(self.model)):
            if self.model[name] != getattr(default, name) or "token_kind" not in self.model:
                kinds = " or ".join(kind for kind, tokens in TOKENIZERS.items() if name in tokens.settings)
                use = f"token_kind {kinds}" if kinds else "a reconstruction"
                raise ignored(origin, f"model.{name}", f"it is for {use}, and this run has {config.token_kind} tokens")
        for name in config.tokens.unused_by_stem(config):
            if self.model.get(name, getattr(default, name)) != getattr(default, name):
                raise ignored(origin, f"model.{name}", "it is for another stem than this run's")

    def config(self, origin: SettingsSource, **extra: Any) -> NUViTConfig:
        """Build the model's config. `origin` is what the recipe was read from, for errors."""
        try:
            return NUViTConfig(**self.model, **extra)
        except (ValueError, StrictDataclassError) as error:
            raise InputError(f"{origin_of(origin, _UNNAMED)}, model: {' '.join(str(error).split())}") from error

    def as_yaml(self) -> str:
        """Return text that `read_recipe` reads back."""
        return yaml.safe_dump(self.model_dump(), sort_keys=False)


def ignored(origin: SettingsSource, name: str, reason: str) -> InputError:
    """Return the error for a setting that would make no difference."""
    return InputError(f"{origin_of(origin, _UNNAMED)}: {name} would be ignored, since {reason}. Leave it out.")


def read_recipe[Kind: Recipe](
    recipe: SettingsSource, kind: type[Kind], settings: Sequence[str] = (), **overrides: Any
) -> Kind:
    """Check a YAML file, or the same settings as a mapping.

    Args:
        settings: Texts such as "training.epochs=3", which replace the recipe's own.
        overrides: Those that are not None replace both.
    """
    for key, section in overrides.items():
        if isinstance(section, dict):
            overrides[key] = {name: value for name, value in section.items() if value is not None} or None
    said = read_settings(recipe, kind, _UNNAMED)
    for text in settings:
        said = read_settings(_assignment(text, kind), kind, f"--set {text}").over(said.model_dump(exclude_unset=True))
    return read_settings(overrides, kind, "The options").over(said.model_dump(exclude_unset=True))


def _assignment(text: str, kind: type[Recipe]) -> Settings:
    """Turn KEY=VALUE into nested settings. A key may leave out its section if only one has it."""
    key, equals, value = (part.strip() for part in text.partition("="))
    try:
        nested, path = yaml.safe_load(value), key.lower().replace("-", "_").split(".")
    except yaml.YAMLError:
        equals = ""
    if not (key and equals and value):
        raise InputError(f"--set {text} cannot be read. Write KEY=VALUE, such as training.weight_decay=0.1.")
    if path[0] not in kind.model_fields:
        keys = {name: getattr(x.annotation, "model_fields", ()) for name, x in kind.model_fields.items()}
        keys["model"] = MODEL_SETTINGS
        if not (owners := [name for name, own in keys.items() if path[0] in own]):
            known = [*keys, *(x for own in keys.values() for x in own)]
            raise InputError(f"--set {text}: {unknown_key(path[0], known)}")
        path = [*owners[:1], *path]
    for name in reversed(path):
        nested = {name: nested}
    return nested
