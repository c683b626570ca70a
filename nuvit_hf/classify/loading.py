"""Open whatever DATA names: tables, folders, particle files or a data set on the Hub."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from itertools import groupby
from pathlib import Path
from types import ModuleType
from typing import Any, Unpack

import numpy as np

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.file_sources import FileSource
from nuvit_hf.classify.file_tables import read_file_table, table_entries
from nuvit_hf.classify.folders import (
    KINDS_OF_ITEM,
    find_files,
    find_items,
    kinds_of_items,
    read_class_folders,
    subfolders,
)
from nuvit_hf.classify.patterns import PatternFiles, PatternTable, file_source, with_stacks_as_groups
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.classify.targets import with_task
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.io import read_particles
from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.io.files import first_bytes, is_hub_name
from nuvit_hf.io.items import Entry, FileOptions, ItemOptions, separate
from nuvit_hf.io.kspace.options import refuse_unused
from nuvit_hf.io.particles import ParticleFiles, holds_particles
from nuvit_hf.io.particles.cryodrgn import is_stack_list
from nuvit_hf.io.particles.table import Particles
from nuvit_hf.io.scans.oasis import holds_oasis, read_oasis
from nuvit_hf.io.tables import TABLE_SUFFIXES, read_table
from nuvit_hf.train.examples import Examples, Source, encode_labels
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.splits import Splits

_LABEL_COLUMNS = ("rlnClassNumber", "alignments3D/class")
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # as `datasets` names them

TABLE_NAME = "labels.csv"  # a folder that holds this stands for it


def labelled_particles(particles: Particles, columns: ColumnChoice) -> Examples:
    """Label particles by a column. Unless another group is named, rows that share pixels form one."""
    if not particles.columns:
        raise InputError(f"{particles.path} is a bare stack, which has no labels. Give its .star or .cs file.")
    label, group = columns.find(particles.columns, _LABEL_COLUMNS, str(particles.path))
    values = particles.column(label)
    if values.ndim > 1 or (values.dtype.kind == "f" and (values % 1 != 0).any() and columns.task != "regression"):
        raise InputError(
            f"{particles.path}: {label} does not hold one class for each particle. Use --label-column, or for a "
            "quantity --task regression."
        )
    groups = particles.column(group) if group else particles.independent_units
    grouped_by = (group,) if group else ("shared pixels",) if len(np.unique(groups)) < len(groups) else ()
    source, rows = ParticleSource(particles), np.arange(len(particles))
    return Examples(source, rows, *encode_labels(values), groups, grouped_by, may_be_grades=False)


def _tables(module: str = "hub") -> ModuleType:
    """Import a reader of the Hub's layout on first use: `datasets` takes a second to load."""
    return import_module(f"nuvit_hf.classify.{module}")


def _table_at(path: Path) -> Path | None:
    table = path / TABLE_NAME if path.is_dir() else path
    return table if table.is_file() and table.suffix.lower() in TABLE_SUFFIXES and not is_stack_list(table) else None


def _without_config(data: str | Path) -> tuple[str | Path, str | None]:
    """Split NAME:CONFIG, unless a file or folder has that whole name."""
    name, _, config = str(data).rpartition(":")
    if name and config and not Path(data).exists() and (is_hub_name(name) or Path(name).is_dir()):
        return name, config
    return data, None


def hub_name(data: str | Path) -> str | None:
    """Return the data's name on the Hub, without any config, or None if it is local."""
    name, _ = _without_config(data)
    return str(name) if is_hub_name(name) else None


def _has_configs(folder: Path) -> bool:
    """Tell whether a folder's card says which files make its configs and splits."""
    header = re.match(rb"\s*---.*?\n---", first_bytes(folder / "README.md", 2**20), re.DOTALL)
    return bool(header and b"\nconfigs:" in header[0])


def load_splits(
    data: str | Path, columns: ColumnChoice, out: Path | None = None, **files: Unpack[FileOptions]
) -> Splits:
    """Open labelled data of any kind. Data with no splits of its own is all "train". `out` is a run's folder."""
    particle_files, options = separate(files)
    splits = _read_splits(data, columns, out, particle_files, options)
    splits = with_task(_pooled(splits) if columns.is_pooled else splits, columns.task, data)
    if options.get("diffraction"):
        refuse_unused(data, particle_files)
        for name, examples in splits.items():
            if isinstance(examples.source, ImageSource):
                splits[name] = replace(examples, source=PatternTable(examples.source, str(data), options))
        return splits if columns.is_ungrouped else with_stacks_as_groups(splits)
    _apply_options([examples.source for examples in splits.values()], str(data), files)
    return splits


