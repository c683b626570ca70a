"""Latents from `.npy` files and text tables."""

import re
from itertools import dropwhile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.reading import read_array, read_text

_NUMBERS_FIRST = re.compile(r"(?i)\W*(\d|nan\b|inf\b)")


def _read_file(path: Path, width: int) -> NDArray[np.floating]:
    """Read an array, or the rows below any headings. A comma separates values only if nothing else does."""
    if path.suffix.lower() == ".npy":
        return read_array(path)
    lines = [line.partition("#")[0] for line in read_text(path).replace('"', "").replace("−", "-").splitlines()]
    rows = "\n".join(dropwhile(lambda line: not _NUMBERS_FIRST.match(line), lines))
    has_decimal_commas = "." not in rows and (width == 1 or bool(re.search(r"\d[;\t |]+[-+\d]", rows)))
    cells = [
        re.findall(r"[^\s;|,]+", row) for row in (rows.replace(",", ".") if has_decimal_commas else rows).split("\n")
    ]
    if len(lengths := set(map(len, cells)) - {0}) > 1:
        raise ValueError(f"its rows have from {min(lengths)} to {max(lengths)} values")
    return np.array([row for row in cells if row], np.float32)


def read_latents(source: str | Path | ArrayLike, width: int) -> NDArray[np.float32]:
    """Return `(N, width)` latents from an array, an `.npy` file, or text with a row of numbers for each."""
    name = str(source) if isinstance(source, str | Path) else "z"
    try:
        latents = np.array(_read_file(Path(source), width) if isinstance(source, str | Path) else source, np.float32)
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{name} cannot be read as latents ({first_line(error)}). Give an .npy file, or rows of {width} numbers."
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
