"""Find the stacks that a particle file names, and read their images in blocks."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import header_pixel_size, is_compressed, open_mrc

MAX_BOX_SIZE = 2048
BLOCK_BYTES = 2**23


def number_stacks(paths: Sequence[str] | np.ndarray) -> tuple[list[str], np.ndarray]:
    """Return the distinct stack paths, less cryoSPARC's `>`, and the `(N,)` position of each row's among them."""
    written = paths.tolist() if isinstance(paths, np.ndarray) else paths
    names: dict[str, int] = {}
    numbers = {
        path: names.setdefault(os.fsdecode(path).removeprefix(">"), len(names)) for path in dict.fromkeys(written)
    }
    return list(names), np.fromiter(map(numbers.__getitem__, written), dtype=np.intp, count=len(written))


class Layout(NamedTuple):
    """A stack's file holds `length` square images of `dtype`, from byte `offset` on."""

    path: Path
    length: int
    box_size: int
    dtype: np.dtype
    offset: int


class Stacks:
    """The stacks `names`, as written in the particle file `path`. No file stays open between calls.

    Attributes:
        on_read: Is shown the `(n,)` rows of the particle file and the `(n, D, D)` images of each block that is read.
    """

    def __init__(self, path: Path, names: list[str], data_dir: Path | None) -> None:
        self.path, self.names = path, names
        self._data_dir = data_dir and data_dir.absolute()
        # RELION and cryoSPARC write paths from the project's folder, which lies somewhere above the file.
        self._folder = path.parent.resolve()
        self._roots = [
            self._folder,
            *self._folder.parents,
            *path.absolute().parents,
            *path.resolve().parents,
            Path.cwd(),
        ]
        self.on_read: Callable[[np.ndarray, np.ndarray], None] | None = None
        self._layouts: dict[int, Layout] = {}

    def layout(self, stack: int) -> Layout:
        """Find stack number `stack`, and check from its header that it is whole."""
        if stack not in self._layouts:
            path = self._locate(self.names[stack])
            if is_compressed(path):
                raise InputError(f"{path} is compressed, so its images cannot be read one by one. Unpack it.")
            with open_mrc(path) as mrc:
                height, width = mrc.data.shape[-2:]
                layout = Layout(path, mrc.data.size // (height * width), width, mrc.data.dtype, mrc.data.offset)
            if height != width or not 2 <= width <= MAX_BOX_SIZE:
                raise InputError(
                    f"{path} holds images of {width} × {height} pixels, but particles are square, with a box of 2 to "
                    f"{MAX_BOX_SIZE}. Give extracted particles, not micrographs."
                )
            self._layouts[stack] = layout
        return self._layouts[stack]

    def pixel_size(self, stack: int) -> float | None:
        """Return the pixel size in Å that a stack's header gives. Many programs write 1 Å when they do not know."""
        path = self.layout(stack).path
        with open_mrc(path) as mrc:
            size = header_pixel_size(path, mrc, axes=2)
        return None if size == 1 else size

    def read_blocks(self, stack: int, indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield a slice of `(n,)` image `indices` (from 0) and its `(m, D, D)` float32 images, until all are read.

        Each run of neighbouring images is one read. A memory map would not keep memory flat: Linux maps up to 2 MiB
        around every image touched.
        """
        path, _, box_size, dtype, offset = self.layout(stack)
        step = max(1, BLOCK_BYTES // (4 * box_size**2))
        try:
            with path.open("rb") as file:
                for start in range(0, len(indices), step):
                    block = slice(start, start + step)
                    wanted = indices[block]
                    images = np.empty((len(wanted), box_size, box_size), dtype)
                    for first, end in pairwise([0, *np.flatnonzero(np.diff(wanted) != 1) + 1, len(wanted)]):
                        file.seek(offset + int(wanted[first]) * images.strides[0])
                        if file.readinto(images[first:end].data) < images[first:end].nbytes:
                            raise InputError(f"{path} became shorter while it was being read. Copy or write it again.")
                    yield block, images.astype(np.float32, copy=False)
        except OSError as error:
            raise InputError(f"{path} can no longer be read: {error.strerror}. Check the file and its disk.") from error

    def _locate(self, name: str) -> Path:
        if "\0" in name:
            raise InputError(f"The stack's name, {name!r}, is damaged. Copy the particle file again.")
        tried = []
        for candidate in self._candidates(Path(name)):
            if os.access(candidate, os.F_OK) and candidate.is_file():  # `is_file` alone raises in a closed folder
                return candidate
            broken = os.path.lexists(candidate) and candidate.is_symlink()
            tried.append(f"{candidate} (a broken link)" if broken else str(candidate))
        raise InputError(
            f"The stack {name} was not found. Pass --data-dir with the project's folder or the folder of the stacks. "
            "Tried:\n  " + "\n  ".join(dict.fromkeys(tried))
        )

    def _candidates(self, name: Path) -> Iterator[Path]:
        if self._data_dir:
            if not name.is_absolute():
                yield self._data_dir / name
            yield from (self._data_dir / tail for tail in self._own_tails(name))
        yield from (root / name for root in self._roots)
        yield from (self._folder / tail for tail in self._own_tails(name))

    def _own_tails(self, name: Path) -> Iterator[Path]:
        """Yield `name` less more and more of its leading folders, while no other stack's path ends the same way."""
        for start in range(1, len(name.parts)):
            if self._tail_counts[name.parts[start:]] == 1:
                yield Path(*name.parts[start:])

    @cached_property
    def _tail_counts(self) -> Counter[tuple[str, ...]]:
        paths = {Path(name).parts for name in self.names}
        return Counter(parts[start:] for parts in paths for start in range(len(parts)))
