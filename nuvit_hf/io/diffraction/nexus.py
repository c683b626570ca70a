"""Where the frames are in an HDF5 file: NeXus, Dectris's master files, CXI, and 4D-STEM arrays."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, abbreviate, needs_extra
from nuvit_hf.io.files import natural_order, reading
from nuvit_hf.io.kspace.arrays import open_hdf5
from nuvit_hf.models.pattern_data import MIN_SIDE

NEXUS_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nxs", ".nx", ".cxi", ".hspy")
_USUAL_PLACE = re.compile(r"entry(_?\d+)?/data(_\d+)?/data(_\d+)?")
_NO_FRAMES = re.compile(r"(?i).*(mask|flat|dark|gain)[^/]*")
_MASKS = ("entry/instrument/detector/pixel_mask", "entry/instrument/detector/detectorSpecific/pixel_mask")


def _h5py() -> Any:
    with needs_extra("diffraction"):
        import h5py
        import hdf5plugin  # noqa: F401  It registers the filters that Eiger detectors compress with.
    return h5py


def _links(file: Any) -> dict[str, Any]:
    """Return every link in a file by its name, without following those that leave it."""
    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    return links


def _is_frames(member: Any) -> bool:
    shape = getattr(member, "shape", None) or ()
    return len(shape) >= 2 and min(shape[-2:]) >= MIN_SIDE and member.dtype.kind in "buif"


def _other_files(path: Path, link: Any, member: Any) -> list[Path]:
    """Return the files besides `path` that hold a link's values."""
    names = [link.filename] if hasattr(link, "filename") else []
    if getattr(member, "is_virtual", False):
        names += [source.file_name for source in member.virtual_sources() if source.file_name != "."]
    return [path.parent / name for name in names]


def linked_files(path: Path) -> set[Path]:
    """Return the files that an HDF5 file only points to, as a master file does to its data files."""
    h5py = _h5py()
    with reading(path, "HDF5"), open_hdf5(path) as file:
        links = _links(file).items()
        members = [(link, file[name] if isinstance(link, h5py.HardLink) else None) for name, link in links]
        return {other.resolve() for link, member in members for other in _other_files(path, link, member)}


def _is_signal(file: Any, name: str) -> bool:
    group, _, own = name.rpartition("/")
    signal = file[group or "/"].attrs.get("signal", "")
    return own == (signal.decode() if isinstance(signal, bytes) else str(signal))


def _choose(path: Path, file: Any, found: dict[str, Any]) -> list[str]:
    """Return the names of the data sets that hold the frames: one, or a master file's numbered parts."""
    names = [name for name in found if not _NO_FRAMES.fullmatch(name)] or list(found)
    for is_better in (_USUAL_PLACE.fullmatch, lambda name: _is_signal(file, name), lambda name: found[name].ndim > 2):
        names = list(filter(is_better, names)) or names
    names = list({found[name]: name for name in reversed(names)}.values())  # several links may lead to one data set
    parts = [name for name in names if re.search(r"data_\d{6}$", name)]
    if not names:
        raise InputError(f"{path} holds no array of real frames, (..., H, W). Give the file with the detector's data.")
    if not parts and len(names) > 1:
        raise InputError(
            f"{path} holds several arrays that may be frames: {abbreviate(sorted(names))}. Pass --variable."
        )
    return sorted(parts, key=natural_order) or names


def open_frames(path: Path, variable: str | None, closing: ExitStack) -> tuple[list[Any], NDArray[np.bool_] | None]:
    """Return the `(..., H, W)` data sets with a file's frames, and its `(H, W)` mask of bad pixels if it has one."""
    _h5py()
    file = closing.enter_context(open_hdf5(path))
    links, wanted = _links(file), (variable or "").strip("/")
    members = {name: file.get(name) for name in links}
    found = {name: member for name, member in members.items() if _is_frames(member)}
    if wanted and _is_frames(file.get(wanted)):
        found[wanted] = file[wanted]
    elif wanted:
        raise InputError(f"{path} has no frames named {variable}. Pass --variable with one of: {abbreviate(found)}.")
    # HDF5 would skip a part whose file is gone, or read it as zeros.
    parts = [name for name in links if _USUAL_PLACE.fullmatch(name) and not wanted]
    for name in [*parts, *([wanted] if wanted else found)]:
        for other in _other_files(path, links.get(name), members.get(name)):
            if not other.is_file():
                raise InputError(f"{path} keeps frames in {other}, which is missing. Put the files side by side.")
    arrays = [found[name] for name in ([wanted] if wanted else _choose(path, file, found))]
    if any(array.external for array in arrays):
        raise InputError(f"{path} keeps its frames in raw files outside HDF5. Save them in the file.")
    masks = [found[name] for name in _MASKS if name in found and found[name].shape == arrays[0].shape[-2:]]
    return arrays, masks[0][()] != 0 if masks else None
