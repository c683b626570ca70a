"""Cross-validation: the folds, and the table of each example's answer from the model that did not see it."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nuvit_hf.classify.loading import places_of
from nuvit_hf.classify.scoring import Outputs
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import natural_order
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.splits import Splits, joined_groups

PREDICTIONS = "predictions.csv"
_LISTED_CLASSES = 100


def assign_folds(examples: Examples, count: int, seed: int, data: object) -> NDArray[np.int64]:
    """Return each example's `(N,)` fold, from 0. Groups stay whole, and so do the copies of a file.

    With as many groups as folds, as a `fold` column gives, each group is a fold.
    """
    from sklearn.model_selection import StratifiedGroupKFold

    groups = np.arange(len(examples)) if examples.groups is None else examples.groups
    if len(names := np.unique(groups)) == count:
        order = sorted(range(count), key=lambda place: natural_order(str(names[place])))
        return np.argsort(order)[np.searchsorted(names, groups)]
    groups = joined_groups(groups, examples.keys)
    if (found := len(np.unique(groups))) < count:
        kind = f"groups by {' and '.join(examples.grouped_by)}" if examples.grouped_by else "different examples"
        raise InputError(f"{data} has {found} {kind}, too few for --folds {count}. Give fewer, or another --group-by.")
    # Classes with fewer examples than folds cannot be spread over them all, and count as one here.
    strata = np.where(np.bincount(examples.labels)[examples.labels] >= count, examples.labels, -1)
    folds, splitter = np.zeros(len(examples), np.int64), StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    for fold, (_, held) in enumerate(splitter.split(strata, strata * ((strata < 0).sum() != 1), groups)):
        folds[held] = fold
    if len(np.unique(folds)) < count:
        raise InputError(f"{data} has groups too uneven to fill --folds {count}. Give fewer.")
    return folds


def fold_splits(examples: Examples, held: NDArray[np.bool_]) -> Splits:
    """Return the splits in which the `(N,)` held examples are for validation."""
    return {"train": examples.select(~held), "validation": examples.select(held)}


def all_splits(examples: Examples) -> Splits:
    """Return the splits of the last model, which trains on everything. The loop still wants something to watch."""
    return {"train": examples, "validation": replace(examples.select(np.arange(1)), groups=None)}


def predictions_table(examples: Examples, folds: NDArray[np.int64], outputs: Outputs) -> pd.DataFrame:
    """Return a row for each example, with its fold from 1, its label, its prediction and the classes' probabilities."""
    table, classes = pd.DataFrame(places_of(examples.source, examples.rows)), np.array(examples.classes)
    table, scores = table.assign(fold=folds + 1), outputs["scores"]
    if examples.targets is None:
        table = table.assign(label=classes[examples.labels], prediction=classes[outputs["ranked"][:, 0]])
        table = table.assign(score=outputs["confidence"])
    elif examples.task == "regression":
        return table.assign(label=examples.targets[:, 0], prediction=scores[:, 0])
    else:
        lists = ([";".join(classes[row > 0.5]) for row in values] for values in (examples.targets, scores))
        table = table.assign(**dict(zip(("label", "prediction"), lists, strict=True)))
    if 0 < scores.shape[1] <= _LISTED_CLASSES:
        return table.join(pd.DataFrame(scores, columns=[f"probability of {name}" for name in classes]))
    return table
