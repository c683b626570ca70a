"""Numeric arrays by name, from NumPy, BART, MATLAB and HDF5 files."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import check_size, find_sibling, first_bytes, reading
from nuvit_hf.io.memory import fitting_in_memory

BART_SUFFIXES = (".cfl", ".hdr")
HDF5_SUFFIXES = (".h5", ".hdf5", ".mrd")

Variables = Mapping[str, Any]
"""Arrays or HDF5 datasets, which have a `dtype` and a `size` before `load` reads them."""

_HDF5_MAGIC = b"\x89HDF"
_BART_SIZES = re.compile(rb"^# *Dimensions\s+([0-9 \t]+)", re.MULTILINE)
_MAX_BART_HEADER_BYTES = 2**16


@contextmanager
def open_variables(path: Path) -> Iterator[Variables]:
    """Yield a file's variables. Those in groups and structs are named `group/name`, and a lone array has no name."""
    suffix, start = path.suffix.lower(), first_bytes(path, 516)
    with reading(path, f"a {suffix} file"), fitting_in_memory(path):
        if suffix in BART_SUFFIXES:
            yield {"": _map_cfl(path)}
        elif suffix == ".npy":
            yield {"": np.lib.format.open_memmap(path, mode="r")}
        elif suffix in HDF5_SUFFIXES or _HDF5_MAGIC in (start[:4], start[512:]):
            with open_hdf5(path) as file:
                members: dict[str, Any] = {}
                file.visititems(members.__setitem__)  # follows no link to another file
                yield {name: x for name, x in members.items() if hasattr(x, "shape") and not name.startswith("#")}
        elif suffix == ".mat":
            for _, shape, kind in scipy.io.whosmat(path):
                if math.prod(shape) and kind != "sparse":
                    check_size(path, shape or (1,))
            yield dict(_mat_arrays(scipy.io.loadmat(path)))
        else:
            raise InputError(f"{path} is not a .npy, .cfl, .mat or HDF5 file. Save the array as one of them.")


def open_hdf5(path: Path) -> Any:
    """Open an `h5py.File` to read, without a lock. If this process has it open, HDF5 demands the same locking."""
    with needs_extra("mri"):
        import h5py
    for locking in False, "best-effort":
        try:
            return h5py.File(path, "r", locking=locking)
        except OSError as error:
            if "lock" not in str(error):
                raise
    return h5py.File(path, "r", locking=True)


def is_complex(variable: Any) -> bool:
    """Tell a complex variable, which in HDF5 may be a pair of fields."""
    return variable.dtype.kind == "c" or variable.dtype.names in (("real", "imag"), ("re", "im"), ("r", "i"))


def load(path: Path, variable: Any) -> NDArray[Any]:
    """Read a variable, with its axes in the order that the program which wrote it shows."""
    check_size(path, variable.shape or (1,))
    if isinstance(variable, np.ndarray):
        values = np.array(variable)
    elif variable.external or variable.is_virtual or not variable.id.get_storage_size():
        raise InputError(f"{path} does not itself hold the values of {variable.name}. Save them in the file.")
    else:
        values = np.asarray(variable[()])
        values = values.T if "MATLAB_class" in variable.attrs else values
    if values.dtype.names and is_complex(values):
        real, imaginary = values.dtype.names
        return values[real] + 1j * values[imaginary]
    return values


def holds_bart(path: Path) -> bool:
    """Tell a .cfl, or the text header of one."""
    suffix = path.suffix.lower()
    return suffix == ".cfl" or (suffix == ".hdr" and _bart_shape(path) is not None)


def array_files(path: Path) -> list[Path]:
    """Return `path` or, for BART, the .cfl and the .hdr."""
    if path.suffix.lower() not in BART_SUFFIXES:
        return [path]
    files = []
    for suffix in BART_SUFFIXES:
        if (file := find_sibling(path, path.stem + suffix)) is None:
            raise InputError(
                f"{path} is half of a pair, and {path.stem}{suffix} is missing. Put the two in one folder."
            )
        files.append(file)
    return files


def _bart_shape(header: Path) -> tuple[int, ...] | None:
    sizes = _BART_SIZES.search(first_bytes(header, _MAX_BART_HEADER_BYTES))
    return tuple(map(int, sizes[1].split())) if sizes else None


def _map_cfl(path: Path) -> NDArray[np.complex64]:
    data, header = array_files(path)
    shape = _bart_shape(header)
    if shape is None:
        raise InputError(f"{header} has no sizes under a line '# Dimensions'. Write it again with BART.")
    check_size(header, shape)
    if data.stat().st_size != 8 * math.prod(shape):
        raise InputError(
            f"{data} has {data.stat().st_size:,} bytes, but the sizes in {header.name} need {8 * math.prod(shape):,}. "
            "Copy both again."
        )
    return np.memmap(data, "<c8", mode="r", shape=shape, order="F")


def _mat_arrays(members: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    for name, value in members.items():
        if not isinstance(value, np.ndarray) or name.startswith("__"):
            continue
        if value.dtype.names and value.size == 1:
            yield from _mat_arrays(dict(zip(value.dtype.names, value.item(), strict=True)), f"{prefix}{name}/")
        elif value.dtype.kind in "iufc":
            yield prefix + name, value
