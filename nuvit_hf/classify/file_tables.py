"""Files listed in a table, with their labels, subjects and splits."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nuvit_hf.classify.columns import (
    FOLD_COLUMN,
    LABEL_COLUMNS,
    PERSON_COLUMNS,
    ColumnChoice,
    first_column,
    split_column,
)
from nuvit_hf.classify.groups import with_found_groups
from nuvit_hf.classify.patterns import file_source
from nuvit_hf.classify.subjects import find_subjects, subjects_origin
from nuvit_hf.classify.targets import NO_LABELS, are_lists
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import Entry, ItemOptions
from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.io.tables import PATH_COLUMNS, canonical_number
from nuvit_hf.train.examples import Examples, TaskName, encode_labels, label_spelling
from nuvit_hf.train.splits import Splits, split_named

_BLANKS = r"|n/?a|nan|inf|null|\?|#n/a|#[a-z/0]+[!?]"  # with a spreadsheet's errors, such as #REF!


def _locate(text: str, table: Path) -> Path | None:
    """Find a path that is absolute, or relative to the table or to the current folder, with either kind of slash."""
    spellings = (Path(name).expanduser() for name in (text, text.replace("\\", "/")))
    return next((x for path in spellings for x in (table.parent / path, path) if text and x.exists()), None)


def _option_columns(options: ItemOptions) -> list[str]:
    """Name the columns that give a row options of its own. In a table of scans, "mask" means something else."""
    return (
        ["frame", "beam_centre", "mask", "variable"] if options.get("diffraction") else [*KSpaceOptions.__annotations__]
    )


def _frame(text: str | None, row: str) -> int | None:
    if text is not None and not canonical_number(text).isdecimal():
        raise InputError(f"{row}: frame is {text}. Give a whole number, counting from 0.")
    return None if text is None else int(canonical_number(text))


def table_entries(table: pd.DataFrame, origin: Path, options: ItemOptions) -> list[Entry]:
    """Return the files that `read_table`'s rows list. A row's own options replace the common ones."""
    own = {name: first_column(table.columns, [name]) for name in _option_columns(options)}
    locate, kind = cache(lambda text: _locate(text, origin)), "pattern" if options.get("diffraction") else ""
    path_column, entries = first_column(table.columns, PATH_COLUMNS), []
    for number, cells in zip(table.index, table.to_dict("records"), strict=True):
        row, text = f"{origin}, row {number}", cells[path_column]
        if (path := locate(text)) is None:
            cause = f"there is no file {origin.parent / text}" if text else f"{path_column} is blank"
            raise InputError(f"{row}: {cause}. Give a path that is absolute or relative to the table, or drop the row.")
        given: Any = {name: cells[column] for name, column in own.items() if column and cells[column]}
        given |= {name: locate(given[name]) or given[name] for name in given.keys() & {"trajectory", "mask"}}
        frame = _frame(given.pop("frame", None), row)
        entries.append(Entry(path, options | given, row, kind, frame))
    return entries


def _filled(cells: pd.Series, origin: Path) -> pd.Series:
    """Return a column with each value in its commonest spelling, whatever its letter case or decimal mark."""
    if (blank := cells.str.fullmatch(f"(?:{_BLANKS})", case=False) | ((cells == "-") & ~(cells == "+").any())).any():
        shown = f" ({cell})" if (cell := cells[blank.to_numpy()].iloc[0]) else ""
        raise InputError(f"{origin}, row {blank.idxmax()}: {cells.name} is blank{shown}. Fill it in, or drop the row.")
    values = cells.str.normalize("NFKC").str.split().str.join(" ").map(label_spelling)
    spellings = {name.casefold(): name for name, _ in reversed(Counter(values).most_common())}
    return values.str.casefold().map(spellings)


def _split_of_rows(table: pd.DataFrame, origin: Path) -> pd.Series:
    if (column := split_column(table)) is None:
        return pd.Series("train", table.index, name="split")
    splits = _filled(table[column], origin).map(split_named)
    if splits.isna().any():
        row = splits.isna().idxmax()
        raise InputError(f"{origin}, row {row}: {column} is {table[column][row]!r}. Use train, validation or test.")
    return splits


def labelled_rows(
    table: pd.DataFrame, origin: Path, label_column: str, task: TaskName | None
) -> tuple[pd.DataFrame, pd.Series]:
    """Return `read_table`'s rows with labels spelled alike, and their splits, less a test split with no labels."""
    splits = _split_of_rows(table, origin)
    if (splits != "test").any() and (table[label_column][splits == "test"] == "").all():
        table, splits = table[splits != "test"], splits[splits != "test"]
    cells = table[label_column]
    if task == "multi_label" or (task is None and are_lists(cells.unique().tolist())):
        cells = cells.replace("", NO_LABELS)
    return table.assign(**{label_column: _filled(cells, origin)}), splits


