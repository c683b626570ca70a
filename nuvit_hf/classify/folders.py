"""Find the images, scans and k-space below a folder, and read those that are sorted into a folder per class."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuvit_hf.classify.patterns import file_source
from nuvit_hf.classify.subjects import find_subjects, subjects_origin
from nuvit_hf.io.diffraction.nexus import NEXUS_SUFFIXES, linked_files
from nuvit_hf.io.diffraction.stacks import PATTERN_SUFFIXES
from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.io.files import natural_order
from nuvit_hf.io.images import IMAGE_SUFFIXES
from nuvit_hf.io.items import Entry, ItemOptions, item_files, kind_of_item
from nuvit_hf.io.run_records import RUN_RECORD
from nuvit_hf.io.scans import read_patient
from nuvit_hf.io.scans.dicom_frames import is_dicom
from nuvit_hf.train.examples import Examples, encode_labels
from nuvit_hf.train.splits import Splits, refuse_splits_as_classes, split_named

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_PICTURE_SUFFIXES = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix != ".npy")
_PICTURES_PER_COMPANION = 4
_PART_OF_A_SET = re.compile(r"(?i)(fold|split|part|batch|shard|chunk)[ _-]?\d+")
KINDS_OF_ITEM = f"images ({' '.join(IMAGE_SUFFIXES)}), scans, k-space or patterns"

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


def _pattern_files(folder: Path, options: ItemOptions) -> list[Path]:
    """List the files of patterns, without the mask, and without the data files that a master file stands for."""
    files = find_files(folder, PATTERN_SUFFIXES)
    taken = {other for path in files if path.suffix.lower() in NEXUS_SUFFIXES for other in linked_files(path)}
    taken |= {Path(mask).resolve()} if (mask := options.get("mask")) else set()
    return [path for path in files if path.resolve() not in taken] if taken else files


def kinds_of_items(folder: Path, options: ItemOptions) -> dict[Path, str]:
    """Return every item at any depth with its kind, in natural order, without the files that only accompany one.

    A folder of DICOM files is one scan. If they are of several patients, each file is.
    """
    if options.get("diffraction"):
        return dict.fromkeys(_pattern_files(folder, options), "pattern")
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


def companion_kinds(kinds: Iterable[str]) -> set[str]:
    """Return the kinds to pass over. A few .mat or .h5 files among many pictures hold annotations, not k-space."""
    counts = Counter(kinds)
    return {"kspace"} if _PICTURES_PER_COMPANION * counts["kspace"] < counts["image"] else set()


def find_items(folder: Path, options: ItemOptions) -> list[Entry]:
    """List the images, scans and k-space at any depth."""
    found = kinds_of_items(folder, options)
    return without_kinds(found, companion_kinds(found.values()), options)


def without_kinds(found: dict[Path, str], kinds: set[str], options: ItemOptions) -> list[Entry]:
    """List the items that are of none of these kinds."""
    if left_out := [path.name for path, kind in found.items() if kind in kinds]:
        logger.warning("Leaving out %d files as previews or notes: %s", len(left_out), abbreviate(left_out, 3))
    return [Entry(path, options, kind=kind) for path, kind in found.items() if kind not in kinds]


def subfolders(folder: Path) -> list[Path]:
    """List the data folders directly in this one."""
    with os.scandir(folder) as entries:  # which knows a file from a folder without asking about each
        return sorted(filter(_is_data_folder, (folder / entry.name for entry in entries if entry.is_dir())))


def _is_for_runs(folder: Path, out: Path | None) -> bool:
    """Tell whether a folder holds runs, or is about to."""
    return bool(out and out.resolve().is_relative_to(folder.resolve())) or any(folder.rglob(RUN_RECORD))


def _unwrapped(folder: Path) -> Path:
    """Go down through the lone folders that unpacking leaves: one named as its parent is, or one that holds splits."""
    while len(inner := subfolders(folder)) == 1 and (below := subfolders(inner[0])):
        if inner[0].name != folder.resolve().name and not any(split_named(x.name) and subfolders(x) for x in below):
            break
        folder = inner[0]
    return folder


def _shared_subfolders(folder: Path) -> list[str]:
    """Return the names of the subfolders, if each of the folders in this one has the same two or more."""
    below = {child: tuple(path.name for path in subfolders(child)) for child in subfolders(folder)}
    if all(len(names) < 2 for names in below.values()):  # the usual case, which need not be searched for runs
        return []
    inside = {names for child, names in below.items() if not _is_for_runs(child, None)}
    return list(min(inside)) if len(inside) == 1 and len(min(inside)) > 1 else []


def _check_class_level(folder: Path) -> None:
    """Speak up if the classes seem to lie one level further down."""
    names = [path.name for path in subfolders(folder)]
    if len(names) < 2 or not (shared := _shared_subfolders(folder)):
        return
    found = f"In {folder}, {abbreviate(names, 3)} each hold the folders {abbreviate(shared, 3)}"
    if all(_PART_OF_A_SET.fullmatch(name) for name in names):
        raise InputError(
            f"{found}, and look like parts of a set, not classes. List the files in a table with path, label and fold."
        )
    logger.warning("Warning: %s. The outer folders are taken for the classes.", found)


def _read_classes(
    folder: Path, allow_empty: bool, options: ItemOptions, out: Path | None, inner: str = ""
) -> Examples | None:
    """Read a folder for each class or, with `inner`, the subfolder of that name in each."""
    if not inner:
        _check_class_level(folder)
    found = {path: kinds_of_items(path / inner, options) for path in subfolders(folder)}
    unwanted = companion_kinds(kind for items in found.values() for kind in items.values())
    if all(set(items.values()) - unwanted - {"image"} for items in found.values() if items):
        unwanted.add("image")  # where every class has MRI data, pictures are its previews
    files = {path: without_kinds(items, unwanted, options) for path, items in found.items()}
    for path in files:
        if not (files[path] or allow_empty or _is_for_runs(path, out)):
            raise InputError(
                f"The class folder {path} holds no {KINDS_OF_ITEM}. "
                f"Add some or, if it is no class, move it out of {folder}."
            )
    refuse_splits_as_classes([path.name for path in files if files[path]], folder)
    entries = [entry for members in files.values() for entry in members]
    if not entries:
        return None
    labels, classes = encode_labels(np.repeat([path.name for path in files], [len(x) for x in files.values()]))
    source, numbers = file_source(entries)
    return Examples(source, np.arange(len(source)), labels[numbers], classes)


def _with_subjects(splits: Splits) -> Splits:
    """Group the files of all splits at once, so that a subject has one name in all of them."""
    sources: list[Any] = [examples.source for examples in splits.values()]
    paths = [Path(name) for source in sources for name in source.names(range(len(source)))]
    subjects = find_subjects(paths, any(source.has_mri for source in sources))
    if subjects is None:
        return splits
    grouped_by = subjects_origin(subjects)
    parts = np.split(subjects, np.cumsum([len(source) for source in sources])[:-1])
    return {
        name: replace(splits[name], groups=part, grouped_by=grouped_by)
        for name, part in zip(splits, parts, strict=True)
    }


def read_class_folders(folder: Path, is_ungrouped: bool, options: ItemOptions, out: Path | None = None) -> Splits:
    """Read `CLASS/...`, `SPLIT/CLASS/...` or `CLASS/SPLIT/...`. A test folder without classes is left out."""
    folder = _unwrapped(folder)
    named = [(split, path) for path in subfolders(folder) if (split := split_named(path.name))]
    # Without folders below them, names such as "train" and "test_tube" are classes.
    folders = {split: path for split, path in named if subfolders(path)}
    for split, path in named:
        if subfolders(path) and folders[split] != path:
            raise InputError(f"{folders[split]} and {path} both look like the {split} split. Merge or rename them.")
    if folders and (others := [path.name for path in subfolders(folder) if path not in folders.values()]):
        logger.warning("Leaving out the folders that are no labelled split: %s", abbreviate(others))
    shared = [] if folders else _shared_subfolders(folder)
    inner = {split: name for name in shared if (split := split_named(name))}
    if "train" in inner and len(inner) == len(shared):
        splits = {split: _read_classes(folder, split != "train", options, out, name) for split, name in inner.items()}
    else:
        folders = {split: _unwrapped(path) for split, path in folders.items()} or {"train": folder}
        splits = {split: _read_classes(path, split != "train", options, out) for split, path in folders.items()}
    if not any(splits.values()):
        raise InputError(
            f"{folder} holds no parquet files and no class folders. Put each class's images in a folder named after "
            f"it, such as {folder / 'cat' / '001.png'}."
        )
    found = {split: examples for split, examples in splits.items() if examples}
    return found if is_ungrouped else _with_subjects(found)
