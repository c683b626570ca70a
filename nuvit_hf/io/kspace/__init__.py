"""Measured k-space from fastMRI, ISMRMRD, BART, MATLAB and NumPy files."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import first_bytes
from nuvit_hf.io.kspace.arrays import (
    HDF5_SUFFIXES,
    Variables,
    array_files,
    holds_bart,
    is_complex,
    load,
    open_variables,
)
from nuvit_hf.io.kspace.axes import MIN_SIDE, TRAJECTORY_AXES, Samples, bart_axes, check_samples, named_axes
from nuvit_hf.io.kspace.cartesian import bart_kspace, cartesian_kspace
from nuvit_hf.io.kspace.fastmri import is_fastmri, read_fastmri
from nuvit_hf.io.kspace.ismrmrd import ismrmrd_groups, read_ismrmrd
from nuvit_hf.io.kspace.trajectories import MAX_MATRIX, MIN_MATRIX, Points, sampled_kspace, trajectory_points
from nuvit_hf.models.mri_data import KSpace

_COMPLEX_NPY = re.compile(rb"\x93NUMPY.*'descr': *'[<>=|]?c", re.DOTALL)
_TRAJECTORY_NAME = re.compile(r"(.*/)?(k|[^/]*traj[^/]*|k?_?(locs?|coords?))", re.IGNORECASE)


class KSpaceOptions(TypedDict, total=False):
    """What a file may not say itself. An option that a file has no use for is ignored.

    Attributes:
        trajectory: A .npy, .cfl or .mat file, or the name of a variable in the data's own file.
        trajectory_unit: `cycles_per_pixel`, `radians_per_pixel` or `cycles_per_fov`.
        variable: The MATLAB or HDF5 variable that holds the data, or the ISMRMRD group.
        axes: The names of the array's axes, such as "coil,y,x" or "sample,spoke,coil".
        matrix: The image's side in pixels, for non-Cartesian data.
    """

    trajectory: str | Path | None
    trajectory_unit: str | None
    variable: str | None
    axes: str | None
    matrix: int | str | None


def holds_kspace(path: str | Path) -> bool:
    """Tell, from the name and the first bytes alone, whether `path` is in one of the formats of k-space."""
    path = Path(path)
    if path.suffix.lower() == ".npy":
        return _COMPLEX_NPY.match(first_bytes(path, 256)) is not None
    return path.suffix.lower() in (*HDF5_SUFFIXES, ".mat") or holds_bart(path)


def read_kspace(path: str | Path, **options: Unpack[KSpaceOptions]) -> KSpace:
    """Read measured k-space as 2D slices. `docs/mri-files.md` gives each format's conventions."""
    path = Path(path)
    with open_variables(path) as variables:
        kspace = _read(path, variables, options)
    return replace(kspace, values=np.ascontiguousarray(check_samples(path, kspace.values)))


def kspace_files(path: str | Path, **options: Unpack[KSpaceOptions]) -> list[Path]:
    """Return the files whose bytes make up the k-space and its trajectory."""
    trajectory = _trajectory_file(options)
    return array_files(Path(path)) + (array_files(trajectory) if trajectory else [])


def _read(path: Path, variables: Variables, options: KSpaceOptions) -> KSpace:
    wanted, axes = options.get("variable"), options.get("axes")
    if is_fastmri(variables) and (wanted or "kspace") == "kspace" and not options.get("trajectory"):
        return read_fastmri(path, variables)
    points, point_names = _find_trajectory(path, variables, options)
    trajectory_file = _trajectory_file(options)
    bart_unit = "cycles_per_fov" if trajectory_file and holds_bart(trajectory_file) else None
    unit = re.sub(r"[- ]", "_", (options.get("trajectory_unit") or "").lower()) or bart_unit
    shape = _image_shape(path, options.get("matrix"))
    if groups := ismrmrd_groups(variables):
        return read_ismrmrd(path, variables, _choose(path, groups, wanted), points, unit, shape)
    values = _load_samples(path, {name: variables[name] for name in variables if name not in point_names}, wanted)
    if points is None:
        return bart_kspace(path, values) if holds_bart(path) and not axes else cartesian_kspace(path, values, axes)
    names = None
    if axes:
        values, names = named_axes(path, values, axes, TRAJECTORY_AXES)
    elif holds_bart(path) and len(values) == 1:
        values, names = bart_axes(path, values, ("echo", "sample", "spoke"))
    return sampled_kspace(path, values, names, points, unit, shape)


