"""Write results so that they appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nuvit_hf.io.errors import InputError

SCRATCH_PREFIX = ".partial-"


def refuse_existing(path: Path) -> None:
    """Stop before anything at `path` is overwritten. An empty folder counts as free."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists and will not be overwritten. Choose another --out, or remove it.")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, and move it to `path` if the block succeeds."""
    path = path.absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=path.parent) as scratch:
        staged = Path(scratch) / path.name
        yield staged
        staged.replace(path)
