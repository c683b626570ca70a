"""Users' settings, from YAML or a mapping, checked against a pydantic model."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import read_text

SettingsSource = str | Path | Mapping[str, Any] | None


def origin_of(source: SettingsSource, otherwise: str) -> str:
    """Name the settings in an error: by their file, if they have one."""
    return str(source) if isinstance(source, str | Path) else otherwise


def unknown_key(key: object, known: Iterable[str]) -> str:
    """Say that a key is wrong, and what might be meant."""
    close = difflib.get_close_matches(str(key).lower(), list(known), 1)
    return f"{key} is not a known key. " + (f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(known)}")


def _respelled(value: Any, annotation: Any) -> Any:
    """Return a setting, or a section of them, with each choice in the letter case that its annotation has."""
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is Literal and isinstance(value, str):
            return next((x for x in get_args(kind) if str(x).lower() == value.strip().lower()), value)
        if isinstance(fields := getattr(kind, "model_fields", None), dict) and isinstance(value, Mapping):
            return {key: _respelled(x, fields[key].annotation) if key in fields else x for key, x in value.items()}
    return value


def read_settings[Kind: BaseModel](source: SettingsSource, kind: type[Kind], name: str) -> Kind:
    """Check the settings. Errors call a mapping `name`."""
    origin, settings = origin_of(source, name), source
    if isinstance(source, str | Path):
        try:
            settings = YAML(typ="safe", pure=True).load(read_text(Path(source)))  # PyYAML allows a repeated key
        except (OSError, YAMLError) as error:
            place = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
            raise InputError(
                f"{origin}{place} cannot be read as YAML ({getattr(error, 'problem', None) or first_line(error)}). "
                "Indent with spaces, and give each key once."
            ) from error
    if not isinstance(settings, Mapping | None):
        raise InputError(f"{origin} must hold 'key: value' lines, under {', '.join(kind.model_fields)}.")
    try:
        said = {key: value for key, value in (settings or {}).items() if value is not None}
        return kind.model_validate(_respelled(said, kind))
    except ValidationError as error:
        first = error.errors()[0]
        *sections, key = map(str, first["loc"])
        if first["type"] == "extra_forbidden":
            owner: Any = kind
            for section in sections:
                annotation = owner.model_fields[section].annotation
                owner = (*get_args(annotation), annotation)[0]  # the first of an optional section's types
            where, problem = sections, unknown_key(key, owner.model_fields)
        elif first["type"] == "model_type":
            where, problem = [*sections, key], "this needs indented 'key: value' lines, with a space after each colon."
        else:
            where, problem = [*sections, key], first["msg"].removeprefix("Value error, ")
        raise InputError(f"{', '.join([origin, *where])}: {problem}") from error
