"""Save a model's code beside it, so that `trust_remote_code=True` loads it where `nuvit_hf` is not installed."""

from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save


def class_reference(kind: type) -> str:
    """Return how an `auto_map` names a class of this folder."""
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"


def save_code(instance: Any, folder: str | Path) -> None:
    """Copy the module that defines the instance, and the siblings that it imports."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    custom_object_save(instance, folder)