def read_file_table(table: pd.DataFrame, origin: Path, columns: ColumnChoice, options: ItemOptions) -> Splits:
    """Turn `read_table`'s rows into splits. Without a usual name, the labels are the only column with no other use."""
    known = [PATH_COLUMNS, [split_column(table)], *([name] for name in _option_columns(options))]
    others = table.columns.drop(list({first_column(table.columns, names) for names in known} - {None}))
    spare = [x for x in others if not first_column([x], [*PERSON_COLUMNS, FOLD_COLUMN, columns.group, "id"])]
    usual = [*LABEL_COLUMNS, *(spare if len(spare) == 1 and not columns.usual_label else ())]
    label_column, group_column = columns.find(list(table.columns), usual, str(origin))
    table, splits = labelled_rows(table, origin, label_column, columns.task)
    splits = pd.Series("train", splits.index, name=splits.name) if columns.is_pooled else splits
    source, numbers = file_source(table_entries(table, origin, options))
    table, splits = table.iloc[numbers], splits.iloc[numbers]  # a stack has a row for each of its frames
    labels, classes = encode_labels(table[label_column].to_numpy(str))
    paths = [Path(name).absolute() for name in source.names(range(len(source)))]
    _refuse_spanning("file", [path.resolve() for path in paths], splits, origin)
    groups, grouped_by = None, tuple[str, ...]()
    if not columns.is_ungrouped:
        person = first_column(table.columns.drop(label_column), PERSON_COLUMNS)
        groups = _filled(table[person], origin).to_numpy(str) if person else find_subjects(paths, source.has_mri)
        grouped_by = (person,) if person else subjects_origin(groups)
        _refuse_spanning("subject", groups, splits, origin)
        if group_column not in (None, person):
            chosen = _filled(table[group_column], origin)
            _refuse_spanning("subject", groups, chosen, origin)
            groups, grouped_by = chosen.to_numpy(str), (str(group_column),)
            _refuse_spanning(str(group_column), groups, splits, origin)
    examples = Examples(source, np.arange(len(table)), labels, classes, groups, grouped_by, label_column=label_column)
    found = {name: examples.select((splits == name).to_numpy()) for name in splits.unique()}
    if columns.names_groups(table.columns):
        return found
    unused = table[others.drop(label_column, errors="ignore")]
    return with_found_groups(found, {name: unused[(splits == name).to_numpy()] for name in found})


def _refuse_spanning(kind: str, members: Iterable[object] | None, parts: pd.Series, origin: Path) -> None:
    """Stop if rows with the same member lie in different parts, such as splits or folds."""
    first: dict[object, tuple[int, str]] = {}
    for (row, part), member in zip(parts.items(), () if members is None else members, strict=False):
        other, other_part = first.setdefault(member, (row, part))
        if other_part != part:
            raise InputError(
                f"{origin}, row {row}: its {kind} has the {parts.name} {part}, but {other_part} in row {other}, which "
                f"would inflate the scores. Keep each {kind} in one {parts.name}, or correct the subject column."
            )
