"""The stages of a run, other than training: shared among its processes, and saved so that a killed run resumes.

`stage` is work that is done at once. `sweep` is a pass over rows of the data.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tqdm.auto import tqdm

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path, free_disk
from nuvit_hf.train.processes import add_up, collect, is_main, on_main, process_count, rank
from nuvit_hf.train.rows import Arrays, Rows, even_step

Tensors = dict[str, torch.Tensor]

SAVE_SECONDS = 540  # between saves of large tensors; with the save itself, under ten minutes
NOTE_SECONDS = 20  # between notes of how far a sweep's files are written
_PROGRESS = "progress.json"
_FAILED_WRITES = ("I/O error", "iostream error", "inline_container")


@contextmanager
def writing_tensors(path: str | Path) -> Iterator[None]:
    """Turn the ways in which safetensors and `torch.save` report a full disk into an `OSError`."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        if not any(words in str(error) for words in _FAILED_WRITES):
            raise
        raise OSError(f"The run could not be saved to {path}") from error


def _save(tensors: Tensors, path: Path) -> None:
    with writing_tensors(path), atomic_path(path) as staged:
        save_file({name: values.cpu().contiguous() for name, values in tensors.items()}, staged)


def stage(path: Path, compute: Callable[[], Tensors], device: torch.device) -> Tensors:
    """Return the tensors in the file `path` on a device. If it is missing, the main process computes them."""
    on_main(lambda: None if path.exists() else _save(compute(), path))
    return {name: values.to(device, copy=True) for name, values in load_file(path).items()}


def sweep(
    work: Callable[[list[Rows]], Iterable[Arrays]],
    rows: Rows,
    step: int,
    description: str,
    folder: Path | None = None,
    totals: Sequence[torch.Tensor] = (),
) -> Arrays:
    """Work through the rows in chunks of at most `step`, which the processes take in turn.

    Args:
        work: Given all of one process's chunks, so that it can read ahead, it yields any arrays for each.
        folder: Where the arrays and totals are kept, and a repeated call resumes, with any number of processes.
        totals: Tensors that start at zero, and that `work` adds to. They end as the sums over all rows.

    Returns:
        The arrays of all chunks, joined in order. With a folder they are mapped from its files, and read-only.
    """
    store, parts = _Store(len(rows), folder, totals), process_count()
    done = on_main(store.resume)
    step = even_step(len(rows), step, parts)
    chunks = [rows[start : start + step] for start in range(done, len(rows), step)]
    results = iter(work(chunks[rank() :: parts]))
    with tqdm(total=len(rows), initial=done, desc=description, unit="", delay=1, leave=False) as progress:
        for turn in range(0, len(chunks), parts):
            count = sum(map(len, chunks[turn : turn + parts]))
            should_save = collect(lambda: next(results, {}), partial(store.append, count))
            if should_save and turn + parts < len(chunks):
                add_up(totals)
                on_main(store.save)
                for total in () if is_main() else totals:
                    total.zero_()
            progress.update(count)
    add_up(totals)
    found = on_main(store.finish)
    if folder is None:
        return found
    return {
        name: np.asarray(np.memmap(folder / name, layout["dtype"], "r")).reshape(-1, *layout["shape"])
        for name, layout in found.items()
    }


class _Store:
    """What the main process has received in a sweep of `count` rows: in memory, or in a folder's files."""

    def __init__(self, count: int, folder: Path | None, totals: Sequence[torch.Tensor]) -> None:
        self.count, self.folder, self.totals = count, folder, totals
        self.done = self.saved = 0
        self.layouts: dict[str, Any] = {}
        self.chunks: list[Arrays] = []
        self.saved_at = time.monotonic()

    def resume(self) -> int:
        """Take up what was last saved, and return the number of rows that it covers."""
        if self.folder is None or not (self.folder / _PROGRESS).exists():
            return 0
        state = json.loads((self.folder / _PROGRESS).read_text())
        self.done = self.saved = state["rows"]
        self.layouts = state["arrays"]
        if self.totals:
            with safe_open(self.folder / f"totals-{self.done}.safetensors", "pt") as file:
                for number, total in enumerate(self.totals):
                    total.copy_(file.get_tensor(str(number)))
        return self.done

    def append(self, count: int, chunks: list[Arrays]) -> bool:
        """Add the arrays of the next `count` rows, and tell whether it is time to save."""
        if self.folder is None:
            self.chunks += filter(None, chunks)
            return False
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.layouts:
            self._check_disk(self.folder, sum(x.nbytes for chunk in chunks for x in chunk.values()) / count)
        for name, array in (item for chunk in chunks for item in chunk.items()):
            layout = self.layouts.setdefault(name, {"dtype": array.dtype.str, "shape": array.shape[1:], "bytes": 0})
            with (self.folder / name).open("ab") as file:  # with a memory map, a full disk would be a crash
                file.truncate(layout["bytes"])
                layout["bytes"] += file.write(np.ascontiguousarray(array).data)
        self.done += count
        return time.monotonic() - self.saved_at > (SAVE_SECONDS if self.totals else NOTE_SECONDS)

    def _check_disk(self, folder: Path, bytes_per_row: float) -> None:
        needed, free = bytes_per_row * self.count, free_disk(folder)
        if needed > free:
            raise InputError(
                f"{folder} needs {needed / 1e9:,.1f} GB until the run ends, but its disk has {free / 1e9:,.1f} GB "
                "free. Choose an --out on another disk, or lower model.image_size in a recipe."
            )

    def save(self) -> None:
        """Make the rows so far outlast a kill. The note of them is replaced last."""
        assert self.folder is not None
        for name in self.layouts:
            with (self.folder / name).open("ab") as file:
                os.fsync(file.fileno())
        if self.totals:
            _save(
                {str(n): total for n, total in enumerate(self.totals)}, self.folder / f"totals-{self.done}.safetensors"
            )
        with atomic_path(self.folder / _PROGRESS) as path:
            path.write_text(json.dumps({"rows": self.done, "arrays": self.layouts}))
        (self.folder / f"totals-{self.saved}.safetensors").unlink(missing_ok=True)
        self.saved, self.saved_at = self.done, time.monotonic()

    def finish(self) -> dict[str, Any]:
        """Return the arrays, or with a folder their layouts. Totals alone that took under a minute are not saved."""
        if self.folder is None:
            return {name: np.concatenate([x[name] for x in self.chunks]) for name in next(iter(self.chunks), {})}
        if self.done > self.saved and (self.layouts or time.monotonic() - self.saved_at > SAVE_SECONDS / 10):
            self.save()
        return self.layouts
