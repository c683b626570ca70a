"""What readers share: text, companion files, the size limit, and libraries' errors as ours."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, first_line

MAX_VALUES = 2**31  # a brain at 0.2 mm has 2³⁰ voxels, and 256³ k-space from 64 coils as many samples


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a missing or damaged file into an `InputError`."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each library has errors of its own
        raise InputError(
            f"{path} cannot be read as {kind} ({first_line(error)}). It may be damaged: copy or save it again."
        ) from error


def read_text(path: Path) -> str:
    """Return a text file as editors and spreadsheets save it."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None:
        raise InputError(f"{path} is not text in a known encoding. Save it as CSV UTF-8, or as plain text.")
    return str(text)


def read_array(path: Path) -> NDArray[Any]:
    """Return an `.npy` file's array. It is mapped first, which refuses pickles and headers that claim too much."""
    with reading(path, "a NumPy array"):
        return np.array(np.lib.format.open_memmap(path, mode="r"))


def check_size(path: Path, shape: Sequence[int]) -> None:
    """Refuse the shape that a header claims if it is empty or over the limit."""
    shape = tuple(map(int, shape))
    if min(shape, default=0) < 1:
        raise InputError(f"{path} holds no values: its shape is {shape}. Export it again.")
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"{path} has shape {shape}, over the limit of {MAX_VALUES:,} values. Save a part of it.")


def first_bytes(path: Path, count: int) -> bytes:
    """Return the start of a file, or nothing if `path` is not a readable file."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def find_sibling(path: Path, *names: str) -> Path | None:
    """Return the file beside `path` that has one of `names`, in any letter case."""
    for name in names:
        if path.with_name(name).is_file():
            return path.with_name(name)
    wanted = {name.lower() for name in names}
    return min((file for file in path.parent.glob("*") if file.name.lower() in wanted), default=None)
