"""Files listed in a table, with their labels, subjects and splits."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nuvit_hf.data.column_choice import LABEL_COLUMNS, ColumnChoice, first_column
from nuvit_hf.data.examples import Examples, encode_labels
from nuvit_hf.data.file_source import Entry, FileSource
from nuvit_hf.data.splits import Splits, split_named
from nuvit_hf.data.subjects import find_subjects
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.io.label_tables import PATH_COLUMNS, canonical_number

_BLANKS = ("", "n/a", "na", "nan", "#n/a", "null", "-", "?")


def _locate(text: str, table: Path) -> Path | None:
    """Find a path that is absolute, or relative to the table or to the current folder, with either kind of slash."""
    spellings = (Path(name).expanduser() for name in (text, text.replace("\\", "/")))
    return next((x for path in spellings for x in (table.parent / path, path) if text and x.exists()), None)


def table_entries(table: pd.DataFrame, origin: Path, options: KSpaceOptions) -> list[Entry]:
    """Return the files that `read_table`'s rows list. A row's own k-space options replace the common ones."""
    own = {name: first_column(table.columns, [name]) for name in KSpaceOptions.__annotations__}
    path_column, entries = first_column(table.columns, PATH_COLUMNS), []
    for number, cells in zip(table.index, table.to_dict("records"), strict=True):
        row, text = f"{origin}, row {number}", cells[path_column]
        if (path := _locate(text, origin)) is None:
            cause = f"there is no file {origin.parent / text}" if text else f"{path_column} is blank"
            raise InputError(f"{row}: {cause}. Give a path that is absolute or relative to the table, or drop the row.")
        given: Any = {name: cells[column] for name, column in own.items() if column and cells[column]}
        if "trajectory" in given:
            given["trajectory"] = _locate(given["trajectory"], origin) or given["trajectory"]
        entries.append(Entry(path, options | given, row))
    return entries


def _filled(cells: pd.Series, origin: Path) -> pd.Series:
    """Return a column with each value in its commonest spelling, whatever its letter case or decimal mark."""
    if (blank := cells.str.lower().isin(_BLANKS)).any():
        raise InputError(f"{origin}, row {blank.idxmax()}: {cells.name} is blank. Fill it in, or drop the row.")
    values = cells.str.split().str.join(" ").map(canonical_number)
    spellings = {name.casefold(): name for name, _ in reversed(Counter(values).most_common())}
    return values.str.casefold().map(spellings)


def _split_of_rows(table: pd.DataFrame, origin: Path) -> pd.Series:
    if (column := first_column(table.columns, ["split", "partition"])) is None:
        return pd.Series("train", table.index)
    splits = _filled(table[column], origin).map(split_named)
    if splits.isna().any():
        row = splits.isna().idxmax()
        raise InputError(f"{origin}, row {row}: {column} is {table[column][row]!r}. Use train, validation or test.")
    return splits


def read_file_table(table: pd.DataFrame, origin: Path, columns: ColumnChoice, options: KSpaceOptions) -> Splits:
    """Turn `read_table`'s rows into splits. A test split with no labels at all is left out."""
    label_column, group_column = columns.find(list(table.columns), LABEL_COLUMNS, str(origin))
    splits = _split_of_rows(table, origin)
    if (splits != "test").any() and (table[label_column][splits == "test"] == "").all():
        table, splits = table[splits != "test"], splits[splits != "test"]
    labels, classes = encode_labels(_filled(table[label_column], origin).to_numpy(str))
    source = FileSource(table_entries(table, origin, options))
    examples = Examples(source, np.arange(len(table)), labels, classes)
    paths = [entry.path.resolve() for entry in source.entries]
    if group_column:
        examples = replace(examples, groups=_filled(table[group_column], origin).to_numpy(str))
    elif not columns.is_ungrouped:
        examples = replace(examples, groups=find_subjects(paths, source.has_mri))

    for kind, members in (("file", paths), (group_column or "subject", examples.groups)):
        first: dict[object, int] = {}
        for row, member in zip(table.index, [] if members is None else members, strict=False):
            other = first.setdefault(member, row)
            if other != row and splits[other] != splits[row]:
                raise InputError(
                    f"{origin}, row {row}: its {kind} is in the {splits[row]} split, but in the {splits[other]} split "
                    f"in row {other}, which would inflate the scores. Keep each {kind} in one split."
                )
    return {name: examples.select((splits == name).to_numpy()) for name in splits.unique()}
