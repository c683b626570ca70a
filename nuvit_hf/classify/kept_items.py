"""Decoded items that a later step will want again."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from nuvit_hf.train.rows import Rows

BUDGET_BYTES = 2**28

Named = tuple[str, Any]


def _size_in_bytes(item: Any) -> int:
    if isinstance(item, Image.Image):
        return 4 * item.width * item.height  # Pillow's widest pixel
    parts = [item] if isinstance(item, np.ndarray) else vars(item).values()
    return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


class KeptItems:
    """Items and their names by row, up to `BUDGET_BYTES` in all."""

    def __init__(self) -> None:
        self._items: dict[int, Named] = {}
        self._spent = 0

    def add(self, items: Iterable[tuple[int, Named]]) -> None:
        """Keep those that fit."""
        for row, named in items:
            if row not in self._items and self._spent + (size := _size_in_bytes(named[1])) <= BUDGET_BYTES:
                self._items[row] = named
                self._spent += size

    def fetch(self, rows: Rows, read: Callable[[Rows], Iterator[Named]], keep: bool | None) -> Iterator[Named]:
        """Yield the items in order, reading only those that are not kept.

        Args:
            keep: True to keep what is read, False to let go of what was kept, and None for neither.
        """
        take, numbers = self._items.pop if keep is False else self._items.get, rows.tolist()
        kept = {row: named for row in numbers if (named := take(row, None))}
        fresh = read(np.array([row for row in numbers if row not in kept], np.int64))
        for row in numbers:
            named = kept.get(row) or next(fresh)
            if keep:
                self.add([(row, named)])
            yield named
