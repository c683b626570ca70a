"""The device that a command computes on. Nothing here is timed, so the same machine always makes the same choices."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from nuvit_hf.io.errors import InputError, OutOfMemoryError, first_line
from nuvit_hf.models.devices import Device

_MOST_READERS, _READ_AHEAD = 8, 16
_NO_MEMORY = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")


def choose_device(name: Device | None) -> torch.device:
    """Return the named device, or by default a GPU if there is one. An Apple GPU is used only if it is named."""
    if name is None or name == "auto":
        found = torch.accelerator.current_accelerator(check_available=True)
        name = "cpu" if found is None or found.type == "mps" else found
    try:
        device = torch.zeros(1, device=name.lower() if isinstance(name, str) else name).device
        if device.type == "meta":
            raise RuntimeError("it holds no values")
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own way to say so
        raise InputError(
            f"The device {name} cannot be used ({first_line(error)[:80]}). Choose cpu, or cuda, cuda:N or mps if this "
            "machine and its build of torch have one."
        ) from error
    return device


def is_large(device: torch.device) -> bool:
    """Tell whether the device gets the larger default recipes, which take a CPU or a laptop's GPU days."""
    return device.type == "cuda"


def describe_hardware(device: Device = "cpu", process_count: int = 1) -> str:
    """Name what a run computes on."""
    device = torch.device(device)
    if process_count > 1:
        return f"{process_count} × {describe_hardware(device)}"
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    name = torch.cpu.get_capabilities().get("cpu_name", "a CPU")  # often the same for several generations
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}) on {torch.get_num_threads()} core(s)"


def fastest_precision(device: torch.device) -> str:
    """Return "bfloat16" where the hardware multiplies it natively. Elsewhere it is slower than "float32"."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if native else "float32"


@contextmanager
def enough_memory(advice: str) -> Iterator[None]:
    """Turn the many ways of running out of memory into one `MemoryError` with advice. It also decorates a function."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if isinstance(error, OutOfMemoryError) or not (is_memory or any(x in str(error).lower() for x in _NO_MEMORY)):
            raise
        on_gpu = isinstance(error, RuntimeError) and "CPUAllocator" not in str(error) and "bad_alloc" not in str(error)
        place, other = ("The GPU", " Or compute with --device cpu.") if on_gpu else ("This machine", "")
        raise OutOfMemoryError(f"{place} ran out of memory. {advice}{other}") from error


def read_ahead[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """Yield `read` of each item in order. While a GPU computes, the idle cores read the next ones."""
    if device.type == "cpu":
        yield from map(read, items)
        return
    pool, pending = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_READERS)), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
