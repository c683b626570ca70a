"""What DATA means on the command line."""

import re
from pathlib import Path

from nuvit_hf.data.class_folders import find_files, read_class_folders
from nuvit_hf.data.columns import Columns
from nuvit_hf.data.examples import Source
from nuvit_hf.data.image_source import ImageSource
from nuvit_hf.data.splits import Splits
from nuvit_hf.data.tables import read_hub, read_parquet
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import IMAGE_SUFFIXES


def load_splits(data: str | Path, columns: Columns) -> Splits:
    """Open a Hub name, parquet files or class folders. Data with no splits of its own is all "train"."""
    path = Path(data)
    if not path.exists():
        if isinstance(data, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", data) and not path.parent.exists():
            return read_hub(data, columns)
        raise InputError(f"{data}: there is no such file or folder. Check the path; a Hub name reads owner/name.")
    if path.is_file():
        if path.suffix.lower() != ".parquet":
            raise InputError(f"{data} is not a data set. Give a folder of class folders, parquet files or a Hub name.")
        return read_parquet(path.parent, [path], columns)
    if files := find_files(path, (".parquet",)):
        return read_parquet(path, files, columns)
    if columns.label or columns.group not in (None, "none"):
        raise InputError(f"{data} holds class folders, which have no columns. Drop --label-column and --group-by.")
    return read_class_folders(path)


def load_unlabelled(paths: list[Path]) -> list[Source]:
    """Open files, and the images below any folders among them, in order."""
    images = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder. Check the path.")
        found = find_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no images ({' '.join(IMAGE_SUFFIXES)}). Give another folder.")
        images += found
    return [ImageSource.from_files(images)] if images else []
