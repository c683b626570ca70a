"""Copies of one example in two splits, which must not count in a score."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import content_key
from nuvit_hf.train.splits import Splits, has_every_class, hold_out, joined_groups, training_splits

# In a run folder: "trained", the training examples' `pixel_keys`, and "validated", both keys of the validation split.
KNOWN_EXAMPLES = "known_examples.npz"
_MOST_COPIES = 0.1  # the share of a held-out split that may go unscored before it is drawn again

logger = logging.getLogger(__name__)


def pixel_keys(batch: Batch) -> NDArray[np.uint64]:
    """Identify a batch's images or scans as the model gets them, whatever format they were saved in."""
    pixels, counts = batch["pixel_values"].numpy(force=True), batch.get("slice_counts")
    items = pixels if counts is None else np.split(pixels, counts.numpy(force=True).cumsum()[:-1])
    return np.fromiter((content_key(item.tobytes()) for item in items), np.uint64)


def find_copies(*kinds_of_key: dict[str, NDArray[np.uint64]]) -> dict[str, NDArray[np.bool_]]:
    """Mark the validation examples that are also in the training split, and the test examples that are in either.

    Args:
        kinds_of_key: Each holds every split's `(N,)` keys, or nothing. Examples that share any key are copies.
    """
    copies: dict[str, NDArray[np.bool_]] = {}
    for keys in filter(None, kinds_of_key):
        for name, earlier in {"validation": ["train"], "test": ["train", "validation"]}.items():
            if name in keys:
                copies[name] = np.isin(keys[name], np.concatenate([keys[x] for x in earlier])) | copies.get(name, False)
    return copies


def too_many_copies(data: object) -> InputError:
    """Return the error for data whose validation examples would all be copies."""
    return InputError(
        f"{data} has so many copies of its images that none is left to validate on. Keep one of each in the data, and "
        "give each class at least 2 different images."
    )


def splits_to_score(found: Splits, data: str, fraction: float | None, seed: int) -> Splits:
    """Return `training_splits`, with a validation split that has enough examples of its own to be scored."""
    splits = training_splits(found, data, fraction, seed)
    copies = np.isin(splits["validation"].keys, splits["train"].keys)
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
    if len(validation) and has_every_class(train):
        return splits | {"train": train, "validation": validation}
    if copies.all():
        raise too_many_copies(data)
    return splits
