"""Measured k-space from fastMRI, ISMRMRD, BART, MATLAB and NumPy files."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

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
from nuvit_hf.io.kspace.axes import MIN_SIDE, check_samples
from nuvit_hf.io.kspace.bare import BareArray
from nuvit_hf.io.kspace.fastmri import is_fastmri, read_fastmri
from nuvit_hf.io.kspace.ismrmrd import is_cartesian, ismrmrd_groups, read_ismrmrd
from nuvit_hf.io.kspace.options import KSpaceOptions as KSpaceOptions
from nuvit_hf.io.kspace.options import Stated, refuse_unused, stated_options
from nuvit_hf.io.kspace.reading import Reading, as_kspace, decide_reading, describe_reading
from nuvit_hf.io.kspace.trajectories import Points, trajectory_points
from nuvit_hf.io.memory import fitting_in_memory
from nuvit_hf.models.mri_data import KSpace

logger = logging.getLogger(__name__)

_COMPLEX_NPY = re.compile(rb"\x93NUMPY.*'descr': *'[<>=|]?c", re.DOTALL)
_TRAJECTORY_NAME = re.compile(r"(.*/)?(k|[^/]*traj[^/]*|k?_?(locs?|coords?))", re.IGNORECASE)
_CARTESIAN_OPTIONS = {"kspace_centre", "image_centre"}
_TRAJECTORY_OPTIONS = {"trajectory", "trajectory_unit", "matrix"}


def holds_kspace(path: str | Path) -> bool:
    """Tell, from the name and the first bytes alone, whether `path` is in one of the formats of k-space."""
    path = Path(path)
    if path.suffix.lower() == ".npy":
        return _COMPLEX_NPY.match(first_bytes(path, 256)) is not None
    return path.suffix.lower() in (*HDF5_SUFFIXES, ".mat") or holds_bart(path)


def read_kspace(path: str | Path, **options: Unpack[KSpaceOptions]) -> KSpace:
    """Read measured k-space as 2D slices, as a set of one. `docs/mri.md` gives each format's conventions."""
    path, stated = Path(path), stated_options(path, options)
    if stated.get("complex_as") == "images":
        raise InputError(f"{path}: read_kspace reads no images. Drop complex_as.")
    found = open_kspace(path, stated, {})
    if stated:
        refuse_unused(
            path, stated, _bare_options(found) if isinstance(found, BareArray) else usable_options(path, stated)
        )
    if isinstance(found, KSpace):
        return found
    with fitting_in_memory(path):
        reading = decide_reading([found], {"complex_as": "kspace"})
        logger.info("Reading %s with %s", path, describe_reading(reading, [found]))
        return as_kspace(found, reading, decided_from_it=True)


def open_kspace(path: Path, stated: Stated, reading: Reading) -> KSpace | BareArray:
    """Read a file that describes itself, or load a bare array for `as_kspace`."""
    with open_variables(path) as variables:
        stated = _with_defaults(variables, stated, reading)
        if _is_fastmri(variables, stated):
            usual = {key.removesuffix(".fastmri"): text for key, text in reading.items() if key.endswith(".fastmri")}
            return read_fastmri(path, variables, usual | stated)
        if groups := ismrmrd_groups(variables):
            group, points = _choose(path, groups, stated.get("variable")), _find_trajectory(path, variables, stated)[0]
            unit = {name: reading[name] for name in reading.keys() & {"trajectory_unit"}}
            kspace = read_ismrmrd(path, variables, group, points, unit | stated)
            return replace(kspace, values=np.ascontiguousarray(check_samples(path, kspace.values)))
        return _bare_array(path, variables, stated)


def open_bare_array(path: Path, stated: Stated, reading: Reading) -> BareArray | None:
    """Load a bare array. A file that describes itself is not read."""
    with open_variables(path) as variables:
        stated = _with_defaults(variables, stated, reading)
        return None if _describes_itself(variables, stated) else _bare_array(path, variables, stated)


