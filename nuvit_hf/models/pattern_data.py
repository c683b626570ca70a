"""A diffraction pattern in memory, as the readers return it and the processor takes it."""

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_SIDE = 16
_MOST_MASKED = 0.95


@dataclass(frozen=True)
class Diffraction:
    """One frame of a detector. It is already a spectrum, so the processor does not transform it.

    Attributes:
        counts: `(H, W)`, in any unit and of the type that the detector wrote. Negative values, NaN, infinity and an
            integer type's maximum are missing data.
        mask: `(H, W)`, and not zero where more pixels are missing, such as behind the beam stop.
        beam_centre: (x, y) in pixels: the column and then the row, with the first pixel's centre at 0. With None, it is
            found from Friedel symmetry.
    """

    counts: NDArray[Any]
    mask: NDArray[Any] | None = None
    beam_centre: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        shape = tuple(np.shape(self.counts))
        if len(shape) != 2 or min(shape) < MIN_SIDE or np.asarray(self.counts).dtype.kind not in "buif":
            raise ValueError(
                f"An array of shape {shape} and type {np.asarray(self.counts).dtype} is not one diffraction pattern. "
                f"Give real counts of shape (H, W), with at least {MIN_SIDE} pixels a side."
            )
        if self.mask is not None and tuple(np.shape(self.mask)) != shape:
            raise ValueError(
                f"The pattern has shape {shape}, but its mask {tuple(np.shape(self.mask))}. Give a mask that fits."
            )
        if self.beam_centre is not None:
            x, y = self.beam_centre
            if not (-0.5 <= x <= shape[1] - 0.5 and -0.5 <= y <= shape[0] - 0.5):
                raise ValueError(
                    f"The beam centre {x:g},{y:g} is outside the frame of {shape[1]} columns and {shape[0]} rows. "
                    "Give --beam-centre as X,Y in pixels, with the column first."
                )

    def measured(self) -> NDArray[np.bool_]:
        """Return the `(H, W)` pixels that hold data, and refuse a pattern that has next to none."""
        counts = np.asarray(self.counts)
        if counts.dtype.kind == "b":
            valid = np.ones(counts.shape, bool)
        else:
            valid = counts < missing_from(counts.dtype)
            if counts.dtype.kind != "u":
                valid &= counts >= 0
        if self.mask is not None:
            valid &= np.logical_not(self.mask)
        if (masked := 1 - np.count_nonzero(valid) / valid.size) > _MOST_MASKED:
            raise ValueError(
                f"{masked:.0%} of this pattern's pixels are masked, negative, NaN or at their type's maximum. Leave it "
                "out or, if it has a --mask, check that the mask is 0 where pixels are good."
            )
        return valid


def missing_from(dtype: np.dtype) -> float:
    """Return the lowest value that marks a missing pixel. Detectors write gaps as -1 and dead pixels as -2, which an
    unsigned type holds as its two highest values."""
    return np.inf if dtype.kind == "f" else np.iinfo(dtype).max - (dtype.kind == "u" and dtype.itemsize > 1)


def packed_mask(mask: NDArray[Any]) -> str:
    """Return an `(H, W)` mask as text that a processor's JSON file can hold."""
    return base64.b64encode(zlib.compress(np.packbits(mask != 0).data)).decode()


@dataclass(frozen=True)
class Detector:
    """What a model keeps of how its training patterns were taken.

    Attributes:
        reach: The radius of the polar views, in halves of a frame's side.
        shape: The `(H, W)` of the frames that the mask and the centre were given for.
        mask, beam_centre: What such a frame gets if it has none of its own. The mask is a `packed_mask`.
    """

    reach: float = 1.0
    shape: Sequence[int] = ()
    mask: str | None = None
    beam_centre: Sequence[float] | None = None

    @cached_property
    def _mask(self) -> NDArray[np.bool_] | None:
        if self.mask is None:
            return None
        bits = zlib.decompressobj().decompress(base64.b64decode(self.mask), math.prod(self.shape) // 8 + 1)
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=math.prod(self.shape)).reshape(self.shape).view(bool)

    def completed(self, pattern: Diffraction) -> Diffraction:
        """Give a pattern from this detector the mask and the centre that it lacks."""
        if np.shape(pattern.counts) != tuple(self.shape):
            return pattern
        centre: Any = self.beam_centre if pattern.beam_centre is None else pattern.beam_centre
        return Diffraction(pattern.counts, self._mask if pattern.mask is None else pattern.mask, centre)
