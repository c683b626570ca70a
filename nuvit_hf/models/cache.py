"""Tables that follow from a config: built on first use, kept per device, never saved."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import torch


def cached_tables[*Arguments, T](build: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Cache a function of hashable, positional arguments that returns tensors, which compilers take as constants."""
    cached: Any = lru_cache(maxsize=32)(build)

    def constant(*packed: Any) -> T:
        arguments: Any = [value[0](*value[1:]) if isinstance(value, tuple) else value for value in packed]
        if torch.compiler.is_exporting():  # its tensors are stand-ins, which must not be kept
            return cached.__wrapped__(*arguments)
        with torch.inference_mode(False):  # tables made under inference mode could never be trained through
            return cached(*arguments)

    # All that torch.compiler.assume_constant_result does, without the seconds that importing the compiler takes.
    constant._dynamo_marked_constant = True  # type: ignore[attr-defined]

    @wraps(build)
    def lookup(*args: *Arguments) -> T:
        # torch.compile loses the fields of a named tuple that it passes as a constant.
        return constant(*[(type(value), *value) if isinstance(value, tuple) else value for value in args])

    return lookup
