"""Write a subset of a particle file by filtering the original, with the indices of its rows beside it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.particles.cryosparc import filter_cs, filter_passthrough, own_passthrough
from nuvit_hf.io.particles.cs_groups import write_group
from nuvit_hf.io.particles.star import star_filter
from nuvit_hf.io.particles.table import Particles


def indices_beside(subset: Path) -> Path:
    """Name the file that holds a subset's rows in the original."""
    return subset.with_name(f"{subset.name}.indices.npy")


def original_rows(particles: Particles) -> NDArray[np.int64]:
    """Return the `(N,)` rows of the particles in the first file, if their own is a subset that was written here."""
    if not (path := indices_beside(particles.path)).is_file():
        return particles.rows
    try:
        rows = np.load(path, allow_pickle=False)
    except (ValueError, EOFError):
        rows = np.empty(0)
    if rows.shape != (count := particles.file_length,):
        raise InputError(
            f"{path} does not list the {count:,} rows of {particles.path}. Select again or, to count that file's own "
            "rows, rename the indices."
        )
    return rows[particles.rows]


RowFilter = Callable[[NDArray[np.bool_], Path], object]


def row_filter(particles: Particles) -> RowFilter:
    """Return a function that writes the rows under a mask of the particles' file. It reads a STAR file only once."""
    if particles.path.suffix.lower() != ".star":
        return partial(filter_cs, particles.path)
    return star_filter(particles.path, particles.source.block, particles.file_length)


def write_subset(particles: Particles, out: Path, write_rows: RowFilter | None = None) -> dict[str, Path]:
    """Write the particles' rows of their file, unchanged and in its order. An `out` in `.npy` gets the indices alone.

    Several subsets of one file can share its `row_filter` as `write_rows`.

    Returns:
        The files written, under "subset", "passthrough", "group" and "indices".
    """
    files, source = _file_names(particles, out), particles.source
    for path in files.values():
        refuse_existing(path)
    rows = np.unique(original_rows(particles))
    with ExitStack() as stack:  # the subset, entered first, is the last to appear
        staged = {role: stack.enter_context(atomic_path(path)) for role, path in files.items()}
        if "subset" in staged:
            keep = np.zeros(particles.file_length, bool)
            keep[particles.rows] = True
            (write_rows or row_filter(particles))(keep, staged["subset"])
            if source.passthrough:
                filter_passthrough(source.passthrough, particles.column("uid"), staged["passthrough"])
            if "group" in staged:
                tables = {files[role].name: staged[role] for role in ("subset", "passthrough") if role in staged}
                write_group(staged["group"], tables, len(rows))
        with staged["indices"].open("wb") as file:
            np.save(file, rows)
    return files


def needed_data_dir(particles: Particles, out: Path) -> Path | None:
    """Return the folder that the stacks' paths start from, unless a subset at `out` leads there or they are missing."""
    stacks, stack = particles.source.stacks, particles.stack_ids[0]
    with suppress(InputError):
        written, found = Path(stacks.names[stack]).parts, stacks.layout(stack).path.absolute().parts
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(written[::-1], found[::-1], strict=False))))
        root, folder = Path(*found[:-shared]).resolve(), out.parent.resolve()
        if not (written == found or root == folder or (shared == len(written) and root in folder.parents)):
            return root
    return None


def _file_names(particles: Particles, out: Path) -> dict[str, Path]:
    suffix = particles.path.suffix.lower()
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a new file.")
    if out.suffix.lower() == ".npy":
        return {"indices": out}
    if not particles.columns:
        raise InputError(
            f"{particles.path} is a bare stack, which has no rows to filter. Give its .star or .cs file, or write "
            "only the indices with --out NAME.npy."
        )
    if out.suffix.lower() != suffix:
        raise InputError(
            f"--out {out} must end in {suffix}, as {particles.path} does: rows are filtered, not converted. "
            "Rename it, or write only the indices with --out NAME.npy."
        )
    passthrough = {"passthrough": own_passthrough(out)} if particles.source.passthrough else {}
    group = {"group": out.with_suffix(".csg")} if suffix == ".cs" else {}
    return {"subset": out, **passthrough, **group, "indices": indices_beside(out)}
