"""What DATA means on the command line."""

import re
from itertools import groupby
from pathlib import Path
from typing import Unpack

from nuvit_hf.data.class_folders import find_files, read_class_folders
from nuvit_hf.data.column_choice import ColumnChoice
from nuvit_hf.data.examples import Source
from nuvit_hf.data.image_source import ImageSource
from nuvit_hf.data.particle_source import ParticleFiles, ParticleSource, labelled_particles
from nuvit_hf.data.splits import Splits
from nuvit_hf.data.tables import read_hub, read_parquet
from nuvit_hf.io import read_particles
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import IMAGE_SUFFIXES
from nuvit_hf.io.particle_files import holds_particles


def load_splits(data: str | Path, columns: ColumnChoice, **files: Unpack[ParticleFiles]) -> Splits:
    """Open a Hub name, parquet files, class folders or particles. Data with no splits of its own is all "train"."""
    path = Path(data)
    if not path.exists():
        if isinstance(data, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", data) and not path.parent.exists():
            return read_hub(data, columns)
        raise InputError(f"{data}: there is no such file or folder. Check the path; a Hub name reads owner/name.")
    if holds_particles(path):
        return {"train": labelled_particles(read_particles(path, **files), columns)}
    if path.is_file():
        if path.suffix.lower() != ".parquet":
            raise InputError(
                f"{data} is not a data set. Give class folders, parquet files, a .star or .cs file, or a Hub name."
            )
        return read_parquet(path.parent, [path], columns)
    if tables := find_files(path, (".parquet",)):
        return read_parquet(path, tables, columns)
    if columns.label or columns.group not in (None, "none"):
        raise InputError(f"{data} holds class folders, which have no columns. Drop --label-column and --group-by.")
    return read_class_folders(path)


def load_unlabelled(paths: list[Path], **files: Unpack[ParticleFiles]) -> list[Source]:
    """Open particle files, image files, and the images below any other folders, in order."""
    sources: list[Source] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder. Check the path.")
    for are_particles, group in groupby(paths, holds_particles):
        if are_particles:
            sources += [ParticleSource(read_particles(path, **files)) for path in group]
        else:
            sources.append(ImageSource.from_files([image for path in group for image in _images_at(path)]))
    return sources


def _images_at(path: Path) -> list[Path]:
    found = find_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    if not found:
        raise InputError(f"{path} holds no images ({' '.join(IMAGE_SUFFIXES)}). Give another folder.")
    return found
