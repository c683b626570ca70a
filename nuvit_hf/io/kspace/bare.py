"""A bare complex array, whose file does not say how to read it, and what its values show of that."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.axes import MIN_SIDE, Samples, centred_inverse, check_samples, middle
from nuvit_hf.io.kspace.options import Stated

CENTRE_SIDE = 48  # samples around k = 0 that are enough to tell coils from slices
MAX_COILS = 128
# Bounds on `_unexplained_detail`: for a vote on a set's axes, and for refusing a file of the set.
_COILS_BELOW, _NARROW_COILS_BELOW, _SLICES_ABOVE = 0.6, 0.45, 0.75
_PLAINLY_COILS_BELOW, _PLAINLY_SLICES_ABOVE = 0.35, 0.85

Profile = NDArray[np.float64]  # the energy at each index of one axis


@dataclass
class BareArray:
    """Complex values as they are stored, the user's options for them, and any `(..., 2)` points of a trajectory."""

    path: Path
    stored: NDArray[Any]
    stated: Stated
    points: NDArray[np.float64] | None = None
    is_bart: bool = False

    @cached_property
    def values(self) -> Samples:
        return check_samples(self.path, self.stored)

    @cached_property
    def profiles(self) -> list[Profile]:
        return energy_profiles(self.values)

    @cached_property
    def peaked_axes(self) -> list[int]:
        """The axes along which the energy gathers at one index, as it does along a frequency."""
        return [axis for axis, energy in enumerate(self.profiles) if len(energy) >= MIN_SIDE and is_peaked(energy)]

    def not_cartesian(self) -> InputError:
        return InputError(
            f"{self.path}: the array of shape {self.stored.squeeze().shape} does not look like Cartesian k-space, "
            "whose energy gathers at one point. For radial or spiral data pass --trajectory. Complex images need "
            "--complex-as images, and a model with `full_turn: true`. To insist, pass --complex-as kspace and --axes."
        )


def energy_profiles(values: Samples) -> list[Profile]:
    """Return the energy along each axis."""
    energy, profiles = np.square(np.abs(values), dtype=np.float64), []
    for _ in range(values.ndim):
        profiles.append(energy.sum(tuple(range(1, energy.ndim))))
        energy = energy.sum(0)
    return profiles


