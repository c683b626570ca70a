"""Find the images, scans and k-space below a folder, and pass over what only lies beside them."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from nuvit_hf.data.examples import abbreviate, natural_order
from nuvit_hf.io.dicom_frames import is_dicom
from nuvit_hf.io.images import IMAGE_SUFFIXES
from nuvit_hf.io.items import item_files, kind_of_item
from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.io.patients import read_patient
from nuvit_hf.io.run_records import RUN_RECORD

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_PICTURE_SUFFIXES = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix != ".npy")
_NOTES = 4
KINDS_OF_ITEM = f"images ({' '.join(IMAGE_SUFFIXES)}), scans or k-space"
logger = logging.getLogger(__name__)


def _is_data_folder(folder: Path) -> bool:
    """Pass over what systems and tools leave beside data, a run folder included."""
    return not (folder.name.startswith(".") or folder.name in _SYSTEM_FOLDERS or (folder / RUN_RECORD).exists())


def _walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each data folder at any depth, with the names of its visible files."""
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if _is_data_folder(Path(parent, name)) and os.path.realpath(Path(parent, name)) not in visited
        ]
        yield parent, [name for name in files if not name.startswith(".")]


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files at any depth with one of these suffixes in any letter case, in natural order."""
    found = [f"{parent}/{name}" for parent, files in _walk(folder) for name in files if name.lower().endswith(suffixes)]
    return [Path(name) for name in sorted(found, key=natural_order)]


def kinds_of_items(folder: Path, options: KSpaceOptions) -> dict[Path, str]:
    """Return every item at any depth with its kind, in natural order, without the files that only accompany one.

    A folder of DICOM files is one scan. If they are of several patients, each file is.
    """
    trajectory = Path(options.get("trajectory") or "_").resolve()
    found: dict[Path, str] = {}
    for parent, files in _walk(folder):
        found |= {Path(parent, name): "image" for name in files if name.lower().endswith(_PICTURE_SUFFIXES)}
        paths = sorted(Path(parent, name) for name in files if not name.lower().endswith(_PICTURE_SUFFIXES))
        slices = set(filter(is_dicom, paths))
        found |= dict.fromkeys([Path(parent)] if len(set(map(read_patient, slices))) == 1 else slices, "scan")
        taken = set(slices)
        for path in sorted(paths, key=lambda path: not re.search(r"\.(img|cfl)(\.gz)?$", path.name.lower())):
            if path in taken or ((kind := kind_of_item(path)) == "image" and path.suffix.lower() != ".npy"):
                continue
            taken.update(item_files(path) if kind == "scan" or path.suffix.lower() == ".cfl" else ())
            if not (options.get("trajectory") and path.resolve().with_suffix("") == trajectory.with_suffix("")):
                found[path] = kind
    return {path: found[path] for path in sorted(found, key=lambda path: natural_order(str(path)))}


def kinds_of_notes(kinds: Iterable[str]) -> set[str]:
    """Among many pictures, a few .mat or .h5 files are notes and not k-space."""
    counts = Counter(kinds)
    return {"kspace"} if _NOTES * counts["kspace"] < counts["image"] else set()


def find_items(folder: Path, options: KSpaceOptions) -> list[Path]:
    """List the images, scans and k-space at any depth."""
    found = kinds_of_items(folder, options)
    return without_kinds(found, kinds_of_notes(found.values()))


def without_kinds(found: dict[Path, str], kinds: set[str]) -> list[Path]:
    """List the items that are of none of these kinds."""
    if left_out := [path.name for path, kind in found.items() if kind in kinds]:
        logger.warning("Leaving out %d files as previews or notes: %s", len(left_out), abbreviate(left_out, 3))
    return [path for path, kind in found.items() if kind not in kinds]


def subfolders(folder: Path) -> list[Path]:
    """List the data folders directly in this one."""
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_data_folder(path))
