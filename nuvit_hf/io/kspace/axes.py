"""What each axis of a bare k-space array means, by name."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError

logger = logging.getLogger(__name__)

CARTESIAN_AXES = ("slice", "coil", "z", "y", "x")
TRAJECTORY_AXES = ("slice", "coil", "spoke", "sample")
SERIES_AXES = ("echo", "time")
MIN_SIDE = 8
SINGLE = "1"  # names an axis of size 1

_SYNONYMS = {"kx": "x", "ky": "y", "kz": "z", "channel": "coil", "shot": "spoke", "arm": "spoke", "frame": "time"}
_BART_AXES = {3: "coil", 13: "slice"}

Samples = NDArray[np.complex64]


def check_samples(path: Path, values: NDArray[Any]) -> Samples:
    """Return k-space in single precision, unless it is all zero or not finite."""
    with np.errstate(over="ignore"):
        values = values.astype(np.complex64, copy=False)
    if not np.isfinite(values).all():
        raise InputError(f"{path}: the k-space holds NaN or infinite values. Write 0 where nothing was measured.")
    if not values.any():
        raise InputError(f"{path}: the k-space is all zero. Export the scan again, or leave it out.")
    return values


def axis_names(path: Path, shape: tuple[int, ...], axes: str, allowed: tuple[str, ...]) -> list[str]:
    """Parse `--axes`, which may leave out axes of size 1, into a name for each axis of `shape`."""
    names = [name.removesuffix("s") for name in re.findall(r"\w+", axes.lower().replace("echoes", "echo"))]
    names = [_SYNONYMS.get(name, name) for name in names]
    named, needed = [name for name in names if name != SINGLE], {"sample"} if "sample" in allowed else {"y", "x"}
    if len(set(named)) < len(named) or not needed <= set(named) <= {*allowed, *SERIES_AXES}:
        raise InputError(
            f"{path}: --axes {axes} does not describe k-space {'with' if 'sample' in allowed else 'without'} a "
            f"--trajectory. Name each axis once, from {', '.join(allowed + SERIES_AXES)}, and include "
            f"{' and '.join(sorted(needed))}."
        )
    count, rest = len(names), iter(names)
    if count == sum(size > 1 for size in shape):
        names = [next(rest) if size > 1 else SINGLE for size in shape]
    names += [SINGLE] * (len(shape) - len(names))
    if len(names) > len(shape) or any(size > 1 for size, name in zip(shape, names, strict=True) if name == SINGLE):
        raise InputError(f"{path} has shape {shape}, but --axes {axes} names {len(named)} axes. Name each one.")
    return names


def bart_names(shape: tuple[int, ...], first: tuple[str, str, str]) -> list[str]:
    """Name BART's axes, given the names of the `first` three."""
    names = dict(enumerate(first)) | _BART_AXES
    if first[2] == "slice" and len(shape) > 13 and shape[13] > 1:
        names[2] = "z"  # the slices have their own axis
    return [names.get(axis, "time") if size > 1 else SINGLE for axis, size in enumerate(shape)]


def first_of_series(values: Samples, names: list[str]) -> tuple[Samples, list[str]]:
    """Keep only the first echo and time point, and drop the axes that have no name of their own."""
    dropped = (*SERIES_AXES, SINGLE)
    return values[tuple(0 if x in dropped else slice(None) for x in names)], [x for x in names if x not in dropped]


def warn_of_series(path: Path, shape: tuple[int, ...], names: list[str]) -> None:
    """Say what `first_of_series` leaves out."""
    if (count := math.prod(size for size, name in zip(shape, names, strict=True) if name in SERIES_AXES)) > 1:
        logger.warning("%s holds %d echoes or time points. Only the first is read.", path, count)


def arrange(values: NDArray[Any], names: list[str], order: tuple[str, ...]) -> NDArray[Any]:
    """Transpose named axes into `order`, where those that are absent get size 1."""
    names = names + [name for name in order if name not in names]
    return values.reshape(values.shape + (1,) * (len(names) - values.ndim)).transpose([names.index(n) for n in order])


def centred_inverse(values: Samples, axes: tuple[int, ...] = (-2, -1)) -> Samples:
    """Return the inverse Fourier transform, with the origin at `size // 2` on both sides."""
    return scipy.fft.fftshift(scipy.fft.ifftn(scipy.fft.ifftshift(values, axes), axes=axes), axes)


def middle(size: int, kept: int) -> slice:
    """Return up to `kept` indices around `size // 2`."""
    start = max(size // 2 - kept // 2, 0)
    return slice(start, start + kept)
