"""Copies of one file in two splits, which must not count in a score."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.train.splits import Splits, hold_out, joined_groups, training_splits

VALIDATED_ON = "validated_on.npy"  # in a run folder, the keys of the validation examples
_MOST_COPIES = 0.1  # the share of a held-out split that may go unscored before it is drawn again

logger = logging.getLogger(__name__)


def find_copies(splits: Splits) -> dict[str, NDArray[np.bool_]]:
    """Mark the validation examples that are also in the training split, and the test examples that are in either."""
    copies, earlier = dict[str, NDArray[np.bool_]](), splits["train"].keys
    for name in ("validation", "test"):
        if name in splits:
            copies[name], earlier = np.isin(splits[name].keys, earlier), np.concatenate([earlier, splits[name].keys])
    return copies


def splits_to_score(found: Splits, data: str, fraction: float | None, seed: int) -> Splits:
    """Return `training_splits`, with a validation split that has enough examples of its own to be scored."""
    splits = training_splits(found, data, fraction, seed)
    copies = find_copies(splits)["validation"]
    if "validation" in found:
        if not copies.all():
            return splits
        logger.warning(
            "Warning: all %d validation examples are copies of training examples, so others are held out.", len(copies)
        )
        return splits_to_score({name: x for name, x in found.items() if name != "validation"}, data, fraction, seed)
    if copies.mean() <= _MOST_COPIES:
        return splits
    whole = found["train"].relabel(splits["train"].classes, "the training split")
    groups = joined_groups(np.arange(len(whole)) if whole.groups is None else whole.groups, whole.keys)
    train, validation = hold_out(
        replace(whole, groups=groups, grouped_by=(*whole.grouped_by, "copies")), fraction, seed
    )
    if len(validation) and len(np.unique(train.labels)) == len(train.classes):
        return splits | {"train": train, "validation": validation}
    if copies.all():
        raise InputError(
            f"{data} has so many copies of its examples that none is left to validate on. "
            "Give each class at least 2 different examples."
        )
    return splits
