"""A model's results for many items, a chunk at a time, on all cores, and in spite of a bad file."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.classify.inference import Sparsest, fixed_inputs, model_inputs
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import Source
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Rows

_CHUNKS_FOR_A_PROCESS, _MOST_PROCESSES = 3, 16


class Part(NamedTuple):
    """The `rows` that could be read, their `results` and their highest acceleration, and the others' errors."""

    rows: Rows
    results: NDArray[Any] | None
    acceleration: float
    errors: list[str]


class _Chunks(torch.utils.data.Dataset):
    def __init__(
        self, model: Any, processor: NUViTImageProcessor, source: Source, compute: Callable[[Batch], NDArray[Any]]
    ) -> None:
        self.model, self.processor, self.source, self.compute = model, processor, source, compute
        self.step = source.chunk_size(processor)

    def __len__(self) -> int:
        return -(-len(self.source) // self.step)

    def read(self, number: int) -> tuple[list[tuple[Rows, Batch]], list[str]]:
        """Return a chunk's inputs. Where they cannot be read, it is halved until the bad items are found."""
        pending, read, errors = [np.arange(number * self.step, min((number + 1) * self.step, len(self.source)))], [], []
        while pending:
            try:
                rows = pending.pop()
                read += [(rows, batch) for batch in self.source.inputs([rows], self.processor, self.model.device)]
            except InputError as error:
                pending += np.array_split(rows, 2)[::-1] if len(rows) > 1 else []
                errors += [str(error)] if len(rows) == 1 else []
        return read, errors

    @torch.inference_mode()
    def finish(self, read: list[tuple[Rows, Batch]], errors: list[str]) -> Part:
        sparsest, results = Sparsest(), []
        for batch in fixed_inputs(self.model, (batch for _, batch in read)):
            sparsest.look(batch)
            results.append(self.compute(model_inputs(batch, self.model.device)))
        rows = np.concatenate([np.zeros(0, np.int64), *(rows for rows, _ in read)])
        return Part(rows, np.concatenate(results) if results else None, sparsest.acceleration, errors)

    def __getitem__(self, number: int) -> Part:
        return self.finish(*self.read(number))


def stream(
    model: Any,
    processor: NUViTImageProcessor,
    source: Source,
    compute: Callable[[Batch], NDArray[Any]],
    on_error: Callable[[InputError], object] | None,
) -> Iterator[tuple[Rows, NDArray[Any]]]:
    """Yield rows of the source in order, with what `compute` makes of the model's inputs for them.

    Args:
        on_error: Is told of each item that cannot be read. Without it, the first one raises.
    """
    source.check_fits(model.base_model, processor)
    chunks, sparsest = _Chunks(model, processor, source, compute), Sparsest()
    processes = min(torch.get_num_threads(), len(chunks) // _CHUNKS_FOR_A_PROCESS, _MOST_PROCESSES)
    # Decoding holds Python's lock, so each core gets a process. Only Linux can copy this one at no cost.
    if model.device.type == "cpu" and processes > 1 and sys.platform == "linux":
        settings: dict[str, Any] = {"num_workers": processes, "multiprocessing_context": "fork"}
        parts = iter(torch.utils.data.DataLoader(chunks, None, collate_fn=lambda part: part, **settings))
    else:
        parts = (chunks.finish(*x) for x in read_ahead(chunks.read, range(len(chunks)), model.device))  # type: ignore[assignment]
    with tqdm(total=len(source), desc="Predicting", unit="", delay=1, leave=False) as progress:
        for part in parts:
            for error in map(InputError, part.errors):
                if on_error is None:
                    raise error
                on_error(error)
            sparsest.acceleration = max(sparsest.acceleration, part.acceleration)
            progress.update(len(part.rows) + len(part.errors))
            if part.results is not None:
                yield part.rows, part.results
    sparsest.warn_if_unrecorded(processor)
