"""Which rows of a particle file are meant: indices from `.npy` files, text and cryoDRGN's pickles."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.numbers import read_numbers

Indices = str | Path | ArrayLike

_FIX = "Give whole numbers that count the rows of the original particle file from 0."
_HEADINGS = ("index", "indices", "row")
_MOST_REPEATS, _FEWEST_LABELS = 4, 20  # a longer list that repeats itself more than this holds labels


def read_indices(source: Indices, count: int) -> NDArray[np.int64]:
    """Return the sorted, distinct rows (from 0) that `source` chooses among `count`.

    Args:
        source: Row numbers, or a mask of `count` booleans (or zeros and ones). Either may be an array or sequence, or
            the path of an `.npy` file, of cryoDRGN's `.pkl`, of text or of a workbook.
    """
    name = str(source) if isinstance(source, str | Path) else "indices"
    try:
        values = _read_file(Path(source).expanduser(), count) if isinstance(source, str | Path) else np.asarray(source)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name} cannot be read as indices ({first_line(error)}). {_FIX}") from error
    if values.dtype.kind not in "biuf" or values.squeeze().ndim > 1:
        raise InputError(f"{name} holds {values.dtype} values of shape {values.shape}, not a list of rows. {_FIX}")
    rows = _rows(values.ravel(), count, name)
    if not len(rows):
        raise InputError(f"{name} selects no particles. Choose at least one.")
    return rows


def _rows(values: np.ndarray, count: int, name: str) -> NDArray[np.int64]:
    if values.dtype == bool or (len(values) == count > 2 and np.isin(values, (0, 1)).all()):
        if len(values) != count:
            raise InputError(
                f"{name} is a mask of {len(values):,} rows, but the particle file has {count:,}. "
                "Give the file that the mask was made for."
            )
        return np.flatnonzero(values)
    if (wrong := ~np.isfinite(values) | (values != values.round()) | (values < 0)).any():
        raise InputError(f"{name} holds {values[wrong.argmax()]}, which is no row's number. {_FIX}")
    if len(values) and values.max() >= count:
        from_one = values.max() == count and values.min() > 0
        raise InputError(
            f"{name} holds the index {int(values.max())}, but the particle file's {count:,} rows run from 0 to "
            f"{count - 1}. "
            + ("If the indices count from 1, subtract 1." if from_one else "Give the original file, not a subset.")
        )
    chosen = np.zeros(count, bool)
    chosen[values.astype(np.int64)] = True
    if len(values) > max(_FEWEST_LABELS, _MOST_REPEATS * chosen.sum()):
        raise InputError(
            f"{name} has only {chosen.sum():,} distinct values among {len(values):,}, so it looks like labels, or "
            f"like a mask for a file that does not have {count:,} rows. {_FIX}"
        )
    return np.flatnonzero(chosen)


def _read_file(path: Path, count: int) -> np.ndarray:
    values, may_have_heading = read_numbers(path, _HEADINGS)
    if not may_have_heading:
        return values
    if np.isin(values, (0, 1)).all() and len(values) - count in (0, 1):  # a mask's length settles it
        return values[-count:]
    if 0 not in values[1:]:
        raise InputError(
            f"{path}, row 1 is ambiguous: its 0 may be an index or the heading that pandas writes. If it is a heading, "
            "replace it with the word index. If it is an index, add a row above it with that word."
        )
    return values
