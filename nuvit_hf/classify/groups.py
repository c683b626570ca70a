"""Which of a table's rows belong together, beyond what a column of subjects says."""

import logging
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nuvit_hf.classify.columns import FOLD_COLUMN, PERSON_COLUMNS, first_column, is_named_as_label
from nuvit_hf.train.splits import Splits, joined_groups

Codes = NDArray[np.int64]  # `(N,)` numbers that are equal where a column's values are
_LEAST_AGREEMENT = 0.8  # as a kappa. It is below 1 because a few patients change their diagnosis
_WEAK_AGREEMENT, _FEWEST_FOR_WEAK = 0.5, 10  # enough to group by, though not to stop a run, among this many values
_LUCK, _LUCK_TO_REFUSE = 0.1, 1e-3  # the highest chance of a coincidence at which to group, and to stop a run
_MOST_OF_A_CLASS, _RESTATED_SHARE = 0.8, 0.2
_VALUES_PER_CLASS = 3  # with fewer, a column is more likely one of scanners or sites than of patients
_MOST_RUNS = 1.2  # of neighbouring rows for each value, on average, in a table that lists one individual at a time
_INDIVIDUAL = re.compile("(animal|case|donor|individual|mouse|pt|rat|sample|specimen|subj)(id|no|number)?|p?id")

logger = logging.getLogger(__name__)


def _codes(cells: pd.Series) -> Codes:
    """Number a column's values, whatever their letter case. Each blank cell gets a number of its own."""
    codes, values = pd.factorize(cells)
    text = pd.Series(values).astype(str).str.normalize("NFKC").str.strip().str.casefold()
    codes = np.append(pd.factorize(text.mask(text.isin(["", "na", "n/a", "nan", "null", "?", "-"])))[0], -1)[codes]
    return np.where(codes < 0, len(values) + np.arange(len(codes)), codes)


def _filled_down(cells: pd.Series) -> pd.Series | None:
    """Fill in a column that names each patient only in their first row, as merged cells do. Others give None."""
    named = cells.mask(cells == "")
    is_sparse = _FEWEST_FOR_WEAK <= named.nunique() == named.count() <= len(named) * 2 / 3
    return named.ffill() if is_sparse and named.notna().iloc[0] else None


def _spans(groups: NDArray[Any], parts: NDArray[Any]) -> bool:
    """Tell whether any group has rows in two parts."""
    return bool(pd.DataFrame({"group": groups, "part": parts}).drop_duplicates()["group"].duplicated().any())