def usable_options(path: Path, stated: Stated) -> set[str]:
    """Return the names of the options that bear on this file."""
    as_images = stated.get("complex_as") == "images"
    if path.suffix.lower() == ".npy" or holds_bart(path):
        usable, is_grid = {"complex_as"}, "trajectory" not in stated
    else:
        with open_variables(path) as variables:
            usable = {"variable"} if as_images and _describes_itself(variables, stated) else {"variable", "complex_as"}
            if groups := ismrmrd_groups(variables):
                is_grid = is_cartesian(path, variables, _choose(path, groups, stated.get("variable")))
                return usable if is_grid else usable | _TRAJECTORY_OPTIONS
            is_grid = _is_fastmri(variables, stated) or _find_trajectory(path, variables, stated)[0] is None
    return usable if as_images else usable | {"axes"} | (_CARTESIAN_OPTIONS if is_grid else _TRAJECTORY_OPTIONS)


def kspace_files(path: str | Path, **options: Unpack[KSpaceOptions]) -> list[Path]:
    """Return the files whose bytes make up the k-space and its trajectory."""
    trajectory = _trajectory_file(options)
    return array_files(Path(path)) + (array_files(trajectory) if trajectory else [])


def _bare_options(array: BareArray) -> set[str]:
    named = set() if array.is_bart or array.path.suffix.lower() == ".npy" else {"variable"}
    return named | {"complex_as", "axes"} | (_CARTESIAN_OPTIONS if array.points is None else _TRAJECTORY_OPTIONS)


def _with_defaults(variables: Variables, stated: Stated, reading: Reading) -> Stated:
    """Add the set's variable if the file has it, and the unit of BART's trajectories."""
    defaults, wanted = {}, reading.get("variable", "").replace(".", "/").strip("/")
    if wanted and (wanted in variables or f"{wanted}/data" in variables):
        defaults["variable"] = wanted
    if (file := _trajectory_file(stated)) and holds_bart(file):
        defaults["trajectory_unit"] = "cycles_per_fov"
    return defaults | stated


def _is_fastmri(variables: Variables, stated: Stated) -> bool:
    return is_fastmri(variables) and stated.get("variable", "kspace") == "kspace" and "trajectory" not in stated


def _describes_itself(variables: Variables, stated: Stated) -> bool:
    return _is_fastmri(variables, stated) or bool(ismrmrd_groups(variables))


def _bare_array(path: Path, variables: Variables, stated: Stated) -> BareArray:
    points, point_names = _find_trajectory(path, variables, stated)
    others = {name: variables[name] for name in variables if name not in point_names}
    return BareArray(path, _load_samples(path, others, stated.get("variable")), stated, points, holds_bart(path))


def _load_samples(path: Path, variables: Variables, wanted: str | None) -> NDArray[Any]:
    names = [name for name, variable in variables.items() if is_complex(variable) and variable.size >= MIN_SIDE**2]
    if not names:
        raise InputError(
            f"{path} holds no complex array of {MIN_SIDE**2} values or more, so no k-space. "
            "If the real and imaginary parts are stored apart, save them as one complex array."
        )
    return load(path, variables[_choose(path, names, wanted)])


def _choose(path: Path, names: Collection[str], wanted: str | None) -> str:
    """Return the wanted name, in which a dot may stand for the slash, or else the only one."""
    if wanted and "" not in names:
        if (name := wanted if wanted in names else wanted.replace(".", "/").strip("/")) in names:
            return name
        raise InputError(f"{path} has no k-space named {wanted}. Pass --variable with one of: {', '.join(names)}.")
    if len(names) > 1:
        raise InputError(f"{path} holds several arrays that may be k-space: {', '.join(names)}. Pass --variable.")
    return next(iter(names))


def _trajectory_file(options: Mapping[str, Any]) -> Path | None:
    """Return the trajectory's file, which BART's users name without its suffix."""
    name = options.get("trajectory")
    files = (Path(name), Path(f"{name}.cfl")) if name else ()
    return next((file for file in files if file.suffix and file.is_file()), None)


def _find_trajectory(path: Path, variables: Variables, options: Mapping[str, Any]) -> tuple[Points | None, list[str]]:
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
