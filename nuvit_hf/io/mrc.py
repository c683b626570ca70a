"""Open an MRC file, or say what is wrong with it."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import mrcfile
import numpy as np
from mrcfile.mrcmemmap import MrcMemmap
from mrcfile.utils import dtype_from_mode

from nuvit_hf.io.errors import InputError

REAL_MODES = (0, 1, 2, 6, 12)


@contextmanager
def open_mrc(path: str | Path) -> Iterator[MrcMemmap]:
    """Yield a read-only memory map of a real-valued MRC file whose data are all there.

    Headers without the `MAP ` tag or a machine stamp, as older programs write them, are accepted.
    Copy what you need from `.data` inside the block: any view of it keeps the mapping alive.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            mrc = mrcfile.mmap(path, mode="r", permissive=True)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, ArithmeticError, MemoryError) as error:
        raise InputError(_not_mrc(path)) from error
    with mrc:
        _check_header(Path(path), mrc)
        yield mrc


def header_pixel_size(path: str | Path, mrc: MrcMemmap, axes: int) -> float | None:
    """Return the pixel size in Å along x and y (`axes=2`) or x, y and z (`axes=3`), or None if the header has none."""
    header = mrc.header
    cell, samples = np.array(header.cella.tolist())[:axes], np.array([header.mx, header.my, header.mz])[:axes]
    if not (np.isfinite(cell).all() and (cell > 0).all() and (samples > 0).all()):
        return None
    sizes = cell / samples
    if not np.allclose(sizes, sizes[0], rtol=1e-3):
        raise InputError(
            f"{path} has pixels of {' × '.join(f'{size:.4g}' for size in sizes)} Å. "
            "Resample it to the same size on every axis, or correct its header."
        )
    return float(f"{sizes[0]:.7g}")  # the header's float32 holds no more digits


def _not_mrc(path: str | Path) -> str:
    return f"{path} has no valid MRC header. If it is compressed, unpack it; otherwise copy or export it again."


def _check_header(path: Path, mrc: MrcMemmap) -> None:
    header = mrc.header
    mode, shape = int(header.mode), (int(header.nz), int(header.ny), int(header.nx))
    if mode in (3, 4, 16, 101):
        raise InputError(
            f"{path} has MRC mode {mode}, which holds complex, colour or 4-bit values. "
            "Save it as real values, such as 32-bit floats (mode 2)."
        )
    if mode not in REAL_MODES or min(shape) < 0 or header.nsymbt < 0:
        raise InputError(_not_mrc(path))
    if min(shape) == 0:
        raise InputError(f"{path} holds no data: its header gives the shape {shape}. Export it again.")
    needed = header.nbytes + int(header.nsymbt) + math.prod(shape) * dtype_from_mode(mode).itemsize
    size = path.stat().st_size
    if size < needed:
        raise InputError(
            f"{path} is truncated: its header promises {shape[0]} sections of {shape[2]} × {shape[1]} pixels "
            f"({needed:,} bytes), but the file has {size:,} bytes. Copy or write it again."
        )
    if mrc.data is None:
        raise InputError(
            f"{path} cannot be memory-mapped. Raise the address-space limit (ulimit -v), or copy it to a local disk."
        )
