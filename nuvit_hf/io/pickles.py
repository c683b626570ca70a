"""Read pickled NumPy arrays of numbers without running anything that the pickle names."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from nuvit_hf.io.errors import InputError


class _Dtype:
    """Stands in for `numpy.dtype`, which would let a pickle build arrays of pointers."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}, not of real numbers")

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `numpy.ndarray` and the functions that rebuild one."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran_order, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if fortran_order else "C").values


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple, order: str, axes: tuple | None = None) -> _Array:
    array = _Array()
    array.values = (
        np.frombuffer(data, dtype.dtype)
        .reshape(shape, order="F" if order == "F" else "C")
        .transpose(axes or range(len(shape)))
    )
    return array


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _Dtype,
            "numpy.ndarray": _Array,
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy.core.numeric._frombuffer": _from_buffer,
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype).item(),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
        }
        if stand_in := stand_ins.get(f"{module}.{name}".replace("numpy._core.", "numpy.core.")):
            return stand_in
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")


def _load(path: Path, fix: str) -> Any:
    with path.open("rb") as file:
        try:
            return _ArrayUnpickler(file).load()
        except Exception as error:  # a damaged pickle can raise almost anything
            raise InputError(f"{path} is not a pickle of plain NumPy arrays: {error}. {fix}") from error


def read_pickled_numbers(path: Path) -> np.ndarray:
    """Return the pickle's one array, or its list, tuple or set of numbers as an array."""
    fix = "Save one array of numbers, with numpy.save."
    content = _load(path, fix)
    parts = list(content) if isinstance(content, tuple | list | set | frozenset) else [content]
    if len(parts) == 1 and isinstance(parts[0], _Array):
        return parts[0].values
    if not all(isinstance(part, int | float) for part in parts):
        raise InputError(f"{path} holds something other than one array or list of numbers. {fix}")
    return np.array(parts)


def read_arrays(path: Path) -> list[np.ndarray]:
    """Return the pickle's array, or the arrays of its tuple or list (less any None), as float64."""
    content = _load(path, "Write it again with cryoDRGN's parse commands.")
    parts = [part for part in (content if isinstance(content, tuple | list) else [content]) if part is not None]
    if not parts or not all(isinstance(part, _Array) for part in parts):
        raise InputError(f"{path} holds something other than NumPy arrays. Write it with cryoDRGN's parse commands.")
    return [part.values.astype(np.float64) for part in parts]
