"""Latents from `.npy` files and text tables."""

import re
from itertools import dropwhile
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import read_array, read_text
from nuvit_hf.io.tables import read_table

_HAS_VALUES = re.compile(r"(?i)^\W*(\d|nan\b|inf\b)|\d[.,]\d")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # but not a spreadsheet's error
_NAMES_COLUMNS = re.compile(r'(?im)(^|[,;\t|]) *"?z1"? *([,;\t|]|\r?$)')


def _read_file(path: Path, width: int) -> ArrayLike:
    """Read an array, a table's columns z1, z2 and so on, or the rows below any headings."""
    if path.suffix.lower() == ".npy":
        return read_array(path)
    if _NAMES_COLUMNS.search(text := read_text(path).replace("−", "-")):
        table = read_table(path, ["z1"]).filter(regex=r"^[zZ]\d+$")
        table = table[sorted(table, key=lambda name: int(name[1:]))]
        return table.map(lambda cell: cell.replace("−", "-").replace(",", ".")).to_numpy()
    lines = _COMMENT.sub("", text.replace('"', "")).splitlines()
    rows = "\n".join(dropwhile(lambda line: not _HAS_VALUES.search(line), lines))
    if "." not in rows and (width == 1 or re.search(r"\d[;\t |]+[-+\d]", rows)):  # a comma separates nothing here
        rows = rows.replace(",", ".")
    cells = [found for row in rows.split("\n") if (found := re.findall(r"[^\s;|,]+", row))]
    if len(lengths := set(map(len, cells))) > 1:
        raise ValueError(f"its rows have from {min(lengths)} to {max(lengths)} values")
    if "." in rows and width > 1 and re.match("[,\t]".join(map(str, range(width))) + "\n", rows):
        raise ValueError("its first row, 0, 1, ..., may be pandas' heading: remove it, or write it with decimals")
    return cells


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
