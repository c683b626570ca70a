"""Valid files that are too big for the memory that is left."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nuvit_hf.io.errors import OutOfMemoryError

_HDF5_CHUNK = re.compile("memory allocation failed for .*chunk")


def raise_if_memory(error: BaseException, name: str | Path) -> None:
    """Name the file if `error` says that memory ran out. A failed memory map or HDF5 buffer is an `OSError`."""
    is_refused = isinstance(error, OSError) and (error.errno == errno.ENOMEM or _HDF5_CHUNK.search(str(error)))
    if is_refused or isinstance(error, MemoryError):
        raise OutOfMemoryError(
            f"{name} is too big for this machine's free memory. Close other programs, or save a part of it."
        ) from error


@contextmanager
def fitting_in_memory(path: Path) -> Iterator[None]:
    """Apply `raise_if_memory` to what a block raises."""
    try:
        yield
    except (MemoryError, OSError) as error:
        raise_if_memory(error, path)
        raise
