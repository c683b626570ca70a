"""Files of detector frames, opened so that one frame can be read without the others."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray

from nuvit_hf.io.diffraction.nexus import NEXUS_SUFFIXES, open_frames
from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import reading
from nuvit_hf.io.images import IMAGE_SUFFIXES, MAX_IMAGE_VALUES, read_image
from nuvit_hf.io.maps import open_mrc
from nuvit_hf.models.pixel_arrays import gray_counts

MAX_FRAMES = 2**24  # a 4D-STEM scan of 4,096² positions
_FABIO_SUFFIXES = (".cbf", ".edf")
PATTERN_SUFFIXES = (*IMAGE_SUFFIXES, ".mrcs", *_FABIO_SUFFIXES, *NEXUS_SUFFIXES)


class Stack(NamedTuple):
    """A file's count of frames, the function from a frame's number to its `(H, W)` counts, and its own mask."""

    length: int
    frame: Callable[[int], NDArray[Any]]
    mask: NDArray[np.bool_] | None = None


def _joined(path: Path, arrays: list[Any], mask: NDArray[np.bool_] | None = None) -> Stack:
    """Number the frames of `(..., H, W)` arrays in turn. Those of a 4D scan count row by row."""
    for array in arrays:
        if len(array.shape) < 2 or not 0 < math.prod(array.shape[-2:]) <= MAX_IMAGE_VALUES:
            raise InputError(
                f"{path} has shape {array.shape}. Give frames of (..., H, W), of up to {MAX_IMAGE_VALUES:,} pixels."
            )
    starts = np.cumsum([0, *(math.prod(array.shape[:-2]) for array in arrays)])

    def frame(number: int) -> NDArray[Any]:
        part = int(starts.searchsorted(number, "right")) - 1
        return np.array(arrays[part][np.unravel_index(number - starts[part], arrays[part].shape[:-2])])

    return Stack(int(starts[-1]), frame, mask)


def _picture(path: Path) -> Stack:
    return Stack(1, lambda _: gray_counts(read_image(path)))


def _tiff(path: Path, closing: ExitStack) -> Stack:
    tiff = closing.enter_context(tifffile.TiffFile(path, _multifile=False))
    series = tiff.series[0]
    if series.keyframe.samplesperpixel in (3, 4) and series.axes.endswith("S") and len(tiff.pages) == 1:
        return _picture(path)
    if len(tiff.series) == 1 and series.dataoffset is not None and series.axes.endswith("YX"):
        dtype = np.dtype(tiff.byteorder + series.dtype.char)  # ImageJ's large stacks have only one page's tags
        return _joined(path, [np.memmap(path, dtype, "r", series.dataoffset, series.shape)])
    if len(tiff.pages) == 1 and series.axes.endswith("YX") and math.prod(series.shape) <= MAX_IMAGE_VALUES:
        return _joined(path, [series.asarray()])
    _joined(path, [series.keyframe])
    pages = [page for page in tiff.pages if not page.aspage().is_reduced]
    return Stack(len(pages), lambda number: gray_counts(pages[number].asarray()))


def _open(path: Path, variable: str | None, closing: ExitStack) -> Stack:
    suffix = path.suffix.lower()
    if suffix in NEXUS_SUFFIXES:
        return _joined(path, *open_frames(path, variable, closing))
    if suffix in (".tif", ".tiff"):
        return _tiff(path, closing)
    if suffix in (".mrc", ".mrcs"):
        return _joined(path, [closing.enter_context(open_mrc(path)).data])
    if suffix == ".npy":
        array = np.lib.format.open_memmap(path, mode="r")
        return _picture(path) if array.ndim == 3 and array.shape[2] <= 4 else _joined(path, [array])
    if suffix in _FABIO_SUFFIXES:
        with needs_extra("diffraction"):
            import fabio
        image = closing.enter_context(fabio.open(str(path)))
        if getattr(image, "incomplete_file", False) or getattr(image, "incomplete_data", False):
            raise EOFError("it is shorter than its header says")
        return Stack(image.nframes, lambda number: (image.getframe(number) if image.nframes > 1 else image).data)
    if suffix not in IMAGE_SUFFIXES:
        raise InputError(f"{path} is in no known format of patterns. Give one of {' '.join(PATTERN_SUFFIXES)}.")
    return _picture(path)


@contextmanager
def open_stack(path: Path, variable: str | None = None) -> Iterator[Stack]:
    """Open a file of one frame or many. `variable` names the data set in an HDF5 file."""
    with ExitStack() as closing:
        with reading(path, "diffraction patterns"):
            stack = _open(path, variable, closing)
        if not 0 < stack.length <= MAX_FRAMES:
            raise InputError(f"{path} has {stack.length:,} frames, where 1 to {MAX_FRAMES:,} are read. Save it again.")
        yield stack
