"""Diffraction patterns from TIFF, MRC, NPY, CBF, EDF, HDF5 and NeXus files, a frame at a time."""

import math
import re
import weakref
from contextlib import ExitStack
from pathlib import Path
from threading import Lock
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.diffraction.stacks import Stack, open_stack
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import reading
from nuvit_hf.models.pattern_data import Diffraction

AUTOMATIC, NO_MASK = "auto", "none"
_OPEN_AT_ONCE = 32


class PatternOptions(TypedDict, total=False):
    """How to read diffraction patterns.

    Attributes:
        diffraction: The files hold patterns, and not pictures. A model of patterns implies it.
        beam_centre: (x, y) or "X,Y" in pixels; see `Diffraction`. "auto" finds it even if the model has stored one.
        mask: A file of one frame that is not zero where pixels are missing. "none" drops a model's stored one.
    """

    diffraction: bool | None
    beam_centre: str | tuple[float, float] | None
    mask: str | Path | None


def parse_centre(name: object, centre: Any) -> tuple[float, float] | None:
    """Return (x, y) from a pair or its text, or None for "auto" or nothing. `name` says whose it is."""
    if centre is None or str(centre).strip().lower() in ("", AUTOMATIC):
        return None
    text = centre.strip("()[] ") if isinstance(centre, str) else " ".join(map(str, centre))
    parts = [part.replace(",", ".") for part in text.split(";")] if ";" in text else re.split(r"[,\s]+", text)
    try:
        x, y = map(float, parts)
    except ValueError:
        x = y = math.nan
    if not math.isfinite(x + y):
        raise InputError(f"{name}: the beam centre is {centre}. Give it as X,Y in pixels, such as 127.5,130.")
    return x, y


def _close_all(stacks: dict[Any, tuple[Stack, ExitStack]]) -> None:
    while stacks:
        stacks.popitem()[1][1].close()


class FrameReader:
    """Reads frames in any order, and keeps the last few stacks open until it is closed or forgotten."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[Path, str | None], tuple[Stack, ExitStack]] = {}
        self._masks: dict[str, NDArray[np.bool_]] = {}
        self._lock = Lock()
        self.close = weakref.finalize(self, _close_all, self._stacks)

    def _stack(self, path: Path, variable: str | None) -> Stack:
        if (path, variable) not in self._stacks:
            if len(self._stacks) == _OPEN_AT_ONCE:
                self._stacks.pop(next(iter(self._stacks)))[1].close()
            closing = ExitStack()
            self._stacks[path, variable] = closing.enter_context(open_stack(path, variable)), closing
        return self._stacks[path, variable][0]

    def length(self, path: Path, variable: str | None = None) -> int:
        """Return how many frames a file has."""
        with self._lock:
            return self._stack(path, variable).length

    def check_frame(self, path: Path, frame: int | None, variable: str | None = None) -> int:
        """Return the number of a frame that the file has. None stands for its only one."""
        length = self.length(path, variable)
        if frame is None and length > 1:
            raise InputError(f"{path} holds {length:,} frames. Say which is meant, from 0, with `frame`.")
        if not 0 <= (frame or 0) < length:
            raise InputError(
                f"{path} has no frame {frame}. Its frames count from 0 to {length - 1:,}: give one of them."
            )
        return frame or 0

    def _counts(self, path: Path, frame: int | None, variable: str | None) -> tuple[NDArray[Any], Stack]:
        frame = self.check_frame(path, frame, variable)
        with self._lock, reading(path, "diffraction patterns"):
            stack = self._stack(path, variable)
            return stack.frame(frame), stack

    def mask(self, name: str | Path | None) -> NDArray[np.bool_] | None:
        """Return the `(H, W)` pixels that a mask's file marks as missing."""
        if not name or str(name).lower() == NO_MASK:
            return None
        if (found := self._masks.get(str(name))) is None:
            if self.length(Path(name)) > 1:
                raise InputError(f"{name} holds several frames, but a mask is one. Save that alone.")
            found = self._counts(Path(name), 0, None)[0] != 0
            self._masks = {str(name): found}
        return found

    def read(self, path: Path, frame: int | None, options: Any) -> Diffraction:
        """Read one frame with the `PatternOptions`, and any `variable`."""
        (counts, stack), mask = self._counts(path, frame, options.get("variable")), self.mask(options.get("mask"))
        if mask is not None and mask.shape != counts.shape:
            raise InputError(
                f"The mask {options['mask']} has shape {mask.shape}, but the frames of {path} have {counts.shape}. "
                "Give the mask of that detector."
            )
        if stack.mask is not None:
            counts = np.where(stack.mask, np.nan if counts.dtype.kind == "f" else np.iinfo(counts.dtype).max, counts)
        try:
            return Diffraction(counts, mask, parse_centre(path, options.get("beam_centre")))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error


def read_diffraction(
    path: str | Path, frame: int | None = None, variable: str | None = None, **options: Unpack[PatternOptions]
) -> Diffraction:
    """Read one pattern. A stack needs its `frame`, from 0, and an HDF5 file of several arrays the `variable`."""
    reader = FrameReader()
    try:
        return reader.read(Path(path), frame, {"variable": variable, **options})
    finally:
        reader.close()