def _luck(codes: Codes, labels: Codes) -> float:
    """Return the chance that repeated values would keep their labels as well as these do, or 1 if they do not.

    It is 1, too, if the values only restate the labels: they could not be held out without taking a class along.
    """
    class_sizes = np.bincount(labels)
    pairs, counts = np.unique(codes * len(class_sizes) + labels, return_counts=True)
    sizes, class_size = np.bincount(codes)[pairs // len(class_sizes)], class_sizes[pairs % len(class_sizes)]
    if (sizes == 1).all() or counts[counts > _MOST_OF_A_CLASS * class_size].sum() > _RESTATED_SHARE * len(labels):
        return 1.0
    counts, sizes, shares = counts[sizes > 1], sizes[sizes > 1], class_size[sizes > 1] / len(labels)
    agreement, chance = (np.average(x, weights=counts) for x in ((counts - 1) / (sizes - 1), shares))
    if (kappa := (agreement - chance) / max(1 - chance, 1e-9)) < _LEAST_AGREEMENT:
        has_many = (np.bincount(codes) > 1).sum() >= max(_FEWEST_FOR_WEAK, _VALUES_PER_CLASS * len(class_sizes))
        return _LUCK if kappa >= _WEAK_AGREEMENT and has_many else 1.0
    return float(np.exp((counts - 1) @ np.log(shares)))


def _join_columns(
    groups: NDArray[Any] | None, cells: pd.DataFrame, labels: Codes, splits: NDArray[Any], folds: NDArray[Any]
) -> tuple[NDArray[Any] | None, list[str]]:
    """Join the groups by each column whose repeated values keep one label. Return them, and the columns that did."""
    has_subjects, used = first_column(cells.columns, PERSON_COLUMNS) is not None, []
    filled = {name: x for name in cells.columns if (x := _filled_down(cells[name])) is not None}
    cells = cells.assign(**filled)
    columns = {name: _codes(cells[name]) for name in cells.columns if not is_named_as_label(name)}
    # The finest first and, of equals, one that is named as an identifier.
    for name in sorted(columns, key=lambda x: (-len(np.unique(columns[x])), "id" not in x.lower(), x.lower())):
        codes = columns[name]
        if (luck := _luck(codes, labels)) > _LUCK:
            continue
        before = len(labels) if groups is None else len(np.unique(groups))
        names = cells[name].to_numpy().astype(str)
        names = np.where(np.bincount(codes)[codes] > 1, names, np.char.add(names, np.char.mod(" #%d", codes)))
        joined = joined_groups(names if groups is None else groups, codes)
        count = len(np.unique(joined))
        is_coarse = count < _VALUES_PER_CLASS * (labels.max() + 1)
        if count == before or _luck(pd.factorize(joined)[0], labels) == 1:
            continue
        is_doubtful = is_coarse or has_subjects or name in filled or luck > _LUCK_TO_REFUSE
        if (is_coarse and before < len(labels)) or (is_doubtful and (_spans(codes, splits) or _spans(codes, folds))):
            if luck < _LUCK_TO_REFUSE:
                logger.warning("Warning: %s predicts the class, and a model may learn it in place of the class.", name)
            continue
        groups = joined
        used.append(name)
    return groups, used


def _numbered_in_each_class(cells: pd.DataFrame, labels: Codes, splits: Codes) -> tuple[NDArray[Any], list[str]] | None:
    """Return the groups of a column that starts again in each class, as `animal` 1 to 15 does, and its name.

    Such numbers say nothing of the label. They differ from a visit's or a slice's by the column's name, or in that
    equal ones stand together. They may start again in each of the data's own `splits` too.
    """
    strata, found = pd.factorize(splits * (labels.max() + 1) + labels)[0], {}
    order, fewest = np.argsort(strata, kind="stable"), max(_FEWEST_FOR_WEAK, _VALUES_PER_CLASS * (strata.max() + 1) + 1)
    for name in (x for x in sorted(cells.columns) if not is_named_as_label(x)):
        codes = pd.factorize(_codes(cells[name]) * (strata.max() + 1) + strata)[0]
        count, runs = codes.max() + 1, 1 + np.count_nonzero(np.diff(codes[order]))
        is_named = _INDIVIDUAL.fullmatch(re.sub("[^a-z]", "", name.lower()))
        if not (fewest <= count <= len(codes) * 2 / 3 and (is_named or runs <= _MOST_RUNS * count)):
            continue
        groups_of_classes = np.bincount(labels[np.unique(codes, return_index=True)[1]])
        if groups_of_classes.min() > 1:  # or a class could not be held out
            found[f"{name} within each class"] = codes
    if not found:
        return None
    coarsest = min(found, key=lambda x: found[x].max())
    return found[coarsest].astype(str), [coarsest]


def with_found_groups(splits: Splits, tables: dict[str, pd.DataFrame]) -> Splits:
    """Add the groups that the splits' other columns show, and keep whole the folds that hold whole groups.

    Args:
        splits: Grouped by any column with a usual name.
        tables: For each split, a row for each example, without the columns of files, labels and splits.
    """
    cells, parts = pd.concat([tables[name] for name in splits], ignore_index=True), list(splits.values())
    if cells.columns.empty:
        return splits
    split_of_rows = np.repeat(list(splits), [len(x) for x in parts])
    labels = pd.factorize(np.concatenate([np.array(x.classes)[x.labels] for x in parts]))[0]
    fold, grouped_by = first_column(cells.columns, [FOLD_COLUMN]), parts[0].grouped_by
    is_train, is_by_fold = split_of_rows == "train", grouped_by == (fold,)
    folds = np.where(is_train, _codes(cells.pop(fold)), -1) if fold else np.full(len(cells), -1)
    named = [x.groups for x in parts if x.groups is not None]
    groups = np.concatenate(named).astype(str) if len(named) == len(parts) and not is_by_fold else None
    groups, used = _join_columns(groups, cells, labels, split_of_rows, folds)
    is_ungrouped = not fold and (groups is None or len(np.unique(groups)) == len(groups))
    if is_ungrouped and (numbered := _numbered_in_each_class(cells, labels, pd.factorize(split_of_rows)[0])):
        groups, used = numbered
    if groups is None or (is_by_fold and not _spans(groups, folds) and not _spans(groups, split_of_rows)):
        return splits
    grouped_by = (*(() if is_by_fold else grouped_by), *used)
    if fold and "validation" not in splits and not _spans(groups, split_of_rows):
        if _spans(groups, folds):
            logger.warning("Warning: %s is not used, since it parts rows of one %s.", fold, " or ".join(grouped_by))
        elif len(np.unique(folds[is_train])) > 1:
            groups, grouped_by = (
                np.where(is_train, np.char.add("fold ", folds.astype(str)), groups),
                (*grouped_by, fold),
            )
    return {name: replace(x, groups=groups[split_of_rows == name], grouped_by=grouped_by) for name, x in splits.items()}
