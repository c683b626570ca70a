"""Which rows of a particle file are meant: indices from `.npy` files, text and cryoDRGN's pickles."""

import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import read_array, read_text
from nuvit_hf.io.pickles import read_numbers

Indices = str | Path | ArrayLike

_FIX = "Give whole numbers that count the rows of the original particle file from 0."
_BRACKETS = "[]{}()"
_SEPARATORS = str.maketrans(dict.fromkeys(",;\"'" + _BRACKETS, " "))
_TRUTH = {"true": True, "false": False}
_COMMENT = re.compile(r"#.*")
_NUMBERS = re.compile(r"(?i)\s*(?:[-+.]?\d\S*|nan|true|false)(?:\s|$)")
_INDEX_HEADING = re.compile(r'(?im)^"?(?:index|indices|row)"?([,;\t])')
_MOST_REPEATS, _FEWEST_LABELS = 4, 20  # a longer list that repeats itself more than this holds labels


def read_indices(source: Indices, count: int) -> NDArray[np.int64]:
    """Return the sorted, distinct rows (from 0) that `source` chooses among `count`.

    Args:
        source: Row numbers, or a mask of `count` booleans (or zeros and ones). Either may be an array or sequence, or
            the path of an `.npy` file, of cryoDRGN's `.pkl`, or of text.
    """
    name = str(source) if isinstance(source, str | Path) else "indices"
    try:
        values = _read_file(Path(source).expanduser()) if isinstance(source, str | Path) else np.asarray(source)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, EOFError, csv.Error) as error:
        raise InputError(
            f"{name} cannot be read as indices ({first_line(error)}). Give an .npy array, cryoDRGN's .pkl, or plain "
            "text with one number on each line."
        ) from error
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


def _read_file(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".pkl":
        return read_numbers(path)
    if path.suffix.lower() == ".npy":
        return read_array(path)
    return _parse_text(read_text(path), path)


def _parse_text(text: str, path: Path) -> np.ndarray:
    """Read one column, one line or a bracketed list, below any headings. A table must name its first column."""
    text = _COMMENT.sub("", text)
    if heading := _INDEX_HEADING.search(text):
        text = "\n".join("".join(cells[:1]) for cells in csv.reader(text.splitlines(), delimiter=heading[1]))
    lines = text.translate(_SEPARATORS).splitlines()
    start = next((number for number, line in enumerate(lines) if _NUMBERS.match(line)), 0)
    rows = {number: words for number, line in enumerate(lines[start:], start + 1) if (words := line.split())}
    may_be_wide = len(rows) == 1 or text.lstrip().startswith(tuple(_BRACKETS))
    values: list[float] = []
    for number, words in rows.items():
        if len(words) > 1 and not may_be_wide:
            raise InputError(
                f"{path}, line {number}: {text.splitlines()[number - 1].strip()[:60]!r} is not one number. Put the "
                "indices in the first column, under the heading index, and without thousands separators."
            )
        for word in words:
            try:
                values.append(_TRUTH[word.lower()] if word.lower() in _TRUTH else float(word))
            except ValueError as error:
                raise InputError(f"{path}, line {number}: {word[:40]!r} is not a number. {_FIX}") from error
    return np.array(values)
