"""Decoded inputs, served a whole batch at a time."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.train.rows import Arrays, Rows

Batch = dict[str, Any]
Draw = Callable[[np.random.Generator, int, int], NDArray[np.float32]]


class BatchedArrays(torch.utils.data.Dataset):
    """A data set that hands a `DataLoader` finished batches from the arrays, or from some of their `rows`.

    Each array has a row for each example, except that a scan has `slice_counts` rows of `pixel_values`.
    """

    def __init__(self, arrays: Arrays, rows: Rows | None = None) -> None:
        self.arrays, counts = arrays, arrays.get("slice_counts")
        self.rows = np.arange(len(next(iter(arrays.values())) if counts is None else counts)) if rows is None else rows
        self._slice_ends = None if counts is None else counts.cumsum()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> Batch:
        """Copy out these rows of the arrays as tensors, each scan with all of its slices."""
        slices = rows
        if self._slice_ends is not None:
            counts = self.arrays["slice_counts"][rows]
            slices = np.repeat(self._slice_ends[rows] - counts.cumsum(), counts) + np.arange(counts.sum())
        return {
            name: torch.from_numpy(x[slices if name == "pixel_values" else rows]) for name, x in self.arrays.items()
        }

    def __getitems__(self, positions: Sequence[int] | Rows) -> Batch:
        return self.take(self.rows[np.asarray(positions)])


class Steps(torch.utils.data.Dataset):
    """An epoch as a list of steps, each cut into `parts`. Item `step · parts + part` is one part's batch.

    A step depends only on the seed and the epoch, so it is the same after a kill and with any number of parts. Besides
    its examples, an item has the "epoch"; the "draws" for their rows, which stay a NumPy array on the host; and its
    "share", the weight that makes the mean over parts of unequal size the mean over the whole batch.

    Args:
        draw: From the epoch's generator, the epoch and the count of examples to a row of random numbers for each.
        stride: If not 0, whoever takes an item will take the one this far on next, which a thread reads meanwhile.
    """

    def __init__(
        self, examples: BatchedArrays, batch_size: int, parts: int, seed: int, draw: Draw, stride: int = 0
    ) -> None:
        self.examples, self.batch_size, self.parts = examples, batch_size, parts
        self.seed, self.draw, self.stride = seed, draw, stride
        self._reader = ThreadPoolExecutor(1)
        self.set_epoch(0)

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size) * self.parts

    def set_epoch(self, epoch: int) -> None:
        """Draw the epoch's order and random numbers."""
        rng = np.random.default_rng([self.seed, epoch, 1])
        self._epoch, self._order = epoch, rng.permutation(len(self.examples))
        self._draws = self.draw(rng, epoch, len(self.examples))
        self._ahead: dict[int, Future[Batch]] = {}

    def __getitem__(self, index: int) -> Batch:
        batch = self._ahead.pop(index).result() if index in self._ahead else self._read(index)
        if self.stride and index + self.stride < len(self):
            self._ahead = {index + self.stride: self._reader.submit(self._read, index + self.stride)}
        return batch

    def _read(self, index: int) -> Batch:
        step, part = divmod(index, self.parts)
        whole = self._order[step * self.batch_size :][: self.batch_size]
        size = math.ceil(self.batch_size / self.parts)
        own = whole[part * size :][:size]  # in one piece, which keeps the groups of batch norm together
        positions = own if len(own) else whole[:1]  # a process with nothing to do still has to take the step
        batch = self.examples.__getitems__(positions)
        draws = np.repeat(self._draws[positions], np.asarray(batch.get("slice_counts", 1)), 0)
        return batch | {"epoch": self._epoch, "draws": draws, "share": len(own) * self.parts / len(whole)}


def keep_batch(batch: Batch | list[Batch]) -> Batch:
    """The collator for data sets that make their own batches, and return one alone or as a list of one."""
    return batch[0] if isinstance(batch, list) else batch
