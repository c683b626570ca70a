"""Tables that follow from a config: built on first use, kept per device, never saved."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def cached_tables(build: Callable[P, T]) -> Callable[P, T]:
    """Cache a function of hashable arguments that returns constant tensors."""

    @lru_cache(maxsize=32)
    @wraps(build)
    def cached(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch.inference_mode(False):  # tables made under inference mode could never be trained through
            return build(*args, **kwargs)

    return cached  # type: ignore[return-value]