def _load_samples(path: Path, variables: Variables, wanted: str | None) -> Samples:
    names = [name for name, variable in variables.items() if is_complex(variable) and variable.size >= MIN_SIDE**2]
    if not names:
        raise InputError(
            f"{path} holds no complex array of {MIN_SIDE**2} values or more, so no k-space. "
            "If the real and imaginary parts are stored apart, save them as one complex array."
        )
    return check_samples(path, load(path, variables[_choose(path, names, wanted)]))


def _choose(path: Path, names: Collection[str], wanted: str | None) -> str:
    """Return the wanted name, in which a dot may stand for the slash, or else the only one."""
    if wanted and "" not in names:
        if (name := wanted if wanted in names else wanted.replace(".", "/").strip("/")) in names:
            return name
        raise InputError(f"{path} has no k-space named {wanted}. Pass --variable with one of: {', '.join(names)}.")
    if len(names) > 1:
        raise InputError(f"{path} holds several arrays that may be k-space: {', '.join(names)}. Pass --variable.")
    return next(iter(names))


def _trajectory_file(options: KSpaceOptions) -> Path | None:
    """Return the trajectory's file, which BART's users name without its suffix."""
    name = options.get("trajectory")
    files = (Path(name), Path(f"{name}.cfl")) if name else ()
    return next((file for file in files if file.suffix and file.is_file()), None)


def _find_trajectory(path: Path, variables: Variables, options: KSpaceOptions) -> tuple[Points | None, list[str]]:
    """Return the points, if there are any, and the names of the variables of `path` that they come from."""
    name, file = str(options.get("trajectory") or ""), _trajectory_file(options)
    if name and (key := name.replace(".", "/")) in variables:
        return trajectory_points(path, load(path, variables[key])), [key]
    if name and file is None:
        raise InputError(f"{path}: the trajectory {name} is neither a file nor a variable in this one. Check the name.")
    if file is None or file.samefile(path):
        others = {key: variables[key] for key in variables if key != options.get("variable")}
        return _named_trajectory(path, others) if len(variables) > 1 else (None, [])
    with open_variables(file) as stored:
        if len(stored) == 1:
            return trajectory_points(file, load(file, *stored.values())), []
        points, _ = _named_trajectory(file, stored)
    if points is None:
        raise InputError(f"{file} holds several arrays, and none is named as a trajectory. Name it `traj`.")
    return points, []


def _named_trajectory(path: Path, variables: Variables) -> tuple[Points | None, list[str]]:
    """Look for `kx` and `ky`, or for a trajectory's usual names. `k` is one only if it lacks the peak of k-space."""
    arrays = {name: array for name, array in variables.items() if (array.size or 0) >= MIN_SIDE**2}
    found = {name: load(path, array) for name, array in arrays.items() if _TRAJECTORY_NAME.fullmatch(name)}
    found = {name: array for name, array in found.items() if np.abs(array).max() < 10 * np.abs(array).mean()}
    if len(found) > 1:
        raise InputError(f"{path} holds several trajectories: {', '.join(found)}. Pass --trajectory with one of them.")
    if found:
        return trajectory_points(path, *found.values()), list(found)
    if {"kx", "ky"} <= arrays.keys() and arrays["kx"].shape == arrays["ky"].shape and min(arrays["kx"].shape) > 1:
        return trajectory_points(path, load(path, arrays["kx"]) + 1j * load(path, arrays["ky"])), []
    return None, []


def _image_shape(path: Path, matrix: int | str | None) -> tuple[int, int] | None:
    if matrix is None or matrix == "":
        return None
    if not str(matrix).isdecimal() or not MIN_MATRIX <= int(matrix) <= MAX_MATRIX:
        raise InputError(f"{path}: the matrix is {matrix}. Give a whole number from {MIN_MATRIX} to {MAX_MATRIX}.")
    return int(matrix), int(matrix)
