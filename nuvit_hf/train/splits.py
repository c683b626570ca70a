"""Training, validation and test splits that never share a group."""

import re
from collections.abc import Collection
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.train.examples import MAX_CLASSES, Examples

Splits = dict[str, Examples]
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ENOUGH_FOR_VALIDATION = 2500  # scores it to within a point


def split_named(name: str) -> str | None:
    """Return "train", "validation" or "test" for a name or path with a word for one, such as seg_test or TestSet."""
    words = (word.lower().removesuffix("set") for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return next(filter(None, map(_SPLIT_NAMES.get, reversed(list(words)))), None)


def refuse_splits_as_classes(classes: Collection[str], origin: object) -> None:
    """Stop if the folders that would be classes are splits. One class may be "train", and another "test tube"."""
    named, exact = {split_named(name) for name in classes}, {_SPLIT_NAMES.get(name.lower()) for name in classes}
    if any("train" in splits and len(splits) > 1 for splits in (exact - {None}, set() if None in named else named)):
        raise InputError(
            f"{origin} has no labels: {abbreviate(filter(split_named, classes))} are splits, not classes. Give each "
            "split a folder for each class, or a metadata.csv with the columns file_name and label."
        )


def joined_groups(groups: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """Join the `(N,)` groups that any of the `(N,)` others links. A joined group is named as its first row was."""
    ours, theirs = (np.unique(x, return_inverse=True)[1] for x in (groups, others))
    links = coo_array((np.ones(len(ours)), (ours, len(ours) + theirs)), (2 * len(ours),) * 2)
    _, first, joined = np.unique(connected_components(links)[1][ours], return_index=True, return_inverse=True)
    return groups[first[joined]]


def held_out(
    groups: NDArray[Any], labels: NDArray[np.int64] | None, fraction: float | None, seed: int
) -> NDArray[np.bool_]:
    """Mark whole `(N,)` groups for validation, class by class if there are labels. A group counts as its rarest class.

    With no `fraction`, a tenth is held out, but no more than about 2,500 examples.
    """
    fraction = fraction or min(0.1, _ENOUGH_FOR_VALIDATION / len(groups))
    _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
    strata = np.zeros(len(first), np.int64)
    if labels is not None:
        rarest_first = np.argsort(np.bincount(labels), kind="stable")
        rarity = np.argsort(rarest_first)[labels]
        rarest = rarity[first]
        np.minimum.at(rarest, unit, rarity)
        strata = rarest_first[rarest]
    shuffled = np.random.default_rng(seed).permutation(len(strata))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    held = np.zeros(len(strata), bool)
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        held[members[: min(max(1, round(fraction * len(members))), len(members) - 1)]] = True
    return held[unit]


def has_every_class(examples: Examples) -> bool:
    """Tell whether examples of one class each have them all."""
    return examples.targets is not None or len(np.unique(examples.labels)) == len(examples.classes)


def hold_out(examples: Examples, fraction: float | None, seed: int) -> tuple[Examples, Examples]:
    """Split into training and validation examples, as `held_out` marks them."""
    groups = np.arange(len(examples)) if examples.groups is None else examples.groups
    held = held_out(groups, examples.labels, fraction, seed)
    return examples.select(~held), examples.select(held)


def learnable_classes(train: Examples, data: object) -> tuple[str, ...]:
    """Return the classes that the examples have, or the names of their targets, if there is something to learn."""
    if train.targets is not None and not np.ptp(train.targets, axis=0).any():
        raise InputError(f"{data} has the same {train.label_column or 'label'} in every row. Use --label-column.")
    classes = train.classes if train.targets is not None else tuple(train.classes[x] for x in np.unique(train.labels))
    if not (2 if train.targets is None else 1) <= len(classes) <= MAX_CLASSES:
        found = f"only the class {classes[0]!r}" if len(classes) == 1 else f"{len(classes):,} classes"
        raise InputError(
            f"{data} has {found}, but training needs 2 to {MAX_CLASSES:,}. Check the labels, and give "
            "the folder that directly holds the classes."
        )
    return classes


def training_splits(splits: Splits, data: str, fraction: float | None, seed: int) -> Splits:
    """Check that the data can be learned from, number all labels alike, and add a validation split if it lacks one."""
    if "train" not in splits:
        raise InputError(f"{data} has no training split, only {', '.join(splits)}. Add one named train.")
    classes = learnable_classes(splits["train"], data)
    splits = {name: examples.relabel(classes, "the training split") for name, examples in splits.items()}
    for (name, examples), (other_name, other) in combinations(splits.items(), 2):
        if examples.groups is None or other.groups is None:
            continue
        if len(shared := np.intersect1d(examples.groups, other.groups)):
            raise InputError(
                f"{data}: grouped by {' and '.join(examples.grouped_by) or 'file'}, the group {shared[0]} is in both "
                f"the {name} and the {other_name} split, which would inflate the scores. Keep it in one, name "
                "another column with --group-by, or pass --group-by none if the rows are independent."
            )
    if "validation" not in splits:
        splits["train"], splits["validation"] = hold_out(splits["train"], fraction, seed)
        if not len(splits["validation"]) or not has_every_class(splits["train"]):
            raise InputError(
                f"{data} is too small to hold out a validation split and still train on every class. "
                "Give each class at least 2 examples, from different groups if it has groups."
            )
    return {name: splits[name] for name in ("train", "validation", "test") if name in splits}
