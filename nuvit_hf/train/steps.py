"""An epoch as a list of steps, which is the same however many processes share it."""

import math

import numpy as np
import torch

from nuvit_hf.data.batches import Batch, BatchedArrays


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
