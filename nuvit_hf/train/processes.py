"""The processes of a run under torchrun or accelerate.

Each builds the same model and takes its part of every batch. The main one alone writes, decodes the inputs for all, and
goes on after training.
"""

import time
from pathlib import Path
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from nuvit_hf.train.hardware import best_device

T = TypeVar("T")


def processes() -> PartialState:
    """Return this process's place among the others, joining them on the first call."""
    return PartialState(cpu=best_device().type == "cpu")


def is_main() -> bool:
    """Tell whether this is the process that writes."""
    return bool(processes().is_main_process)


def from_main(value: T) -> T:
    """Return the main process's value. Every process must call this at the same point."""
    return value if processes().num_processes == 1 else broadcast_object_list([value])[0]


def wait_for(path: Path) -> None:
    """Wait until the main process has made this file. A barrier would time out during hours of reading."""
    while not path.exists():
        time.sleep(0.2)
