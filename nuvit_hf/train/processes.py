"""The processes of a run under torchrun or accelerate.

Inside `together`, each builds the same model and takes its part of every batch and of every pass over the data. The
main one alone writes. Outside it, a process is alone, whatever launched it. Every process must make the calls here in
the same order.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

from nuvit_hf.io.errors import InputError
from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import choose_device

_PATIENCE = timedelta(days=1)  # for a slow disk. A process that dies is noticed at once, as its connections close
_SHARED_ERRORS = (InputError, OSError)
_group: Any = None  # for Python objects, which pass between the hosts and so never stall a GPU


@contextmanager
def together(device: Device | None) -> Iterator[torch.device]:
    """Join any other processes of the launcher, take this one's share of the cores, and yield its device."""
    global _group
    chosen, threads = choose_device(device), torch.get_num_threads()
    try:
        if _launcher_limited_threads():
            torch.set_num_threads(max(1, _cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            from accelerate import PartialState  # commands that run alone do without it

            if chosen.type != "cpu" and ":" in str(device):
                raise InputError(
                    f"Every process would take {device}. Give --device {chosen.type}, and each takes its own."
                )
            state = PartialState(cpu=chosen.type == "cpu")
            chosen = chosen if chosen.type == "cpu" else state.device
            atexit.unregister(_leave)
            atexit.register(_leave)
            _group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        yield chosen
    finally:
        _group = None
        torch.set_num_threads(threads)


def _leave() -> None:
    """Stop the connections' threads, which can otherwise abort a process that has finished well."""
    if distributed.is_initialized():
        distributed.destroy_process_group()


def go_on_alone() -> bool:
    """End the shared work, and tell whether this is the main process. That one may now use all the cores."""
    global _group
    was_main, _group = is_main(), None
    if was_main and _launcher_limited_threads():
        torch.set_num_threads(_cores())
    return was_main


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _launcher_limited_threads() -> bool:
    """Launchers set OMP_NUM_THREADS to 1 unless it is set. A user's own 1 shows in the launcher's environment."""
    is_launched = "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
    if not is_launched or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False


def process_count() -> int:
    """Return how many processes share the work."""
    return 1 if _group is None else distributed.get_world_size()


def rank() -> int:
    """Return this process's number, from 0."""
    return 0 if _group is None else distributed.get_rank()


def is_main() -> bool:
    """Tell whether this is the process that writes."""
    return rank() == 0


def _attempt[T](compute: Callable[[], T]) -> T | Exception:
    try:
        return compute()
    except _SHARED_ERRORS as error:
        return error


def on_main[T](compute: Callable[[], T]) -> T:
    """Compute on the main process alone. Every process gets the result, or the error about a user's file."""
    if _group is None:
        return compute()
    message: list[Any] = [_attempt(compute) if is_main() else None]
    distributed.broadcast_object_list(message, 0, _group)
    if isinstance(message[0], Exception):
        raise message[0]
    return message[0]


def collect[T](compute: Callable[[], T], receive: Callable[[list[T]], Any]) -> Any:
    """Compute on every process, and hand the results to `receive` on the main one. Every process gets its answer."""
    if _group is None:
        return receive([compute()])
    results: list[Any] = [None] * process_count()
    distributed.gather_object(_attempt(compute), results if is_main() else None, 0, _group)

    def check_and_receive() -> Any:
        for result in results:
            if isinstance(result, Exception):
                raise result
        return receive(results)

    return on_main(check_and_receive)


def wait_for_all() -> None:
    """Return once every process has got here."""
    if _group is not None:
        distributed.barrier(_group)


def add_up(tensors: Iterable[torch.Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    wait_for_all()  # a GPU's own collectives are far less patient
    for tensor in tensors if _group is not None else ():
        distributed.all_reduce(tensor)
