"""What each axis of a bare k-space array means: as the user names them, or as the values show."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from nuvit_hf.io.errors import InputError

logger = logging.getLogger(__name__)

CARTESIAN_AXES = ("slice", "coil", "z", "y", "x")
TRAJECTORY_AXES = ("slice", "coil", "spoke", "sample")
SERIES_AXES = ("echo", "time")
CENTRE_SIDE = 48  # samples around k = 0 that are enough to tell coils from slices
MIN_SIDE = 8
MAX_COILS = 128
# Bounds on `unexplained_detail`.
COILS_BELOW = 0.6
NARROW_COILS_BELOW = 0.45
SLICES_ABOVE = 0.75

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


def named_axes(path: Path, values: Samples, axes: str, allowed: tuple[str, ...]) -> tuple[Samples, list[str]]:
    """Parse `--axes`, which may leave out axes of size 1. Only the first echo and time point are kept."""
    names = [name.removesuffix("s") for name in re.findall(r"\w+", axes.lower().replace("echoes", "echo"))]
    names = [_SYNONYMS.get(name, name) for name in names]
    needed = {"sample"} if "sample" in allowed else {"y", "x"}
    if len(set(names)) < len(names) or not needed <= set(names) <= {*allowed, *SERIES_AXES}:
        raise InputError(
            f"{path}: --axes {axes} does not describe k-space {'with' if 'sample' in allowed else 'without'} a "
            f"--trajectory. Name each axis once, from {', '.join(allowed + SERIES_AXES)}, and include "
            f"{' and '.join(sorted(needed))}."
        )
    if len(names) not in (values.ndim, values.squeeze().ndim):
        raise InputError(f"{path} has shape {values.shape}, but --axes {axes} names {len(names)} axes. Name each one.")
    return _first_of_series(path, values if len(names) == values.ndim else values.squeeze(), names)


def bart_axes(path: Path, values: Samples, first: tuple[str, str, str]) -> tuple[Samples, list[str]]:
    """Name BART's axes, given the names of the `first` three."""
    names = dict(enumerate(first)) | _BART_AXES
    return _first_of_series(path, values, [names.get(axis, "time") for axis in range(values.ndim)])


def arrange(values: NDArray[Any], names: list[str], order: tuple[str, ...]) -> NDArray[Any]:
    """Transpose named axes into `order`, where those that are absent get size 1."""
    names = names + [name for name in order if name not in names]
    return values.reshape(values.shape + (1,) * (len(names) - values.ndim)).transpose([names.index(n) for n in order])


def centred_inverse(values: Samples, axes: tuple[int, ...] = (-2, -1)) -> Samples:
    """Return the inverse Fourier transform, with the origin at `size // 2` on both sides."""
    return fft.fftshift(fft.ifftn(fft.ifftshift(values, axes), axes=axes), axes)


def middle(size: int, kept: int) -> slice:
    """Return up to `kept` indices around `size // 2`."""
    start = max(size // 2 - kept // 2, 0)
    return slice(start, start + kept)


def coils_or_slices(centre: Samples) -> list[str] | None:
    """Name the leading axes of the `(..., h, w)` middle of k-space, or return None if that is unclear.

    Noise and aliasing make coils look like slices. So a narrower band is tried too, and gaps rule out "slice".
    """
    height, width = centre.shape[-2:]
    bands = [centre, centre[..., middle(height, max(height // 3, MIN_SIDE)), middle(width, max(width // 3, MIN_SIDE))]]
    images = [np.abs(centred_inverse(band)) for band in bands]
    names = []
    for axis, size in enumerate(centre.shape[:-2]):
        wide, narrow = (unexplained_detail(np.moveaxis(image, axis, 0)) for image in images)
        if size > MAX_COILS or (min(wide, narrow) > SLICES_ABOVE and is_filled(centre)):
            names.append("slice")
        else:
            names.append("coil" if wide < COILS_BELOW or narrow < NARROW_COILS_BELOW else "")
    return names if "" not in names and len(set(names)) == len(names) else None


def is_filled(planes: Samples) -> bool:
    """Tell whether nearly every point of `(..., h, w)` k-space was measured."""
    return bool(planes.any(axis=tuple(range(planes.ndim - 2))).mean() > 0.97)


def unexplained_detail(images: NDArray[np.float32]) -> float:
    """Return how much of the difference in detail among `(n, ..., h, w)` magnitudes no smooth factor accounts for.

    Coils see one object through smooth factors, so at each pixel their n details are parallel to their n blurred
    values, and the share is near 0. Slices show different things, and it is near 1. It is NaN for equal images.
    """
    images = images / images.max()
    blurred = ndimage.gaussian_filter(images, 1.5, axes=(-2, -1))
    detail, blurred = (part[..., 1:-1, 1:-1] for part in (images - blurred, blurred))  # opposite edges mix at the rim

    def residual(direction: NDArray[np.float32]) -> float:
        along = (detail * direction).sum(axis=0) ** 2 / ((direction**2).sum(axis=0) + 1e-20)
        return float((detail**2).sum() - along.sum())

    constant = residual(np.sqrt((detail**2).sum(axis=(-2, -1), keepdims=True)))
    return residual(blurred) / constant if constant > 1e-3 * (detail**2).sum() else np.nan


def _first_of_series(path: Path, values: Samples, names: list[str]) -> tuple[Samples, list[str]]:
    first = values[tuple(0 if name in SERIES_AXES else slice(None) for name in names)]
    if first.size < values.size:
        logger.warning("%s holds %d echoes or time points. Only the first is read.", path, values.size // first.size)
    return first, [name for name in names if name not in SERIES_AXES]
