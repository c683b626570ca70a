"""Trajectories in their stated units, and the samples of a bare array that they belong to."""

import math
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.axes import Samples, arrange
from nuvit_hf.io.kspace.options import MAX_MATRIX, MIN_MATRIX, Stated
from nuvit_hf.models.mri_data import KSpace

TRAJECTORY_UNITS = {"cycles_per_pixel": "±0.5", "radians_per_pixel": "±π", "cycles_per_fov": "±matrix/2"}
OVERSHOOT = 0.03  # of the band's edge, which measured trajectories pass a little
MIN_REACH = 0.2  # of the band's edge; cycles taken for radians reach 0.16

Points = NDArray[np.float64]  # (..., 2), along the image's two axes
Radians = NDArray[np.float32]  # the same, in radians per pixel


def trajectory_points(path: Path, stored: NDArray[Any]) -> Points:
    """Return `(..., 2)` points from kx + i·ky, or from an axis of components in the order of the image's axes."""
    stored = stored.squeeze()
    if stored.dtype.kind not in "iufc" or not np.isfinite(stored).all() or not stored.any():
        raise InputError(f"{path}: the trajectory is all zero, or not all finite numbers. Export it again.")
    if stored.imag.any():
        return np.stack([stored.imag, stored.real], axis=-1).astype(np.float64)
    ends = [axis for count in (2, 3) for axis in (-1, 0, -2) if stored.ndim > 1 and stored.shape[axis] == count]
    if not ends:
        raise InputError(
            f"{path}: the trajectory has shape {stored.shape}. Save it as kx + i·ky, or with an axis of 2 components."
        )
    points = np.moveaxis(stored.real, ends[0], -1).astype(np.float64)
    if points.shape[-1] == 3:
        reach = np.abs(points).reshape(-1, 3).max(axis=0)
        if reach.min() > 1e-6 * reach.max():
            raise InputError(f"{path}: the trajectory is 3D, and only 2D ones are read. Reconstruct it to NIfTI first.")
        return np.delete(points, reach.argmin(), axis=-1)
    return points


def sampled_kspace(path: Path, values: Samples, names: list[str], radians: Radians, shape: tuple[int, int]) -> KSpace:
    """Pair samples, whose axes have these names from `TRAJECTORY_AXES`, with their points."""
    along = [names[axis] for axis in trajectory_axes(path, values, names, radians)]
    within = [name for name in along if name != "slice"]
    values = arrange(values, names, ("slice", "coil", *within, *(set(names) - {"slice", "coil", *within})))
    if "slice" in along:
        radians = np.moveaxis(radians, along.index("slice"), 0).reshape(len(values), -1, 2)
    return KSpace(values.reshape(*values.shape[:2], -1), radians if "slice" in along else radians.reshape(-1, 2), shape)


def to_radians(
    path: Path, points: Points, stated: Stated, shape: tuple[int, int] | None = None
) -> tuple[Radians, tuple[int, int]]:
    """Convert points from their `trajectory_unit`.

    Returns:
        The points, and the image's `(H, W)`: the stated `matrix`, else `shape`, else what their spacing supports.
    """
    unit, shape = stated.get("trajectory_unit"), (int(stated["matrix"]),) * 2 if "matrix" in stated else shape
    found = f"{path}: the trajectory runs from {points.min():.4g} to {points.max():.4g}"
    choices = ", ".join(f"{name} ({band})" for name, band in TRAJECTORY_UNITS.items())
    if unit not in TRAJECTORY_UNITS:
        cause = "its unit is not stated" if unit is None else f"'{unit}' is not a known unit"
        raise InputError(f"{found}, and {cause}. Pass --trajectory-unit with one of: {choices}.")
    if unit == "cycles_per_fov":
        side = 2 * math.ceil(np.abs(points).max() - 0.01)
        cycles = points / (shape or max(side, MIN_MATRIX))
    else:
        cycles = points / (2 * np.pi if unit == "radians_per_pixel" else 1)
        side = 0 if shape else 2 * round(0.5 / max(float(np.median(np.abs(_readout_steps(cycles)))), 1e-9))
    is_radians = unit == "cycles_per_fov" and np.abs(points).max() <= np.pi * (1 + OVERSHOOT)  # or under 7 pixels
    if is_radians or not MIN_REACH <= 2 * np.abs(cycles).max() <= 1 + OVERSHOOT:
        matrix = f" and a matrix of {shape[0]}" if shape and unit == "cycles_per_fov" else ""
        raise InputError(f"{found}, which does not fit {unit}{matrix}. Rescale it, or choose among: {choices}.")
    if shape is None and unit != "cycles_per_fov" and _is_curved(_readout_steps(cycles)):
        raise InputError(f"{path}: the readouts curve, so their spacing does not give the image's side. Pass --matrix.")
    if shape is None and not MIN_MATRIX <= side <= MAX_MATRIX:
        raise InputError(f"{found}, and in {unit} suggests an image of side {side}. Check the unit, or pass --matrix.")
    cycles = np.where(np.abs(cycles) > 0.5 + 1e-6, cycles - cycles.round(), cycles)  # the spectrum is periodic
    edge = np.nextafter(np.float32(np.pi), np.float32(0))
    return (2 * np.pi * cycles).astype(np.float32).clip(-edge, edge), shape or (side, side)


