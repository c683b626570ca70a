"""Latents from `.npy` files and text tables."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line


def read_latents(source: str | Path | ArrayLike, width: int) -> NDArray[np.float32]:
    """Return `(N, width)` latents from an array, an `.npy` file, or text with numbers separated by spaces or tabs."""
    name = str(source) if isinstance(source, str | Path) else "z"
    try:
        if isinstance(source, str | Path):
            is_npy = Path(source).suffix.lower() == ".npy"
            source = (
                np.load(source, allow_pickle=False) if is_npy else np.loadtxt(source, encoding="utf-8-sig", ndmin=2)
            )
        latents = np.asarray(source, np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{name} cannot be read as latents ({first_line(error)}). Give an .npy file, or rows of numbers separated "
            "by spaces, with no header."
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
