"""Latents from arrays and from files of numbers."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.numbers import read_numbers


def _read_file(path: Path, width: int) -> np.ndarray:
    values, may_have_heading = read_numbers(path, [f"z{axis + 1}" for axis in range(width + 1)], width)
    if may_have_heading and (values != values.round()).any():
        raise InputError(
            f"{path}, row 1 may be a latent or the heading that pandas writes (0, 1, ...). If it is a heading, remove "
            "it. If it is a latent, write it with decimals."
        )
    return values


def read_latents(source: str | Path | ArrayLike, width: int) -> NDArray[np.float32]:
    """Return `(N, width)` latents from an array or a file: `.npy`, cryoDRGN's `.pkl`, a table or rows of numbers."""
    name = str(source) if isinstance(source, str | Path) else "z"
    values = _read_file(Path(source).expanduser(), width) if isinstance(source, str | Path) else source
    try:
        latents = np.array(values, np.float32)
    except ValueError as error:
        raise InputError(
            f"{name} cannot be read as latents ({first_line(error)}). Give rows of {width} numbers."
        ) from error
    if latents.ndim == 1:
        latents = latents[:, None] if width == 1 else latents[None]
    if latents.shape[1:] != (width,) or not len(latents):
        raise InputError(
            f"{name} has shape {latents.shape}, but this model's latents are rows of {width}. Use its own."
        )
    if not np.isfinite(latents).all():
        raise InputError(f"{name}, row {np.isfinite(latents).all(1).argmin() + 1} is NaN or infinite. Remove it.")
    return latents
