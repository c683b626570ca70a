"""What differs from one device to another: its precision, and the cost of a copy to it."""

from contextlib import AbstractContextManager, nullcontext

import torch

from .cache import cached_tables

Device = torch.device | str


def full_precision(tensor: torch.Tensor) -> AbstractContextManager:
    """Turn autocast off on the tensor's device, so that sums of waves stay in float32."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64 where it is known to exist. Apple's GPUs, among others, lack it."""
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


@cached_tables
def constant(device: torch.device, dtype: torch.dtype, *numbers: float) -> torch.Tensor:
    """Return the numbers as a vector that is copied to the device only once. Each copy would stall a GPU."""
    return torch.tensor(numbers, dtype=dtype, device=device)
