"""Work in progress, saved so that a killed run can resume."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm.auto import tqdm

from nuvit_hf.io.files import atomic_path
from nuvit_hf.train.batches import count_examples
from nuvit_hf.train.examples import Arrays
from nuvit_hf.train.processes import is_main, wait_for

SAVE_SECONDS = 540  # between saves; with the save itself, under ten minutes

NOTE_SECONDS = 20
_PROGRESS, _DONE = "progress.json", "done"


@contextmanager
def writing_tensors(path: str | Path) -> Iterator[None]:
    """Turn the ways in which torch and safetensors report a full disk into an `OSError`."""
    try:
        yield
    except (RuntimeError, SafetensorError) as error:
        raise OSError(f"The run could not be saved to {path}") from error


def save_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Replace a safetensors file atomically."""
    with writing_tensors(path), atomic_path(path) as staged:
        save_file(tensors, staged, metadata)


def spool(read: Callable[[int], Iterable[Arrays]], count: int, folder: Path, description: str) -> Arrays:
    """Return arrays of `count` examples, kept in `folder`. `read(start)` yields chunks of those from `start` on.

    The main process writes them, from wherever an earlier attempt stopped. The others wait for it.
    """
    if is_main() and not (folder / _DONE).exists():
        _write(read, count, folder, description)
    wait_for(folder / _DONE)
    layouts = json.loads((folder / _PROGRESS).read_text())["arrays"]
    return {
        name: np.asarray(np.memmap(folder / name, layout["dtype"], "r")).reshape(-1, *layout["shape"])
        for name, layout in layouts.items()
    }


def _write(read: Callable[[int], Iterable[Arrays]], count: int, folder: Path, description: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    state: dict[str, Any] = {"examples": 0, "arrays": {}}
    if (folder / _PROGRESS).exists():
        state = json.loads((folder / _PROGRESS).read_text())
    progress = tqdm(total=count, initial=state["examples"], desc=description, unit="", delay=1, leave=False)
    with ExitStack() as stack, progress:
        files, noted_at = {}, time.monotonic()
        for chunk in read(state["examples"]):
            for name, array in chunk.items():
                layout = state["arrays"].setdefault(
                    name, {"dtype": array.dtype.str, "shape": array.shape[1:], "bytes": 0}
                )
                if name not in files:
                    files[name] = stack.enter_context((folder / name).open("ab"))
                    files[name].truncate(layout["bytes"])
                # Written rather than mapped, so that a full disk is an error and not a crash.
                layout["bytes"] += files[name].write(np.ascontiguousarray(array).data)
            state["examples"] += count_examples(chunk)
            progress.update(count_examples(chunk))
            if state["examples"] == count or time.monotonic() - noted_at > NOTE_SECONDS:
                for file in files.values():
                    file.flush()
                    os.fsync(file.fileno())
                with atomic_path(folder / _PROGRESS) as path:
                    path.write_text(json.dumps(state))
                noted_at = time.monotonic()
    (folder / _DONE).touch()
