"""MRC files: maps and masks."""

import math
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import mrcfile
import numpy as np
from mrcfile.bzip2mrcfile import Bzip2MrcFile
from mrcfile.gzipmrcfile import GzipMrcFile
from mrcfile.mrcfile import MrcFile
from mrcfile.utils import dtype_from_mode

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import atomic_path, first_bytes, refuse_existing

REAL_MODES = (0, 1, 2, 6, 12)

MAX_MAP_VOXELS = 1536**3
# A mask may ring a little outside 0 to 1 after Fourier cropping, and lose a little of its soft edge to a smaller box.
MASK_OVERSHOOT = 0.25
MASK_LOSS = 0.02


def has_map_name(path: Path) -> bool:
    """Tell by its name whether a file is in the MRC format, compressed or not."""
    return path.name.lower().removesuffix(".gz").removesuffix(".bz2").endswith((".mrc", ".map", ".ccp4"))


def is_compressed(path: Path) -> bool:
    """Tell gzip and bzip2 files by their first bytes, whatever their names."""
    return first_bytes(path, 3) in (b"\x1f\x8b\x08", b"BZh")


@contextmanager
def open_mrc(path: str | Path) -> Iterator[MrcFile]:
    """Yield a real-valued MRC file whose data are all there: a read-only memory map or, if compressed, unpacked.

    Headers without the `MAP ` tag or a machine stamp, as older programs write them, are accepted.
    Copy what you need from `.data` inside the block: any view of it keeps the mapping alive.
    """
    path = Path(path)
    with _unpack(path) if is_compressed(path) else _memory_map(path) as mrc:
        yield mrc


def _unpack(path: Path) -> MrcFile:
    reader = Bzip2MrcFile if first_bytes(path, 3) == b"BZh" else GzipMrcFile
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            with reader(path, permissive=True, header_only=True) as start:
                _check_voxels(path, math.prod(_checked_shape(path, start)))
            mrc = reader(path, permissive=True)
        if mrc.data is None:
            mrc.close()
            raise EOFError("it holds less than its header promises")
    except InputError:
        raise
    except (OSError, EOFError, ValueError, ArithmeticError, zlib.error) as error:
        raise InputError(f"{path} is not a whole compressed map ({first_line(error)}). Download it again.") from error
    return mrc


def _memory_map(path: Path) -> MrcFile:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            mrc = mrcfile.mmap(path, mode="r", permissive=True)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, ArithmeticError, MemoryError) as error:
        raise InputError(_not_mrc(path)) from error
    try:
        _check_whole(path, mrc)
    except InputError:
        mrc.close()
        raise
    return mrc


def header_pixel_size(path: str | Path, mrc: MrcFile, axes: int) -> float | None:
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
    return f"{path} has no valid MRC header. If it is an archive, unpack it; otherwise copy or export it again."


def _checked_shape(path: Path, mrc: MrcFile) -> tuple[int, int, int]:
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
    return shape


def _check_voxels(path: str | Path, count: int) -> None:
    if count > MAX_MAP_VOXELS:
        raise InputError(f"{path} has {count:,} voxels, past the limit of 1536³. Crop or bin it first.")


def _check_whole(path: Path, mrc: MrcFile) -> None:
    header, shape = mrc.header, _checked_shape(path, mrc)
    needed = header.nbytes + int(header.nsymbt) + math.prod(shape) * dtype_from_mode(int(header.mode)).itemsize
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


class Map(NamedTuple):
    """`density` is `[z, y, x]` float32. `pixel_size` is in Å, and None when the header has none."""

    density: np.ndarray
    pixel_size: float | None


def read_map(path: str | Path, *, cube: bool = False) -> Map:
    """Read a map, in `[z, y, x]` order whatever the axis order of the file. `cube=True` refuses other shapes."""
    with open_mrc(path) as mrc:
        header = mrc.header
        if mrc.data.ndim > 3:
            raise InputError(f"{path} is a stack of {len(mrc.data)} volumes. Save the one you want as its own file.")
        _check_voxels(path, mrc.data.size)
        stored_axes = [int(header.maps), int(header.mapr), int(header.mapc)]
        if not any(stored_axes):
            stored_axes = [3, 2, 1]
        if sorted(stored_axes) != [1, 2, 3]:
            raise InputError(f"{path} gives the axis order {stored_axes[::-1]}, not 1, 2 and 3. Export it again.")
        stored = mrc.data.reshape(int(header.nz), int(header.ny), int(header.nx))
        density = np.array(stored.transpose([stored_axes.index(axis) for axis in (3, 2, 1)]), np.float32, order="C")
        pixel_size = header_pixel_size(path, mrc, axes=3)
    if cube and len(set(density.shape)) > 1:
        depth, height, width = density.shape
        raise InputError(
            f"{path} is {width} × {height} × {depth} voxels (x, y, z), but a cube is needed. "
            "Check that it is a map and not a particle stack, and pad or crop it to a cube."
        )
    if not np.isfinite(density).all():
        raise InputError(f"{path} holds NaN or infinite values. Replace them with 0, or compute the map again.")
    return Map(density, pixel_size)