def is_peaked(energy: Profile) -> bool:
    """Tell whether the energy above the noise floor gathers around one index, as it does around k = 0."""
    if energy.argmax() == 0 and energy[-2:].sum() < 0.1 * energy[1:3].sum():  # compressed coils, strongest first
        return False
    measured = np.sort(energy[energy > 0])
    if not len(measured) or energy.max() <= 4 * measured[(len(measured) - 1) // 2]:
        return False
    excess = (energy - measured[len(measured) // 4]).clip(min=0)
    return len(energy) > 1 and bool(abs(scipy.fft.fft(excess)[1]) > 0.7 * excess.sum())


def entropy(energy: NDArray[np.floating]) -> float:
    """Return the logarithm of the number of places over which energy is spread."""
    return float(scipy.special.entr(energy / energy.sum()).sum())


def is_image(planes: Samples) -> bool:
    """Tell `(..., H, W)` planes whose energy is spread far more widely than that of their transforms."""
    strongest = planes[np.unravel_index(np.abs(planes).argmax(), planes.shape)[:-2]].astype(np.complex128)
    return entropy(np.abs(strongest) ** 2) > entropy(np.abs(scipy.fft.fft2(strongest)) ** 2) + 1


def falls_off(plane: NDArray[Any]) -> bool:
    """Tell `(H, W)` k-space, which keeps falling far from its peak, from a bright target in level clutter."""
    amplitude = np.abs(plane)
    peak = np.unravel_index(amplitude.argmax(), plane.shape)
    y, x = (np.roll(np.abs(scipy.fft.fftfreq(size)), index) for size, index in zip(plane.shape, peak, strict=True))
    radius = np.where(amplitude > 0, np.hypot(y[:, None], x), np.nan)
    inner, outer = amplitude[(radius >= 1 / 8) & (radius < 1 / 4)], amplitude[radius >= 3 / 8]
    return not (len(inner) and len(outer)) or bool(np.median(inner) > 1.3 * np.median(outer))


def coils_or_slices(centre: Samples, plainly: bool = False) -> list[str]:
    """Name each leading axis of the `(..., h, w)` middle of k-space: "coil", "slice", or "" if that is unclear.

    Noise and aliasing make coils look like slices. So a narrower band is tried too, and gaps rule out "slice".
    """
    names = ["slice" if size > MAX_COILS else "" for size in centre.shape[:-2]]
    if not (axes := [axis for axis, size in enumerate(centre.shape[:-2]) if 1 < size <= MAX_COILS]):
        return names
    height, width = centre.shape[-2:]
    bands = [centre, centre[..., middle(height, max(height // 3, MIN_SIDE)), middle(width, max(width // 3, MIN_SIDE))]]
    images = [np.abs(centred_inverse(band)) for band in bands]
    for axis in axes:
        wide, narrow = (_unexplained_detail(np.moveaxis(image, axis, 0)) for image in images)
        if min(wide, narrow) > (_PLAINLY_SLICES_ABOVE if plainly else _SLICES_ABOVE) and _is_filled(centre):
            names[axis] = "slice" if not plainly or _are_in_phase(np.moveaxis(centre, axis, 0)) else ""
        elif wide < _PLAINLY_COILS_BELOW or (not plainly and (wide < _COILS_BELOW or narrow < _NARROW_COILS_BELOW)):
            names[axis] = "coil"
    return names


def sampled_centre(values: Samples) -> Samples:
    """Return the middle of centred `(..., H, W)` k-space, cut down to the fully sampled block if there is one."""
    centre = values[..., middle(values.shape[-2], CENTRE_SIDE), middle(values.shape[-1], CENTRE_SIDE)]
    for side in range(CENTRE_SIDE, MIN_SIDE, -2):
        if _is_filled(block := centre[..., middle(centre.shape[-2], side), middle(centre.shape[-1], side)]):
            return block
    return centre


def _are_in_phase(planes: Samples) -> bool:
    """Tell whether `(n, ...)` parts of k-space add up nearly in full, as one coil's slices do, and coils do not."""
    flat = planes.reshape(len(planes), -1).astype(np.complex128)
    return bool(np.linalg.norm(flat.sum(0)) > 0.7 * np.linalg.norm(flat, axis=1).sum())


def _is_filled(planes: Samples) -> bool:
    """Tell whether nearly every point of `(..., h, w)` k-space was measured."""
    return bool(planes.any(axis=tuple(range(planes.ndim - 2))).mean() > 0.97)


def _unexplained_detail(images: NDArray[np.float32]) -> float:
    """Return how much of the difference in detail among `(n, ..., h, w)` magnitudes no smooth factor accounts for.

    Coils see one object through smooth factors, so at each pixel their n details are parallel to their n blurred
    values, and the share is near 0. Slices show different things, and it is near 1. It is NaN for equal images.
    """
    images = images / (images.max() or 1)
    blurred = scipy.ndimage.gaussian_filter(images, 1.5, axes=(-2, -1))
    detail, blurred = (part[..., 1:-1, 1:-1] for part in (images - blurred, blurred))  # opposite edges mix at the rim

    def residual(direction: NDArray[np.float32]) -> float:
        along = (detail * direction).sum(axis=0) ** 2 / ((direction**2).sum(axis=0) + 1e-20)
        return float((detail**2).sum() - along.sum())

    constant = residual(np.sqrt((detail**2).sum(axis=(-2, -1), keepdims=True)))
    return residual(blurred) / constant if constant > 1e-3 * (detail**2).sum() else np.nan
