"""Which of a table's columns hold the labels and the groups."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.train.examples import TaskName
from nuvit_hf.train.splits import split_named

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", "category", "diagnosis", "grade")
FOLD_COLUMN = "fold"
SPLIT_COLUMNS = ("split", "partition")
PERSON_COLUMNS = tuple(
    name + end for name in ("subject", "patient", "participant") for end in ("", "_id", "_no", "_number")
)


def _key(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


def first_column(available: Iterable[str], names: Iterable[str | None]) -> str | None:
    """Return the first of `names` that a table has, as it spells it. Letter case and word breaks do not matter."""
    spellings = {_key(name): name for name in available}
    return next(filter(None, (spellings.get(_key(name)) for name in names if name)), None)


def is_named_as_label(name: str) -> bool:
    """Tell whether a column's name, such as fine_label or class_name, says that it holds classes of some kind."""
    return bool(set(re.findall("[a-z]+", name.lower())) & {*LABEL_COLUMNS, "subclass", "subtype", "species"})


class ColumnChoice(NamedTuple):
    """`label` and `group` must exist if given. The `usual_` ones, a run's own, are tried before the common names.

    A group column of "none" means that the rows are independent. Without a `task`, the labels decide on it. If
    `is_pooled`, the data's own splits are joined into one.
    """

    label: str | None = None
    group: str | None = None
    usual_label: str | None = None
    usual_group: str | None = None
    task: TaskName | None = None
    is_pooled: bool = False

    @property
    def is_ungrouped(self) -> bool:
        """Whether the user has said that the rows are independent."""
        return (self.group or self.usual_group or "").lower() == "none"

    def names_groups(self, available: Iterable[str]) -> bool:
        """Tell whether the user has said how the rows of a table with these columns are grouped."""
        return self.is_ungrouped or first_column(available, [self.group, self.usual_group]) is not None

    def find(self, available: Sequence[str], common_labels: Iterable[str], origin: str) -> tuple[str, str | None]:
        """Return the label column and any group column, as the table spells them."""
        listing = f"Its columns are {abbreviate(available, 40)}."
        label = first_column(available, [self.label] if self.label else [self.usual_label, *common_labels])
        if label is None:
            raise InputError(f"{origin} has no column {self.label or 'of labels'}. {listing} Use --label-column.")
        if self.is_ungrouped:
            return label, None
        group = first_column(
            available, [self.group] if self.group else [self.usual_group, *PERSON_COLUMNS, FOLD_COLUMN]
        )
        if self.group and group is None:
            raise InputError(f"{origin} has no column {self.group}. {listing} Name one of them with --group-by.")
        return label, None if group == label else group


def named_splits(names: Iterable[object], column: str, origin: object) -> list[str]:
    """Return the split that each cell of a column names, and refuse a cell that names none."""
    cells = list(map(str, names))
    splits = {cell: split_named(cell) for cell in dict.fromkeys(cells)}
    if unknown := [cell for cell, split in splits.items() if split is None]:
        raise InputError(f"{origin}: a row's {column} is {unknown[0]!r}. Use train, validation or test.")
    return [str(splits[cell]) for cell in cells]


def split_column(table: pd.DataFrame) -> str | None:
    """Return the column with a usual name for the splits or, failing that, one that holds only their names."""

    def holds_splits(name: str) -> bool:
        splits = [split_named(str(value)) for value in table[name].drop_duplicates()[:4]]
        return "train" in splits and None not in splits and len(set(splits)) == len(splits) > 1

    return first_column(table.columns, SPLIT_COLUMNS) or next(filter(holds_splits, table.columns), None)
