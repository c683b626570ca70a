"""What readers and writers share: text, size limits, libraries' errors as ours, and atomic writes."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, first_line

MAX_VALUES = 2**31  # a brain at 0.2 mm has 2³⁰ voxels, and 256³ k-space from 64 coils as many samples

SCRATCH_PREFIX = ".partial-"


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a missing or damaged file into an `InputError`."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    try:
        yield
    except (InputError, MemoryError):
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


def refuse_existing(path: Path) -> None:
    """Stop before anything at `path` is overwritten. An empty folder counts as free."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists and will not be overwritten. Choose another --out, or remove it.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` if the block succeeds."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent) as scratch:
        staged = Path(scratch) / path.name
        yield staged
        staged.replace(path)


def is_hub_name(name: str | Path) -> bool:
    """Tell owner/name from a path."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).parent.exists()


def column_key(name: str) -> str:
    """Return what all spellings of a column's name share."""
    return name.removeprefix("_").lower()


def natural_order(name: str) -> list[Any]:
    """A sort key that puts "class 2" before "class 10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
