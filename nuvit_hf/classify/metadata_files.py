"""Folders of images with a metadata.csv, metadata.jsonl or metadata.parquet, as `datasets` lays them out."""

import glob
import os
import re
from collections import defaultdict
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
from numpy.typing import NDArray

from nuvit_hf.classify.columns import (
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    ColumnChoice,
    first_column,
    named_splits,
    split_column,
)
from nuvit_hf.classify.file_tables import labelled_rows, table_entries
from nuvit_hf.classify.hub import files_by_split, image_column, labelled_splits, loading_table
from nuvit_hf.io.files import first_bytes, read_text
from nuvit_hf.io.tables import PATH_COLUMNS, read_table
from nuvit_hf.train.examples import TaskName
from nuvit_hf.train.splits import Splits, split_named


def read_metadata(root: Path, files: list[Path], columns: ColumnChoice) -> Splits | None:
    """Read the images that metadata files list. Return None if none of them has both file names and labels."""
    tables: dict[str, list[datasets.Dataset]] = defaultdict(list)
    labels = [columns.label, columns.usual_label, *LABEL_COLUMNS]
    for split, paths in files_by_split(root, files).items():
        for path in map(Path, paths):
            table = _typed_table(path, labels, columns.task) if path.suffix == ".csv" else _written_table(path)
            if table and first_column(table.column_names, labels):
                own = _listed_splits(table, path) if path.parent == root.absolute() else None
                for name in [split] if own is None else np.unique(own).tolist():
                    tables[name].append(table if own is None else table.select(np.flatnonzero(own == name)))
    return labelled_splits(tables, str(root), columns) if tables else None


def _typed_table(path: Path, labels: list[str | None], task: TaskName | None) -> datasets.Dataset | None:
    """Read a CSV file as any table of files is. `datasets` takes only commas, and reads 1.1 and 1.10 as one label."""
    if not (header := re.search(r"(?i)\b(\w+_)?file[_ ]name\b", read_text(path)[: 2**16])):
        return None
    table = read_table(path, [header[0].lower()])
    label, names = first_column(table.columns, labels), first_column(table.columns, [header[0]])
    if label is None or (table[label] == "").all():
        return None
    table, splits = labelled_rows(table, path, label, task)
    entries = table_entries(table[[names]].set_axis(PATH_COLUMNS[:1], axis=1), path, {})
    cells = table.drop(columns=names).to_dict("list")
    if column := split_column(table):
        del cells[column]
        cells[SPLIT_COLUMNS[0]] = splits.tolist()
    return datasets.Dataset.from_dict(cells | {"image": [{"bytes": None, "path": str(x.path)} for x in entries]})


def _written_table(path: Path) -> datasets.Dataset | None:
    """Have `datasets` read a JSON Lines or parquet file, unless it has no file names."""
    with loading_table(str(path), "Write it again, with file names that are relative to it."):
        is_parquet = path.suffix == ".parquet"
        start = str(pyarrow.parquet.read_schema(path)).encode() if is_parquet else first_bytes(path, 2**16)
        if b"file_name" not in start:
            return None
        return datasets.load_dataset("imagefolder", data_files=[glob.escape(str(path))], split="train")


def _listed_splits(table: datasets.Dataset, path: Path) -> NDArray[np.str_] | None:
    """Return each row's split, if one metadata file names them all: in a column, or by its files' top folders."""
    cells = table.with_format("arrow")
    if column := first_column(table.column_names, SPLIT_COLUMNS):
        return np.array(named_splits(cells[column].to_pylist(), column, path))
    files = (cell["path"] if cell else path for cell in cells[image_column(table, str(path))].to_pylist())
    splits = [split_named(next(iter(Path(os.path.relpath(file, path.parent)).parent.parts), "")) for file in files]
    return None if None in splits else np.array(splits)