def map_origin(path: str | Path) -> np.ndarray:
    """Return the place (x, y, z) of a map's first voxel in Å: the header's origin or, without one, its start."""
    with open_mrc(path) as mrc:
        header, starts = mrc.header, np.zeros(3)
        if any(origin := header.origin.tolist()):
            return np.array(origin)
        axes = [int(header.mapc), int(header.mapr), int(header.maps)]
        starts[np.subtract(axes, 1) if any(axes) else ...] = header.nxstart, header.nystart, header.nzstart
        return starts * (header_pixel_size(path, mrc, axes=3) or 0)


def write_map(
    path: str | Path, density: np.ndarray, pixel_size: float | None, origin: np.ndarray | None = None
) -> None:
    """Write `[z, y, x]` density as float32 with `pixel_size` (Å, None if unknown) in the header. Never overwrites."""
    refuse_existing(Path(path))
    with atomic_path(Path(path)) as staged, mrcfile.new(staged) as mrc:
        mrc.set_data(np.asarray(density, dtype=np.float32))
        mrc.voxel_size = pixel_size or 0.0
        if origin is not None:
            mrc.header.origin = tuple(origin)


def read_mask(path: str | Path, box_size: int, pixel_size: float | None) -> np.ndarray:
    """Read a hard or soft mask as a `(box_size,) * 3` float32 array in 0 to 1, on voxels of `pixel_size` Å.

    The mask's voxel D//2 lands on voxel `box_size // 2`. Without a pixel size on both sides, the boxes must be equal.
    """
    mask, mask_pixel_size = read_map(path, cube=True)
    low, high = float(mask.min()), float(mask.max())
    if low < -MASK_OVERSHOOT or high > 1 + MASK_OVERSHOOT:
        raise InputError(
            f"{path} has values from {low:.3g} to {high:.3g}, but a mask runs from 0 to 1. "
            "If it is a density map, make a mask from it with nuvit mask."
        )
    if high < 0.5:
        raise InputError(f"{path} is an empty mask: its largest value is {high:.3g}. Make it with a lower threshold.")
    mask = mask.clip(0, 1)

    if len(mask) == box_size and mask_pixel_size == 1:  # what programs write when they do not know
        return mask
    if mask_pixel_size is not None and pixel_size is not None:
        step = pixel_size / mask_pixel_size
    elif len(mask) == box_size:
        return mask
    else:
        lacking = "its header has" if mask_pixel_size is None else "the data have"
        raise InputError(
            f"{path} has a box of {len(mask)}, not {box_size}, and cannot be resampled because {lacking} no pixel "
            f"size. Set the pixel size, or give a mask with a box of {box_size}."
        )

    if not math.isclose(len(mask), step * box_size, rel_tol=0.02) and _is_off_centre(path, len(mask), mask_pixel_size):
        raise InputError(
            f"{path} is a piece of a larger box: its header gives an origin. Save it on the grid of the whole map "
            "(in ChimeraX, volume resample with onGrid)."
        )
    weights = _resampling_weights(len(mask), box_size, step)
    resampled = mask
    for _ in range(3):
        resampled = np.tensordot(resampled, weights, axes=(0, 1))
    inside = np.abs(np.arange(len(mask)) - len(mask) // 2) <= step * (box_size / 2 + 1)
    lost = 1 - mask[np.ix_(inside, inside, inside)].sum() / mask.sum()
    if lost > MASK_LOSS or not 0.5 <= len(mask) / (step * box_size) <= 2.001:
        raise InputError(
            f"{path} does not fit the data: it spans {len(mask) * mask_pixel_size:.0f} Å ({len(mask)} voxels of "
            f"{mask_pixel_size:.4g} Å), the data span {box_size * pixel_size:.0f} Å, and {lost:.0%} of the mask lies "
            "outside them. Correct the pixel size in its header, or use the mask from this refinement."
        )
    return resampled.clip(0, 1)


def _is_off_centre(path: str | Path, size: int, pixel_size: float) -> bool:
    """Tell whether the header starts the map somewhere other than at 0 or at minus half its box."""
    with open_mrc(path) as mrc:
        starts = [int(mrc.header[name]) for name in ("nxstart", "nystart", "nzstart")]
        starts += [round(x / pixel_size) for x in mrc.header.origin.item()]
    return any(start and abs(start + size / 2) > 1 for start in starts)


def _resampling_weights(old_size: int, new_size: int, step: float) -> np.ndarray:
    """Return `(new_size, old_size)` linear interpolation weights, for new voxels that are `step` old voxels wide.

    The kernel widens to the new voxel when shrinking, so that thin parts of a mask are averaged and not skipped.
    """
    width = max(step, 1.0)
    centres = (np.arange(new_size) - new_size // 2) * step + old_size // 2
    margin = int(np.ceil(width))
    positions = np.arange(-margin, old_size + margin)
    weights = (1 - np.abs(centres[:, None] - positions) / width).clip(min=0)
    weights /= weights.sum(axis=1, keepdims=True).clip(min=1)
    return weights[:, margin:-margin].astype(np.float32)
