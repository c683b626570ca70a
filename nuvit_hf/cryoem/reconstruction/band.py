"""A run's particles on the band: cropped to the low frequencies that training sees, and quick to go through."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.train.batches import BatchedArrays
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import Tensors, sweep

_BATCH, _CPU_PART = 1024, 128


@dataclass(frozen=True)
class Band:
    """The fields of a `ParticleBatch` for N particles, on a box of `box_size` that is `width_angstrom` wide."""

    arrays: Arrays
    box_size: int
    width_angstrom: float
    device: torch.device

    def __len__(self) -> int:
        return len(self.arrays["ctf"])

    def batches(self, chunks: Sequence[Rows]) -> Iterator[ParticleBatch]:
        """Yield a batch on the device for each chunk of rows."""
        for batch in read_ahead(BatchedArrays(self.arrays).take, chunks, self.device):
            yield ParticleBatch(**{name: values.to(self.device) for name, values in batch.items()})

    def each(self, rows: Rows) -> Iterator[tuple[Rows, ParticleBatch]]:
        """Yield these rows in chunks, with their batches, in this process alone."""
        chunks = [rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH)]
        return zip(chunks, self.batches(chunks), strict=True)

    def sweep(
        self, measure: Callable[[Rows, ParticleBatch], Tensors], rows: Rows, description: str, folder: Path | None
    ) -> Arrays:
        """Measure these rows in a `train.stages.sweep`. A CPU takes a few at a time, which stay in its cache."""
        step = _CPU_PART if self.device.type == "cpu" else _BATCH

        def measured(chunk: Rows, batch: ParticleBatch) -> Arrays:
            places = [slice(start, start + step) for start in range(0, len(chunk), step)]
            parts = [measure(chunk[place], batch.select(place)) for place in places]
            return {name: torch.cat([part[name] for part in parts]).numpy(force=True) for name in parts[0]}

        return sweep(lambda chunks: map(measured, chunks, self.batches(chunks)), rows, _BATCH, description, folder)
