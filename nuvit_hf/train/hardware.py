"""What the machine offers. Nothing here is timed, so that the same machine always makes the same choices."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def best_device() -> torch.device:
    """Return the accelerator if there is one, else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def describe_hardware(process_count: int = 1) -> str:
    """Name what training runs on."""
    if process_count > 1:
        return f"{process_count} × {describe_hardware()}"
    if best_device().type == "cuda":
        return torch.cuda.get_device_name()
    name = torch.cpu.get_capabilities().get("cpu_name", "a CPU")  # often the same for several generations
    processor = f"{name} ({torch.backends.cpu.get_cpu_capability()}) on {torch.get_num_threads()} core(s)"
    return processor if best_device().type == "cpu" else best_device().type


def fastest_precision(device: torch.device) -> str:
    """Return "bfloat16" where the hardware multiplies it natively. Elsewhere it is slower than "float32"."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if native else "float32"


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the kernel, only to fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
