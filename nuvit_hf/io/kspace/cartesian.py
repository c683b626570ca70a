"""Cartesian k-space from an array with named axes: moving its two centres, and the signs of where they are."""

import numpy as np
import scipy

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import check_size
from nuvit_hf.io.kspace.axes import (
    CARTESIAN_AXES,
    SINGLE,
    Samples,
    arrange,
    bart_names,
    centred_inverse,
    first_of_series,
    middle,
)
from nuvit_hf.io.kspace.bare import BareArray, Profile, energy_profiles, entropy, is_peaked, sampled_centre

FREQUENCIES = ("z", "y", "x")


def per_axis(centre: str) -> list[str]:
    """Spell out a centre for z, y and x."""
    places = centre.split(",")
    return places * 3 if len(places) == 1 else ["middle", *places][-3:]


def with_centred_kspace(array: BareArray, names: list[str], centre: str) -> Samples:
    """Return `(slices, coils, kz, H, W)`, with k = 0 brought from `centre` to index `size // 2`."""
    values = arrange(*first_of_series(array.values, names), CARTESIAN_AXES)
    for axis, place in zip((-3, -2, -1), per_axis(centre), strict=True):
        if (size := values.shape[axis]) == 1 or place == "middle":
            continue
        if not place.isdecimal():
            values = np.roll(values, size // 2 - index_of(place, size), axis)
            continue
        if (index := int(place)) >= size:
            raise InputError(f"{array.path} has no index {index} on an axis of {size}. Pass another --kspace-centre.")
        half, padding = max(index, size - index), [(0, 0)] * values.ndim
        padding[axis] = half - index, half - (size - index)
        check_size(array.path, [length + sum(added) for length, added in zip(values.shape, padding, strict=True)])
        values = np.pad(values, padding)
    return values


def with_centred_image(values: Samples, centre: str) -> Samples:
    """Move the object of centred `(..., kz, H, W)` k-space from `centre` to the middle of its image."""
    for axis, place in zip((-3, -2, -1), per_axis(centre), strict=True):
        if place == "corner" and (size := values.shape[axis]) > 1:
            ramp = np.exp(2j * np.pi * (np.arange(size) - size // 2) * (size // 2) / size).astype(np.complex64)
            values = values * ramp.reshape(-1, *[1] * (-axis - 1))
    return values


def partitions_to_slices(values: Samples, kept: int | None = None) -> Samples:
    """Transform `(slabs, coils, kz, H, W)` to `(slices, coils, H, W)`, with the middle `kept` slices of each slab."""
    if (depth := values.shape[2]) > 1:
        values = centred_inverse(values, (2,))[:, :, middle(depth, kept or depth)]
    return values.swapaxes(1, 2).reshape(-1, values.shape[1], *values.shape[-2:])


def index_of(place: str, size: int) -> int:
    """Return the index of k = 0 that one axis's `kspace_centre` stands for."""
    offsets = {"middle": 0, "corner": -(size // 2)}
    return int(place) if place.isdecimal() else size // 2 + (offsets[place] if place in offsets else int(place))


def place_of_peak(energy: Profile) -> str:
    """Return the `kspace_centre` of one axis, as far as one file shows it."""
    size, peak = len(energy), int(energy.argmax())
    slack = max(size // 64, 1)  # the object's phase moves the peak a little
    if abs(peak - size // 2) <= slack:
        return "middle"
    if min(peak, size - peak) <= slack:
        return "corner"
    measured = energy[energy > 0][:: 1 if peak < size // 2 else -1]
    is_cut_short = measured[:2].sum() >= 3 * measured[-2:].sum()  # a rolled axis joins up at its ends
    return str(peak) if is_cut_short else f"{peak - size // 2:+d}"


def wrapping(values: Samples) -> list[int]:
    """Return for z, y and x: 1 if the image has bright edges and a dark middle, -1 for the reverse, or else 0."""
    signs = []
    for energy in energy_profiles(centred_inverse(sampled_centre(values), (-3, -2, -1)))[-3:]:
        profile = np.sqrt(energy)
        edge, centre, bright = profile[0], profile[len(profile) // 2], profile.max() / 2
        signs.append(int(edge > max(bright, 2 * centre)) - int(centre > max(bright, 2 * edge)))
    return signs


def refuse_other_axes(array: BareArray, names: list[str]) -> None:
    """Stop if the energy gathers along two axes, but not along both of those that are named y and x."""
    peaked = array.peaked_axes
    if len(peaked) >= 2 and not {"y", "x"} <= {names[axis] for axis in peaked}:
        raise InputError(
            f"{array.path} has shape {array.stored.shape} and is read as {','.join(x for x in names if x != SINGLE)}, "
            f"but its frequencies run along the axes {peaked[-2]} and {peaked[-1]}, from 0. Name its axes with --axes."
        )


def bart_layout(shape: tuple[int, ...], third: str) -> list[str]:
    """Name the axes of BART's Cartesian layout. In 2D data, one of the first three has size 1."""
    if len(shape) > 2 and shape[2] > 1 and 1 in shape[:2]:
        return bart_names(shape, ("z", "y", "x") if shape[0] == 1 else ("y", "z", "x"))
    return bart_names(shape, ("y", "x", third))


def bart_third_axis(array: BareArray) -> str:
    """Tell a third frequency, "z", from the slices that are often stacked there, of which one may be far brighter."""
    energy = array.profiles[2]
    if place_of_peak(energy) != "middle" or not is_peaked(energy):
        return "slice"
    planes = sampled_centre(np.moveaxis(array.values, (2, 0, 1), (-3, -2, -1)))
    if entropy(energy) > entropy(energy_profiles(scipy.fft.fft(planes, axis=-3))[-3]):
        return "slice"
    peak = int(energy.argmax())
    if energy.take([peak - 1, peak + 1], mode="wrap").sum() > 2 * (energy[0] + energy[-1]):
        return "z"
    # Beside the peak the energy is level. In 3D k-space that is noise, whereas each slice has a peak of its own.
    return "slice" if all(map(is_peaked, energy_profiles(planes[..., 0, :, :])[-2:])) else "z"
