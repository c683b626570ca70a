"""Work in progress, saved so that a killed run can resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from nuvit_hf.io.atomic import atomic_path

SAVE_SECONDS = 540  # between saves; with the save itself, under ten minutes


@contextmanager
def writing_tensors(path: str | Path) -> Iterator[None]:
    """Turn the ways in which torch and safetensors report a full disk into an `OSError`."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        raise OSError(f"The run could not be saved to {path}") from error


def save_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Replace a safetensors file atomically."""
    with writing_tensors(path), atomic_path(path) as staged:
        save_file(tensors, staged, metadata)
