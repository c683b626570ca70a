"""ISMRMRD raw data: a record for each readout, sorted here into slices."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import check_size
from nuvit_hf.io.kspace.arrays import Variables, load
from nuvit_hf.io.kspace.axes import TRAJECTORY_AXES, Samples, check_samples
from nuvit_hf.io.kspace.cartesian import partitions_to_slices
from nuvit_hf.io.kspace.header import Encoding, read_encoding
from nuvit_hf.io.kspace.options import Stated
from nuvit_hf.io.kspace.trajectories import Points, sampled_kspace, to_radians, trajectory_points
from nuvit_hf.models.mri_data import KSpace

logger = logging.getLogger(__name__)

MAX_READOUTS = 2**23  # hours of scanning
_CALIBRATION, _CALIBRATION_AND_IMAGE, _REVERSED = 20, 21, 22
_NOT_IMAGE = (19, 23, 24, 26, 27, 28, 29, 30, 31)  # noise, navigators, phase correction, feedback, dummy scans
_SERIES = ("contrast", "phase", "repetition", "set")

Records = NDArray[np.void]  # with the fields head, traj and data


def ismrmrd_groups(variables: Variables) -> list[str]:
    """Return the names of the groups that hold readouts."""
    tables = (name for name, variable in variables.items() if {"head", "data"} <= set(variable.dtype.names or ()))
    return [name.removesuffix("/data") for name in tables if name.endswith("/data")]


def is_cartesian(path: Path, variables: Variables, group: str) -> bool:
    """Tell from the header alone."""
    header = variables.get(f"{group}/xml")
    return header is not None and read_encoding(path, header).trajectory == "cartesian"


def read_ismrmrd(path: Path, variables: Variables, group: str, points: Points | None, stated: Stated) -> KSpace:
    """Read the first contrast, phase, repetition and set, with the readout's direction along the image's height.

    Args:
        points, stated: For non-Cartesian data: a trajectory in place of the file's own, the `trajectory_unit`, and
            any `matrix` in place of the header's.
    """
    if f"{group}/xml" not in variables:
        raise InputError(f"{path} has readouts but no header {group}/xml. Convert the scan again.")
    records, encoding = _image_readouts(path, variables, group)
    head = records["head"]
    if len(set(head["active_channels"])) > 1:
        raise InputError(f"{path}: the number of coils changes between readouts. Convert one scan at a time.")
    slices = _slice_numbers(head)
    has_points = bool((head["trajectory_dimensions"] >= 2).all())
    if encoding.trajectory == "cartesian":
        return _cartesian(path, records, slices, encoding)
    if points is None and not has_points:
        raise InputError(f"{path} is a {encoding.trajectory} scan that stores no trajectory. Pass --trajectory.")
    lengths = head["number_of_samples"].astype(int) - head["discard_pre"] - head["discard_post"]
    if encoding.encoded[2] > 1 or len(set(np.bincount(slices))) > 1 or len(set(lengths)) > 1:
        raise InputError(
            f"{path} is a non-Cartesian scan that is 3D, or whose slices or readouts differ in length. "
            "Reconstruct it to NIfTI first."
        )
    by_slice = records[slices.argsort(kind="stable")].reshape(slices.max() + 1, -1)
    values = check_samples(path, np.array([[_samples(record) for record in row] for row in by_slice]).swapaxes(1, 2))
    if points is None:
        stored = np.array([[_points(record) for record in row] for row in by_slice])
        points = trajectory_points(path, stored[0] if (stored == stored[0]).all() else stored)
    # Radial scans often state their number of spokes as the encoded y.
    is_square = encoding.recon[0] == encoding.recon[1]
    encoded, kept = (vector[[0, 0 if is_square else 1]] for vector in (encoding.encoded, encoding.kept))
    kspace = sampled_kspace(path, values, list(TRAJECTORY_AXES), *to_radians(path, points, stated, _pair(encoded)))
    return KSpace(kspace.values, kspace.trajectory, kspace.shape, None if "matrix" in stated else _pair(encoded * kept))


def _image_readouts(path: Path, variables: Variables, group: str) -> tuple[Records, Encoding]:
    table = variables[f"{group}/data"]
    if table.size > MAX_READOUTS:
        raise InputError(f"{path} has {table.size:,} readouts, over the limit of {MAX_READOUTS:,}. Save a part of it.")
    records = load(path, table).ravel()
    records = records[~_flagged(records["head"], *_NOT_IMAGE)]
    head = records["head"]
    imaging = ~_flagged(head, _CALIBRATION) | _flagged(head, _CALIBRATION_AND_IMAGE)
    if not imaging.any():
        raise InputError(f"{path} holds only noise, calibration or navigator readouts. Give the imaging scan's file.")
    space = head["encoding_space_ref"][imaging].min()
    encoding = read_encoding(path, variables[f"{group}/xml"], int(space))
    wanted = (imaging | encoding.has_embedded_calibration) & (head["encoding_space_ref"] == space)
    for name in _SERIES:
        present = np.unique(head["idx"][name][wanted & imaging])
        wanted &= head["idx"][name] == present[0]
        if len(present) > 1:
            logger.warning("%s holds %d %ss. Only the first is read.", path, len(present), name)
    return records[wanted], encoding


def _cartesian(path: Path, records: Records, slices: NDArray[np.intp], encoding: Encoding) -> KSpace:
    """Average the readouts on a grid, zero-filled to hold them all and to give the pixels of `reconSpace`."""
    head = records["head"]
    lines, partitions = (head["idx"][f"kspace_encode_step_{n}"].astype(int) - encoding.centre[n] for n in (1, 2))
    lengths, before, after = (head[name].astype(int) for name in ("number_of_samples", "discard_pre", "discard_post"))
    is_reversed = _flagged(head, _REVERSED)
    # A writer that leaves center_sample at 0 means a whole echo. Reversed lines count it after they are turned.
    starts = np.where(is_reversed, after, before) - np.where(head["center_sample"], head["center_sample"], lengths // 2)
    stops = starts + lengths - before - after
    sizes = np.maximum(encoding.encoded, (encoding.recon / encoding.kept).round().astype(int))
    extents = (starts.min(), stops.max()), (lines.min(), lines.max() + 1), (partitions.min(), partitions.max() + 1)
    height, width, depth = (
        int(size if -(size // 2) <= low and high <= size - size // 2 else 2 * max(-low, high))
        for size, (low, high) in zip(sizes, extents, strict=True)
    )
    if not np.ptp(partitions):
        depth, partitions = 1, np.zeros_like(partitions)
    shape = int(slices.max()) + 1, head["active_channels"][0], depth, width, height
    check_size(path, shape)
    values, counts = np.zeros(shape, np.complex64), np.zeros((shape[0], 1, *shape[2:]), np.float32)
    for n, record in enumerate(records):
        samples = slice(height // 2 + starts[n], height // 2 + stops[n])
        place = slices[n], slice(None), depth // 2 + partitions[n], width // 2 + lines[n], samples
        values[place] += _samples(record)[:, :: -1 if is_reversed[n] else 1]
        counts[place] += 1
    values /= counts.clip(min=1)
    kept = encoding.kept * (height, width, depth)
    return KSpace(partitions_to_slices(values.swapaxes(-2, -1), round(kept[2])), crop=_pair(kept))


def _slice_numbers(head: Records) -> NDArray[np.intp]:
    """Number each readout's slice from 0, by position if there is one: scanners count interleaved slices in time."""
    _, first, numbers = np.unique(head["idx"]["slice"], return_index=True, return_inverse=True)
    offsets = head["position"][first] @ head["slice_dir"][0]
    return offsets.argsort(kind="stable").argsort()[numbers]


def _flagged(head: Records, *flags: int) -> NDArray[np.bool_]:
    return (head["flags"] & np.uint64(sum(1 << (flag - 1) for flag in flags))) != 0


def _retained(head: Any) -> slice:
    return slice(int(head["discard_pre"]), int(head["number_of_samples"]) - int(head["discard_post"]))


def _samples(record: Any) -> Samples:
    """Return `(coils, samples)` without the discarded ones."""
    head = record["head"]
    data = record["data"].astype(np.float32, copy=False).view(np.complex64)
    return data.reshape(head["active_channels"], head["number_of_samples"])[:, _retained(head)]


def _points(record: Any) -> NDArray[np.float32]:
    """Return `(samples, 2)`. In a 2D scan, a third component holds density weights."""
    head = record["head"]
    return record["traj"].reshape(head["number_of_samples"], -1)[_retained(head), :2]


def _pair(sizes: NDArray[Any]) -> tuple[int, int]:
    return max(round(float(sizes[0])), 1), max(round(float(sizes[1])), 1)
