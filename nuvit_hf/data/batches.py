"""Inputs decoded once into memory-mapped arrays, and served from there a whole batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import torch
from tqdm.auto import tqdm

from nuvit_hf.data.augmentation import DRAWS, Augmentation
from nuvit_hf.data.examples import Arrays, Rows

Batch = dict[str, torch.Tensor]


def spool(chunks: Iterable[Arrays], count: int, folder: Path, description: str) -> Arrays:
    """Join chunks into arrays of `count` rows, backed by nameless files in `folder` that go when the arrays do."""
    with ExitStack() as stack, tqdm(total=count, desc=description, unit="", delay=1, leave=False) as progress:
        files, layouts = {}, {}
        for chunk in chunks:
            for name, array in chunk.items():
                if name not in files:
                    files[name], layouts[name] = stack.enter_context(TemporaryFile(dir=folder)), array[:0]
                # Written rather than mapped, so that a full disk is an error and not a crash.
                files[name].write(np.ascontiguousarray(array).data)
                files[name].flush()
            progress.update(len(array))
        return {
            name: np.asarray(np.memmap(files[name], layout.dtype, "r", shape=(count, *layout.shape[1:])))
            for name, layout in layouts.items()
        }


def in_chunks(arrays: Arrays, size: int) -> Iterator[Arrays]:
    """Yield the arrays `size` rows at a time."""
    for start in range(0, len(next(iter(arrays.values()))), size):
        yield {name: array[start : start + size] for name, array in arrays.items()}


class BatchedArrays(torch.utils.data.Dataset):
    """A data set that hands a `DataLoader` finished batches from the arrays, or from some of their `rows`.

    An example's augmentation depends only on the seed, the epoch and its row, so a resumed run repeats it exactly.
    """

    def __init__(
        self, arrays: Arrays, rows: Rows | None = None, augmentation: Augmentation | None = None, seed: int = 0
    ) -> None:
        self.arrays, self.augmentation, self.seed = arrays, augmentation, seed
        self.rows = np.arange(len(next(iter(arrays.values())))) if rows is None else rows
        self.set_epoch(0)

    def __len__(self) -> int:
        return len(self.rows)

    def set_epoch(self, epoch: int) -> None:
        """Draw the epoch's augmentation."""
        if self.augmentation is not None:
            self._draws = np.random.default_rng([self.seed, epoch]).random((len(self), DRAWS), np.float32)

    def __getitems__(self, positions: Sequence[int]) -> Batch:
        index = np.asarray(positions)
        batch = {name: torch.from_numpy(array[self.rows[index]]) for name, array in self.arrays.items()}
        if self.augmentation is not None and "pixel_values" in batch:
            batch["pixel_values"] = self.augmentation.apply(batch["pixel_values"], torch.from_numpy(self._draws[index]))
        return batch


def keep_batch(batch: Batch) -> Batch:
    """The collator for `BatchedArrays`."""
    return batch
