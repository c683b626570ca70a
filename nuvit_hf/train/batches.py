"""Decoded inputs, served a whole batch at a time."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from nuvit_hf.train.examples import Arrays, Rows

Batch = dict[str, torch.Tensor]

DRAWS = 14


def count_examples(arrays: Arrays) -> int:
    """Return how many examples the arrays hold. A scan has several rows of pixel values."""
    return len(arrays.get("slice_counts", next(iter(arrays.values()))))


def in_chunks(arrays: Arrays, size: int, first: int = 0) -> Iterator[Arrays]:
    """Yield the arrays `size` examples at a time, from the `first` on."""
    examples = BatchedArrays(arrays)
    for start in range(first, len(examples), size):
        yield examples.take(examples.rows[start : start + size])


class BatchedArrays(torch.utils.data.Dataset):
    """A data set that hands a `DataLoader` finished batches from the arrays, or from some of their `rows`.

    `augment` changes images according to `(B, DRAWS)` uniform numbers and the epoch. An example's numbers depend only
    on the seed, the epoch and its row, so a resumed run repeats them exactly.
    """

    def __init__(
        self,
        arrays: Arrays,
        rows: Rows | None = None,
        augment: Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor] | None = None,
        seed: int = 0,
    ) -> None:
        self.arrays, self.augment, self.seed = arrays, augment, seed
        self.rows = np.arange(count_examples(arrays)) if rows is None else rows
        self._slice_ends = arrays["slice_counts"].cumsum() if "slice_counts" in arrays else None
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(self.rows)

    def set_epoch(self, epoch: int) -> None:
        """Draw the epoch's augmentation."""
        self.epoch = epoch
        if self.augment is not None:
            self._draws = np.random.default_rng([self.seed, epoch]).random((len(self), DRAWS), np.float32)

    def take(self, rows: Rows) -> Arrays:
        """Copy out these examples, each scan with all of its slices."""
        slices = rows
        if self._slice_ends is not None:
            counts = self.arrays["slice_counts"][rows]
            slices = np.repeat(self._slice_ends[rows] - counts.cumsum(), counts) + np.arange(counts.sum())
        return {name: array[slices if name == "pixel_values" else rows] for name, array in self.arrays.items()}

    def __getitems__(self, positions: Sequence[int] | Rows) -> Batch:
        index = np.asarray(positions)
        batch = {name: torch.from_numpy(array) for name, array in self.take(self.rows[index]).items()}
        if self.augment is not None and "pixel_values" in batch:
            draws = torch.from_numpy(self._draws[index]).repeat_interleave(batch.get("slice_counts", 1), 0)
            batch["pixel_values"] = self.augment(batch["pixel_values"], draws, self.epoch)
        return batch


def keep_batch(batch: Batch | list[Batch]) -> Batch:
    """The collator for data sets that make their own batches, and return one alone or as a list of one."""
    return batch[0] if isinstance(batch, list) else batch


class Steps(torch.utils.data.Dataset):
    """Item `step · parts + part` is one process's part of a step's batch. It depends only on the seed and the epoch.

    A part's "share" is its weight in the mean over the processes, so that parts of unequal size add up to the batch.
    With a `noise_size`, each example also gets that many standard normal numbers as "noise".
    """

    def __init__(self, examples: BatchedArrays, batch_size: int, parts: int, seed: int, noise_size: int = 0) -> None:
        self.examples, self.batch_size, self.parts = examples, batch_size, parts
        self.seed, self.noise_size = seed, noise_size
        self.set_epoch(0)

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size) * self.parts

    def set_epoch(self, epoch: int) -> None:
        """Draw the epoch's order, noise and augmentation."""
        rng = np.random.default_rng([self.seed, epoch, 1])
        self._order = rng.permutation(len(self.examples))
        self._noise = rng.standard_normal((len(self.examples), self.noise_size), np.float32)
        self.examples.set_epoch(epoch)

    def __getitem__(self, index: int) -> Batch:
        step, part = divmod(index, self.parts)
        whole = self._order[step * self.batch_size :][: self.batch_size]
        own = whole[part :: self.parts]
        share = torch.tensor(len(own) * self.parts / len(whole))
        positions = own if len(own) else whole[:1]  # a process with nothing to do still has to take the step
        noise = {"noise": torch.from_numpy(self._noise[positions])} if self.noise_size else {}
        return self.examples.__getitems__(positions) | noise | {"share": share}
