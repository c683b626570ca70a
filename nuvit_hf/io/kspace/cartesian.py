"""Cartesian k-space from a bare array, whose image axes and centre show in where its energy lies."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.axes import (
    CARTESIAN_AXES,
    CENTRE_SIDE,
    MIN_SIDE,
    Samples,
    arrange,
    bart_axes,
    centred_inverse,
    coils_or_slices,
    is_filled,
    middle,
    named_axes,
)
from nuvit_hf.models.mri_data import KSpace


def cartesian_kspace(path: Path, values: Samples, axes: str | None) -> KSpace:
    """Read an array of any axis order, with k = 0 anywhere and the image's origin in its middle or its corner."""
    values, names = named_axes(path, values, axes, CARTESIAN_AXES) if axes else _find_axes(path, values.squeeze())
    values = arrange(values, names, CARTESIAN_AXES)
    _refuse_image(path, values)
    for axis in -3, -2, -1:
        values = _centre_frequency(values, axis)
    return KSpace(partitions_to_slices(_centre_object(values)))


def bart_kspace(path: Path, values: Samples) -> KSpace:
    """Read BART's layout, which fixes the axes and the centre. One of the first three axes has size 1 in 2D data."""
    if values.ndim < 3 or values.shape[2] == 1:
        first = "y", "x", "z"
    elif values.shape[0] == 1:
        first = "z", "y", "x"
    else:
        first = ("y", "z", "x") if values.shape[1] == 1 else ("y", "x", "z")
    values = arrange(*bart_axes(path, values, first), CARTESIAN_AXES)
    _refuse_image(path, values)
    if not all(_is_peaked(_energy(values, axis)) for axis in (-2, -1)):
        raise _not_cartesian(path, values)
    if not _is_peaked(_energy(values, -3)):  # slices are often stacked there too
        return KSpace(_merge_slices(values))
    return KSpace(partitions_to_slices(values))


def partitions_to_slices(values: Samples, kept: int | None = None) -> Samples:
    """Transform `(slabs, coils, kz, H, W)` to `(slices, coils, H, W)`, with the middle `kept` slices of each slab."""
    depth = values.shape[2]
    return _merge_slices(centred_inverse(values, (2,))[:, :, middle(depth, kept or depth)] if depth > 1 else values)


def _merge_slices(values: Samples) -> Samples:
    return values.swapaxes(1, 2).reshape(-1, values.shape[1], *values.shape[-2:])


def _find_axes(path: Path, values: Samples) -> tuple[Samples, list[str]]:
    peaked = [axis for axis, size in enumerate(values.shape) if size >= MIN_SIDE and _is_peaked(_energy(values, axis))]
    if len(peaked) < 2:
        raise _not_cartesian(path, values)
    others = None
    if len(peaked) == 2:
        planes = np.moveaxis(values, peaked, (-2, -1))
        _refuse_image(path, planes)
        others = coils_or_slices(_sampled_centre(_centre_frequency(_centre_frequency(planes, -2), -1)))
    if others is None:
        spatial, rest = iter("zyx"[-len(peaked) :]), iter(("coil", "slice", "time"))
        example = ",".join(next(spatial if axis in peaked else rest, "echo") for axis in range(values.ndim))
        raise InputError(
            f"{path} has shape {values.shape}, and its values do not show which axes are coils, slices or a third "
            f"frequency. Name them from {', '.join(CARTESIAN_AXES)}, time and echo, such as --axes {example}."
        )
    return planes, [*others, "y", "x"]


def _energy(values: Samples, axis: int) -> NDArray[np.float64]:
    """Return the energy at each index of one axis."""
    others = tuple(other for other in range(values.ndim) if other != axis % values.ndim)
    return np.square(np.abs(values), dtype=np.float64).sum(axis=others)


def _is_peaked(energy: NDArray[np.float64]) -> bool:
    """Tell whether the energy above the noise floor gathers around one index, as it does around k = 0."""
    if energy.argmax() == 0 and energy[-2:].sum() < 0.1 * energy[1:3].sum():  # compressed coils, strongest first
        return False
    measured = energy[energy > 0]
    excess = (energy - np.quantile(measured, 0.25)).clip(min=0)
    return bool(energy.max() > 4 * np.median(measured) and abs(fft.fft(excess)[1]) > 0.7 * excess.sum())


def _refuse_image(path: Path, values: Samples) -> None:
    """Refuse `(..., H, W)` planes whose energy is spread far more widely than that of their transforms."""
    strongest = values[np.unravel_index(np.abs(values).argmax(), values.shape)[:-2]].astype(np.complex128)
    energies = (np.abs(plane) ** 2 for plane in (strongest, fft.fft2(strongest)))
    stored, transformed = (special.entr(energy / energy.sum()).sum() for energy in energies)
    if stored > transformed + 1:
        raise _not_cartesian(path, values)


def _not_cartesian(path: Path, values: Samples) -> InputError:
    return InputError(
        f"{path}: the array of shape {values.squeeze().shape} does not look like Cartesian k-space, whose energy "
        "gathers at one point. For radial or spiral data pass --trajectory. Complex images need a model or recipe "
        "with `full_turn: true`."
    )


def _centre_frequency(values: Samples, axis: int) -> Samples:
    """Bring the peak to `size // 2`, by zero-filling if one side was cut short (partial Fourier), else by rolling."""
    energy = _energy(values, axis)
    size, peak = len(energy), int(energy.argmax())
    slack = max(size // 64, 1)  # the object's phase moves the peak a little
    if abs(peak - size // 2) <= slack or not _is_peaked(energy):
        return values
    if min(peak, size - peak) <= slack:
        return fft.fftshift(values, axis)
    measured = energy[energy > 0][:: 1 if peak < size // 2 else -1]
    if measured[:2].sum() < 3 * measured[-2:].sum():
        return np.roll(values, size // 2 - peak, axis)
    half, padding = max(peak, size - peak), [(0, 0)] * values.ndim
    padding[axis] = half - peak, half - (size - peak)
    return np.pad(values, padding)


def _centre_object(values: Samples) -> Samples:
    """Move an object that wraps around the image's edges to its middle, as `fft2` without `ifftshift` calls for."""
    images = np.abs(centred_inverse(_sampled_centre(values), (-3, -2, -1)))
    votes = {}  # 1 if the edge is bright and the middle dark, -1 for the reverse, 0 if unclear
    for axis in -3, -2, -1:
        profile = np.sqrt(_energy(images, axis))
        edge, centre, bright = profile[0], profile[len(profile) // 2], profile.max() / 2
        votes[axis] = int(edge > max(bright, 2 * centre)) - int(centre > max(bright, 2 * edge))
    for axis, vote in votes.items():
        if (vote or sum(votes.values())) > 0:
            size = values.shape[axis]
            ramp = np.exp(2j * np.pi * (np.arange(size) - size // 2) * (size // 2) / size).astype(np.complex64)
            values = values * ramp.reshape(-1, *[1] * (-axis - 1))
    return values


def _sampled_centre(values: Samples) -> Samples:
    """Return the middle of centred `(..., H, W)` k-space, cut down to the fully sampled block if there is one."""
    centre = values[..., middle(values.shape[-2], CENTRE_SIDE), middle(values.shape[-1], CENTRE_SIDE)]
    for side in range(CENTRE_SIDE, MIN_SIDE, -2):
        if is_filled(block := centre[..., middle(centre.shape[-2], side), middle(centre.shape[-1], side)]):
            return block
    return centre
