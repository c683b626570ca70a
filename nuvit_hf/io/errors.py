"""The error that users can act on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something is wrong with a user's file or option. The message names it, the cause and the fix."""


class OutOfMemoryError(MemoryError):
    """A job does not fit in the memory of the machine or its GPU. The message says how to make it fit."""


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional package, so that its absence names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"This needs the package {error.name}. Install it from NUViT's folder with: pip install '.[{extra}]'"
        ) from error


def abbreviate(names: Iterable[str], limit: int = 12) -> str:
    """List the first few names."""
    names = list(names)
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def check_ranges(**options: tuple[float, float, float]) -> None:
    """Stop at the first option whose (value, lowest, highest) is out of range."""
    for name, (value, low, high) in options.items():
        if not low <= value <= high:
            raise InputError(f"--{name.replace('_', '-')} is {value}, but must be from {low:,} to {high:,}.")