def _pooled(splits: Splits) -> Splits:
    """Join splits of class folders. The readers of tables have joined their own."""
    if len(parts := list(splits.values())) == 1:
        return {"train": parts[0]}
    sources: list[Any] = [x.source for x in parts]
    source, starts = file_source([entry for x in sources for entry in x.entries])[0], np.cumsum([0, *map(len, sources)])
    rows = np.concatenate([x.rows + start for x, start in zip(parts, starts, strict=False)])
    labels, classes = encode_labels(np.concatenate([np.array(x.classes)[x.labels] for x in parts]))
    named = [x.groups for x in parts if x.groups is not None]
    groups = np.concatenate(named) if len(named) == len(parts) else None
    return {"train": Examples(source, rows, labels, classes, groups, parts[0].grouped_by if named else ())}


def _apply_options(sources: list[Source], data: str, files: FileOptions) -> None:
    """Pass the options for pictures to tables of them, and refuse those that none of the sources can use."""
    particle_files, options = separate(files)
    images = [source for source in sources if isinstance(source, ImageSource)]
    if len(images) == len(sources):
        refuse_unused(data, particle_files)
    if not images:
        refuse_unused(data, options)
    for source in images:
        if not isinstance(source, FileSource):  # whose entries hold their own
            source.state(data, options)


def _read_splits(
    data: str | Path, columns: ColumnChoice, out: Path | None, particle_files: ParticleFiles, options: ItemOptions
) -> Splits:
    data, config = _without_config(data)
    path = Path(data)
    if is_hub_name(data):
        return _tables().read_hub(str(data), config, columns)
    if config:
        if not _has_configs(path):
            raise InputError(f"{data} has no README.md that lists configs. Give the folder of {config} itself.")
        return _tables().read_hub(str(path.absolute()), config, columns)
    if not path.exists():
        raise InputError(f"{data}: there is no such file or folder. Check the path; a Hub name reads owner/name.")
    if table := _table_at(path):
        return read_file_table(read_table(table), table, columns, options)
    if not options.get("diffraction") and holds_particles(path):
        return {"train": labelled_particles(read_particles(path, **particle_files), columns)}
    if path.is_file():
        if path.suffix.lower() != ".parquet":
            raise InputError(
                f"{data} is not a data set. Give class folders, a CSV or XLSX table of files, parquet files, "
                "a .star or .cs file, or a Hub name."
            )
        return _tables().read_parquet(path.parent, [path], columns)
    if holds_oasis(path):
        return read_file_table(read_oasis(path), path, columns, options)
    found = find_files(path, (".parquet", ".zip", *_METADATA))
    parts = [file for file in found if file.suffix.lower() == ".parquet" and file.name not in _METADATA]
    if _has_configs(path) and (splits := _tables().read_download(path, columns)):
        return splits
    metadata = [file for file in found if file.name in _METADATA]
    if metadata and (splits := _tables("metadata_files").read_metadata(path, metadata, columns)):
        return splits
    if parts:
        return _tables().read_parquet(path, parts, columns)
    archives = [file for file in found if file.suffix.lower() == ".zip"]
    if archives and not any(kinds_of_items(folder, options) for folder in subfolders(path)):
        return _tables().read_archives(path, archives, columns)
    if columns.label or (columns.group and not columns.is_ungrouped):
        raise InputError(f"{data} holds class folders, which have no columns. Drop --label-column and --group-by.")
    return read_class_folders(path, columns.is_ungrouped, options, out)


def as_paths(files: str | Path | Iterable[str | Path]) -> list[Path]:
    """Take one path or many."""
    return [Path(files)] if isinstance(files, str | Path) else [Path(file) for file in files]


def load_unlabelled(paths: list[Path], **files: Unpack[FileOptions]) -> list[Source]:
    """Open particle files, single items, and the items in any tables and below any other folders, in order."""
    sources: list[Source] = []
    particle_files, options = separate(files)
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: there is no such file or folder. Check the path.")
    if options.get("diffraction"):
        refuse_unused(paths[0], particle_files)
        return [PatternFiles([entry for path in paths for entry in _entries_at(path, options)])]
    for are_particles, group in groupby(paths, lambda path: not _table_at(path) and holds_particles(path)):
        if are_particles:
            sources += [ParticleSource(read_particles(path, **particle_files)) for path in group]
        else:
            sources.append(FileSource([entry for path in group for entry in _entries_at(path, options)]))
    _apply_options(sources, abbreviate(map(str, paths), 3), files)
    return sources


def _entries_at(path: Path, options: ItemOptions) -> list[Entry]:
    if table := _table_at(path):
        return table_entries(read_table(table), table, options)
    kind = "pattern" if options.get("diffraction") else ""
    found = find_items(path, options) if path.is_dir() else [Entry(path, options, kind=kind)]
    if not found:
        raise InputError(f"{path} holds no {KINDS_OF_ITEM}. Give another folder.")
    return found


def places_of(source: Source, rows: Rows) -> list[dict[str, Any]]:
    """Return each row's "file" and, for a diffraction pattern, its "frame"."""
    if isinstance(source, PatternFiles):
        return [{"file": str(path), "frame": frame} for path, frame in source.places(rows)]
    return [{"file": name} for name in source.names(rows)]
