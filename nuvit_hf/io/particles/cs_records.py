"""The records of a cryoSPARC `.cs` file, in NumPy's format or in the compressed one of cryosparc-tools."""

import json
import math
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import first_bytes

MAX_HEADER_BYTES = 2**24  # NumPy's own cap of 10,000 bytes is only about 250 fields
_COMPRESSED = b"CSDAT"  # after one byte that gives the version
_MOST_LZ4_GAIN = 255


def read_records(path: Path) -> np.ndarray:
    """Return the `(N,)` structured array, which has a `uid` field."""
    records = _read_compressed(path) if first_bytes(path, 6)[1:] == _COMPRESSED else _read_numpy(path)
    if records.ndim != 1 or "uid" not in (records.dtype.names or ()):
        raise InputError(f"{path} is not a cryoSPARC table: it has no uid field. Export the particles from cryoSPARC.")
    return records


def _read_numpy(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r", max_header_size=MAX_HEADER_BYTES))
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(
            f"{path} is truncated, or is not a .cs file in NumPy's format ({error}). "
            "Copy it again, or export the particles from cryoSPARC."
        ) from error


def _read_compressed(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            file.seek(1 + len(_COMPRESSED))
            columns = _decode_columns(file)
        layout = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
        return np.asarray(np.rec.fromarrays(list(columns.values()), dtype=layout))
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{path} is in cryosparc-tools' compressed format, but cannot be unpacked ({first_line(error)}). Copy it "
            "again, or save it in NumPy's format with that package: Dataset.load(path).save(new_path)."
        ) from error


def _decode_columns(file: BinaryIO) -> dict[str, np.ndarray]:
    """Read a JSON header, a block for each field, and the heap of strings into which the text fields point."""
    from imagecodecs import lz4_decode  # slow to import, and few files need it

    header = json.loads(_next_block(file))
    if header["compressed_fields"] and header["compression"] != "lz4":
        raise ValueError(f"it uses {header['compression']}, not lz4")
    columns, texts = {}, []
    for name, code, *rest in header["dtype"]:
        block, shape, dtype = _next_block(file), (header["length"], *(rest[0] if rest else ())), np.dtype(code)
        if dtype.hasobject:
            dtype = np.dtype("<u8")
            texts.append(name)
        if name in header["compressed_fields"]:
            block = bytes(lz4_decode(block, out=min(math.prod(shape) * dtype.itemsize, _MOST_LZ4_GAIN * len(block))))
        columns[name] = np.frombuffer(block, dtype).reshape(shape)
    heap = file.read()
    return columns | {name: _strings(heap, columns[name]) for name in texts}


def _next_block(file: BinaryIO) -> bytes:
    return file.read(int.from_bytes(file.read(4), "little"))


def _strings(heap: bytes, offsets: np.ndarray) -> np.ndarray:
    """Return the zero-terminated strings that start at these offsets."""
    starts, places = np.unique(offsets, return_inverse=True)
    if any(start and heap[start - 1] for start in starts.tolist()):
        raise ValueError("a text field points into the middle of a string")
    return np.array([heap[start : heap.index(0, start)] for start in starts.tolist()], "S")[places]