def _readout_steps(points: Points) -> NDArray[np.complex128]:
    """Return the `(..., samples - 1)` complex steps along the readout, the axis where the radius varies most."""
    radius = np.linalg.norm(points, axis=-1)
    readout = max(range(radius.ndim), key=lambda axis: np.ptp(radius, axis=axis).mean())
    return np.diff(np.moveaxis(points[..., 0] + 1j * points[..., 1], readout, -1))


def _is_curved(steps: NDArray[np.complex128]) -> bool:
    """Tell spirals from spokes, which may be joined end to end, by how far a readout turns: a radian or more."""
    turns, lengths = np.angle(steps[..., 1:] * steps[..., :-1].conj()), np.abs(steps)
    is_jump = lengths > 3 * np.median(lengths)
    is_smooth = (np.abs(turns) < 1) & ~is_jump[..., 1:] & ~is_jump[..., :-1]
    return bool(np.abs((turns * is_smooth).sum(-1)).sum() > steps.size / steps.shape[-1] + (~is_smooth).sum() / 2)


def trajectory_axes(path: Path, values: Samples, names: list[str] | None, points: Radians) -> tuple[int, ...]:
    """Return the axes of `values` that the points run along, in the points' order. Either side may be flattened."""
    radius, energy = np.linalg.norm(points, axis=-1), np.square(np.abs(values), dtype=np.float64)
    usable = [axis for axis, size in enumerate(values.shape) if size > 1 and not (names and names[axis] == "coil")]
    needed = {axis for axis in usable if names and names[axis] != "slice"}
    spread = {}  # the energy's mean radius, over that of the points
    for axes in (axes for count in (1, 2, 3) for axes in permutations(usable, count) if needed <= set(axes)):
        sizes = tuple(values.shape[axis] for axis in axes)
        flat = 1 in (len(axes), radius.ndim) and not (names and "slice" in [names[axis] for axis in axes[1:]])
        if sizes == radius.shape or (flat and math.prod(sizes) == radius.size):
            weights = np.einsum(energy, range(values.ndim), axes).ravel()
            spread[axes] = np.average(radius.ravel(), weights=weights) / radius.mean()
    found = f"{path}: the trajectory's points, of shape {radius.shape}, do not fit the data of shape {values.shape}"
    if not spread:
        raise InputError(f"{found}. Give this scan's own trajectory, with one point for each sample.")
    best = min(spread.values())
    if best > 0.75:
        raise InputError(f"{found}: the signal is not strongest near k = 0. Check that both are in the same order.")
    good = [axes for axes in spread if spread[axes] <= 1.2 * best + 1e-6]
    good = [axes for axes in good if (np.diff(axes) == 1).all()] or good
    if len(good) > 1:
        raise InputError(f"{found} in just one way. Name the axes, such as --axes coil,spoke,sample.")
    return good[0]


def grid_centre(values: Samples, radians: Radians, shape: tuple[int, int], side: int = 32) -> Samples:
    """Return the middle `(..., side, side)` of Cartesian k-space, roughly, from `(..., samples)` by a direct sum."""
    side = min(side, *shape)
    cycles = radians * np.array(shape, np.float32) / (2 * np.pi)
    radius = np.linalg.norm(cycles, axis=1)
    near = radius < side / 2
    ring = radius[near].round().astype(int)
    weights = (np.maximum(ring, 1 / 8) / np.bincount(ring)[ring]).astype(np.float32)  # a ring's area for each sample
    y, x = np.exp(2j * np.pi * cycles[near].T[:, None] * scipy.fft.fftfreq(side)[:, None]).astype(np.complex64)
    images = [(y * samples) @ x.T for samples in (values[..., near] * weights).reshape(-1, len(ring))]
    return scipy.fft.fftshift(scipy.fft.fft2(np.reshape(images, (*values.shape[:-1], side, side))), (-2, -1))
