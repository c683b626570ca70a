"""Keep sums of waves in float32 under mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import torch


def full_precision(tensor: torch.Tensor) -> AbstractContextManager:
    """Turn autocast off on the tensor's device."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
