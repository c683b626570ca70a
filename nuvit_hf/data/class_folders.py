"""Images sorted into a folder per class, with or without a folder per split above them."""

import logging
import os
from pathlib import Path

import numpy as np

from nuvit_hf.data.examples import Examples, abbreviate, encode_labels, natural_order
from nuvit_hf.data.image_source import ImageSource
from nuvit_hf.data.splits import Splits, split_named
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import IMAGE_SUFFIXES

_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
RUN_RECORD = "run.json"
logger = logging.getLogger(__name__)


def _is_data_folder(folder: Path) -> bool:
    """Pass over what systems and tools leave beside data, a run folder included."""
    return not (folder.name.startswith(".") or folder.name in _SYSTEM_FOLDERS or (folder / RUN_RECORD).exists())


def find_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """List the files at any depth with one of these suffixes in any letter case, in natural order."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if _is_data_folder(Path(parent, name)) and os.path.realpath(Path(parent, name)) not in visited
        ]
        found += [f"{parent}/{name}" for name in files if name.lower().endswith(suffixes) and not name.startswith(".")]
    return [Path(name) for name in sorted(found, key=natural_order)]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_data_folder(path))


def _read_classes(folder: Path, allow_empty: bool) -> Examples | None:
    files = {path: find_files(path, IMAGE_SUFFIXES) for path in _subfolders(folder)}
    for path in files:
        if not files[path] and not allow_empty:
            raise InputError(
                f"The class folder {path} holds no images ({' '.join(IMAGE_SUFFIXES)}). Add some, or remove it."
            )
    paths = [path for members in files.values() for path in members]
    if not paths:
        return None
    labels, classes = encode_labels(np.repeat([path.name for path in files], [len(x) for x in files.values()]))
    return Examples(ImageSource.from_files(paths), np.arange(len(paths)), labels, classes)


def read_class_folders(folder: Path) -> Splits:
    """Read `folder/CLASS/...` or `folder/SPLIT/CLASS/...`. A test folder without classes is left out."""
    named = [(split, path) for path in _subfolders(folder) if (split := split_named(path.name))]
    # Without folders below them, names such as "train" and "test_tube" are classes.
    folders = {split: path for split, path in named if _subfolders(path)}
    for split, path in named:
        if _subfolders(path) and folders[split] != path:
            raise InputError(f"{folders[split]} and {path} both look like the {split} split. Merge or rename them.")
    if folders and (others := [path.name for path in _subfolders(folder) if path not in folders.values()]):
        logger.warning("Leaving out the folders that are no labelled split: %s", abbreviate(others))
    folders = folders or {"train": folder}
    splits = {split: _read_classes(path, allow_empty=split != "train") for split, path in folders.items()}
    if not any(splits.values()):
        raise InputError(
            f"{folder} holds no parquet files and no class folders. Put each class's images in a folder named after "
            f"it, such as {folder / 'cat' / '001.png'}."
        )
    return {split: examples for split, examples in splits.items() if examples}
