"""What readers and writers share: text, size limits, libraries' errors as ours, and atomic writes."""

import math
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, first_line

MAX_VALUES = 2**31  # a brain at 0.2 mm has 2³⁰ voxels, and 256³ k-space from 64 coils as many samples

SCRATCH_PREFIX = ".partial-"
_SCRATCH_LOCK = ".writing"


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
    readings = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1)
    text = min(readings, key=lambda x: x.encoding != "utf_8", default=None)  # `best` can garble short, valid UTF-8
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


def is_free(path: Path) -> bool:
    """Tell whether there is nothing at `path`, or only an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def refuse_existing(path: Path) -> None:
    """Stop before anything at `path` is overwritten."""
    if not is_free(path):
        raise InputError(f"{path} already exists and will not be overwritten. Choose another --out.")


def free_disk(path: Path) -> int:
    """Return the free bytes on the disk that holds `path`, or will."""
    path = path.resolve()
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def clear_scratch(folder: Path, *, unlocked_too: bool = False) -> None:
    """Remove the scratch folders that killed processes left in `folder`. A live process holds the lock of its own.

    Args:
        unlocked_too: Also remove those that have no lock file. Only a run folder is sure to hold no one else's.
    """
    for path in folder.glob(f"{SCRATCH_PREFIX}*"):
        if path.suffix == _SCRATCH_LOCK:
            with suppress(OSError, NotImplementedError):  # it is in use or another user's, or the disk has no locks
                with FileLock(path).acquire(blocking=False):
                    shutil.rmtree(path.with_suffix(""), ignore_errors=True)
                path.unlink()
        elif unlocked_too and not Path(f"{path}{_SCRATCH_LOCK}").exists():
            shutil.rmtree(path, ignore_errors=True)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder that is removed after the block or, after a kill, by the next call for this parent."""
    clear_scratch(parent)
    folder = parent / f"{SCRATCH_PREFIX}{secrets.token_hex(6)}"
    lock = FileLock(folder.with_suffix(_SCRATCH_LOCK))
    try:
        with suppress(OSError, NotImplementedError):  # a disk without locks can still be written to
            lock.acquire()
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` if the block succeeds."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        staged = scratch / path.name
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
