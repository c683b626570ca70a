"""Whether a set of complex `.npy` files holds k-space or complex images, such as radar's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.bare import BareArray, falls_off, is_image


def are_complex_images(arrays: Sequence[BareArray]) -> bool:
    """Decide from a sample. In k-space every file peaks at one place, and an image's bright targets lie anywhere."""
    if any(x.path.suffix.lower() != ".npy" or x.stated or not _is_shaped_like_image(x.stored) for x in arrays):
        return False
    arrays = [array for array in arrays if array.stored.any() and np.isfinite(array.stored).all()]
    if 2 * sum(map(_is_radial, arrays)) >= len(arrays):
        return False
    places = np.array([place for array in arrays if (place := _place_of_peak(array)) is not None]).reshape(-1, 2)
    distances = np.abs(places[:, None] - places)
    together = (np.minimum(distances, 1 - distances).max(2) <= 1 / 8).sum(1).max(initial=0)
    if 4 * together >= 3 * len(arrays):
        if any(array.stored.ndim > 2 or falls_off(array.stored) for array in arrays):
            return False
        raise InputError(
            f"{arrays[0].path} may be noisy k-space, or a complex image with a bright target in its middle. "
            "Pass --complex-as kspace or --complex-as images."
        )
    return not any(map(is_plainly_kspace, (array.stored for array in arrays)))


def is_plainly_kspace(values: NDArray[Any]) -> bool:
    """Tell an `(H, W)` array that peaks in its very middle or corner, and falls off from there as k-space does."""
    if values.ndim != 2:
        return False
    peak = divmod(int(np.abs(values).argmax()), values.shape[1])
    if peak not in ((0, 0), (values.shape[0] // 2, values.shape[1] // 2)) or not np.isfinite(values).all():
        return False
    return bool(values.any()) and _place_of_peak(BareArray(Path(), values, {})) is not None and falls_off(values)


def _is_shaped_like_image(values: NDArray[Any]) -> bool:
    return values.ndim == 2 or (values.ndim == 3 and bool({values.shape[0], values.shape[2]} & {1, 3}))


def _is_radial(array: BareArray) -> bool:
    """Tell spokes, whose energy gathers along the readout alone, and mostly in a few samples."""
    if len(array.peaked_axes) != 1:
        return False
    energy = np.sort(array.profiles[array.peaked_axes[0]])[::-1]
    return bool(energy[: len(energy) // 16 + 1].sum() >= energy.sum() / 2)


def _place_of_peak(array: BareArray) -> list[float] | None:
    """Return where the energy gathers, as fractions of the two sides, if it does so as in Cartesian k-space."""
    axes = array.peaked_axes
    if len(axes) != 2 or is_image(np.moveaxis(array.values, axes, (-2, -1))):
        return None
    return [array.profiles[axis].argmax() / len(array.profiles[axis]) for axis in axes]
