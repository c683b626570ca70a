"""A run knows its particle images by checksums, which it takes as it reads them anyway.

It reads images again to compare them only if their stack's size or dates have changed, as a copy's have.
"""

import json
import secrets
import zlib
from collections.abc import Iterable
from pathlib import Path
from threading import Lock

import numpy as np

from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.io.files import atomic_path
from nuvit_hf.io.particles.table import Particles
from nuvit_hf.io.run_records import IMAGE_CHECKSUMS, Record, ResumableError
from nuvit_hf.train.examples import Source
from nuvit_hf.train.processes import on_main
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import sweep

Stamps = dict[str, list[int]]

_ENTRY = np.dtype([("row", "<u4"), ("checksum", "<u4")])
_STAMPS = "stacks.json"
_CHECKED_AT_ONCE = 4096


class ImageChecksums:
    """Takes the CRC-32 of each of these particles' images when it is first read, from now on."""

    def __init__(self, particles: Particles) -> None:
        self._particles, self._stamps = particles, _stamps(particles)
        self._seen = np.full(particles.file_length, -1)  # by row of the file
        self._file: Path | None = None
        self._lock = Lock()  # threads read ahead for a GPU
        particles.source.stacks.on_read = self._note

    def hold_to(self, run: Path, record: Record) -> None:
        """Refuse images that differ from those which the run has read. Unless it is finished, add to its checksums."""
        folder, rows = run / IMAGE_CHECKSUMS, self._particles.rows
        stored, old_stamps = on_main(lambda: _load(folder, len(self._seen)))

        def compare(positions: Rows) -> Arrays:
            for _ in self._particles.read_blocks(positions[self._seen[rows[positions]] < 0]):
                pass
            if (changed := self._seen[rows[positions]] != stored[rows[positions]]).any():
                raise self._changed(positions[changed.argmax()], run)
            return {}

        touched = on_main(lambda: [int(stack) for stack, x in self._stamps.items() if old_stamps.get(stack) != x])
        if len(in_doubt := np.flatnonzero(np.isin(self._particles.stack_ids, touched) & (stored[rows] >= 0))):
            sweep(lambda chunks: map(compare, chunks), in_doubt, _CHECKED_AT_ONCE, "Checking the images")
        if "results" in record:
            return
        on_main(lambda: _save_stamps(folder, self._stamps))
        self._file = folder / f"{secrets.token_hex(6)}.crc32"  # each process has its own
        self._append(np.flatnonzero((self._seen >= 0) & (stored < 0)))
        self._seen = np.where(stored < 0, self._seen, stored)

    def _note(self, rows: Rows, images: np.ndarray) -> None:
        new = np.flatnonzero(self._seen[rows] < 0)
        checksums = [zlib.crc32(images[place].data) for place in new]
        with self._lock:
            self._seen[rows[new]] = checksums
            self._append(rows[new])

    def _append(self, rows: Rows) -> None:
        """Write at once, so that a kill never leaves saved work whose images are unknown."""
        if self._file and len(rows):
            with self._file.open("ab") as file:
                file.write(np.rec.fromarrays([rows, self._seen[rows]], dtype=_ENTRY).tobytes())

    def _changed(self, position: int, run: Path) -> ResumableError:
        stack = self._particles.source.stacks.layout(self._particles.stack_ids[position]).path
        return ResumableError(
            f"{run} holds a different run: image {self._particles.image_index[position] + 1} (counting from 1) of "
            f"{stack} has changed since that run read it. Restore the stack, or choose another --out."
        )


def require_same_images(sources: Iterable[Source], run: Path, record: Record) -> None:
    """Hold a run's one set of particles, if it has any, to its checksums. Other sources' `keys` cover all they hold."""
    if source := next((x for x in sources if isinstance(x, ParticleSource)), None):
        ImageChecksums(source.particles).hold_to(run, record)


def _stamps(particles: Particles) -> Stamps:
    """Return what changes when a stack is written to. A copy can keep the first date, but not the second."""
    found = {str(x): particles.source.stacks.layout(x).path.stat() for x in np.unique(particles.stack_ids).tolist()}
    return {stack: [x.st_size, x.st_mtime_ns, x.st_ctime_ns] for stack, x in found.items()}


def _save_stamps(folder: Path, stamps: Stamps) -> None:
    with atomic_path(folder / _STAMPS) as path:
        path.write_text(json.dumps(stamps))


def _load(folder: Path, count: int) -> tuple[np.ndarray, Stamps]:
    """Return the `(count,)` checksums of a file's rows, with -1 for those not yet read, and their stacks' stamps."""
    checksums = np.full(count, -1)
    for path in folder.glob("*.crc32"):
        entries = np.fromfile(path, _ENTRY)  # leaves out an entry that a kill cut short
        entries = entries[entries["row"] < count]
        checksums[entries["row"]] = entries["checksum"]
    try:
        return checksums, json.loads((folder / _STAMPS).read_bytes())
    except (OSError, ValueError):
        return checksums, {}
