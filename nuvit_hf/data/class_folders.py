"""Files sorted into a folder per class, with or without a folder per split above them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuvit_hf.data.examples import Examples, abbreviate, encode_labels
from nuvit_hf.data.file_source import Entry, FileSource
from nuvit_hf.data.finding import KINDS_OF_ITEM, kinds_of_items, kinds_of_notes, subfolders, without_kinds
from nuvit_hf.data.splits import Splits, split_named
from nuvit_hf.data.subjects import find_subjects
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace import KSpaceOptions

logger = logging.getLogger(__name__)


def _read_classes(folder: Path, allow_empty: bool, options: KSpaceOptions) -> Examples | None:
    found = {path: kinds_of_items(path, options) for path in subfolders(folder)}
    unwanted = kinds_of_notes(kind for items in found.values() for kind in items.values())
    if all(set(items.values()) - unwanted - {"image"} for items in found.values() if items):
        unwanted.add("image")  # where every class has MRI data, pictures are its previews
    files = {path: without_kinds(items, unwanted) for path, items in found.items()}
    for path in files:
        if not files[path] and not allow_empty:
            raise InputError(f"The class folder {path} holds no {KINDS_OF_ITEM}. Add some, or remove it.")
    paths = [path for members in files.values() for path in members]
    if not paths:
        return None
    labels, classes = encode_labels(np.repeat([path.name for path in files], [len(x) for x in files.values()]))
    source = FileSource([Entry(path, options) for path in paths])
    return Examples(source, np.arange(len(paths)), labels, classes)


def _with_subjects(splits: Splits) -> Splits:
    """Group the files of all splits at once, so that a subject has one name in all of them."""
    sources: list[Any] = [examples.source for examples in splits.values()]
    paths = [entry.path for source in sources for entry in source.entries]
    subjects = find_subjects(paths, any(source.has_mri for source in sources))
    if subjects is None:
        return splits
    parts = np.split(subjects, np.cumsum([len(source) for source in sources])[:-1])
    return {name: replace(splits[name], groups=part) for name, part in zip(splits, parts, strict=True)}


def read_class_folders(folder: Path, is_ungrouped: bool, options: KSpaceOptions) -> Splits:
    """Read `folder/CLASS/...` or `folder/SPLIT/CLASS/...`. A test folder without classes is left out."""
    named = [(split, path) for path in subfolders(folder) if (split := split_named(path.name))]
    # Without folders below them, names such as "train" and "test_tube" are classes.
    folders = {split: path for split, path in named if subfolders(path)}
    for split, path in named:
        if subfolders(path) and folders[split] != path:
            raise InputError(f"{folders[split]} and {path} both look like the {split} split. Merge or rename them.")
    if folders and (others := [path.name for path in subfolders(folder) if path not in folders.values()]):
        logger.warning("Leaving out the folders that are no labelled split: %s", abbreviate(others))
    folders = folders or {"train": folder}
    splits = {split: _read_classes(path, split != "train", options) for split, path in folders.items()}
    if not any(splits.values()):
        raise InputError(
            f"{folder} holds no parquet files and no class folders. Put each class's images in a folder named after "
            f"it, such as {folder / 'cat' / '001.png'}."
        )
    found = {split: examples for split, examples in splits.items() if examples}
    return found if is_ungrouped else _with_subjects(found)
