"""What a reconstruction keeps of its particles, and the way back from it to the rows of their file.

Wherever `run` is taken here, it may name a run folder or an analysis folder. Find `clusters.npy` and
`outlier_scores.npy` with `analysis_file`, since a run can have several analyses.
"""

import filecmp
import hashlib
import json
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Unpack
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.io import Particles, read_particles
from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import atomic_path, is_free
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.io.particles.columns import match_rows
from nuvit_hf.io.particles.subsets import indices_beside, original_rows
from nuvit_hf.io.run_records import RUN_RECORD

JUNK = 0.5  # a particle with a higher probability counts as junk
OUTLIER_SCORE = 3.0  # and one with a higher score as an outlier
INDICES = "indices.npy"
_LATENTS, _TABLE, _THUMBNAILS = "z.npy", "particles.parquet", "thumbnails.npz"

ANALYSIS, ANALYSIS_RECORD, REPORT = "analysis", "analysis.json", "report.html"
JUNK_FILE = "junk_probabilities.npy"
_RECORDS = (ANALYSIS_RECORD, RUN_RECORD)


class Thumbnails(NamedTuple):
    """Pictures of some particles, on one gray scale.

    Attributes:
        positions, images: `(T,)` rows of the latents, and their `(T, d, d)` images. The worst outliers come first.
        expected: `(W, d, d)` the consensus, as those W outliers should show it.
    """

    positions: NDArray[np.int64]
    images: NDArray[np.uint8]
    expected: NDArray[np.uint8]


class ParticleResults(NamedTuple):
    """`(N, L)` latents, and a table of N rows whose column "index" holds the rows of the original particle file."""

    latents: NDArray[np.float32]
    table: pd.DataFrame
    thumbnails: Thumbnails

    def save(self, folder: Path) -> None:
        """Write the files into a run folder."""
        np.save(folder / _LATENTS, self.latents)
        np.save(folder / INDICES, self.table["index"])
        self.table.to_parquet(folder / _TABLE)
        np.savez(folder / _THUMBNAILS, **self.thumbnails._asdict())

    @classmethod
    def load(cls, folder: Path) -> "ParticleResults":
        """Read what `save` wrote."""
        fix = "Restore the run's own file, or reconstruct again."
        try:
            with np.load(folder / _THUMBNAILS) as pictures:
                results = cls(np.load(folder / _LATENTS), read_table(folder), Thumbnails(**pictures))
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InputError(f"{folder} is incomplete or damaged ({first_line(error)}). {fix}") from error
        if len(results.latents) != len(results.table) or not np.isfinite(results.latents).all():
            raise InputError(f"{folder / _LATENTS} does not hold the {len(results.table):,} latents of the run. {fix}")
        return results


def read_table(run: Path) -> pd.DataFrame:
    """Return a run's table of particles. Release 0.1.0 found no states, and knew no junk but the outliers."""
    table = pd.read_parquet(run / _TABLE)
    if "state" in table:
        return table
    return table.assign(junk_probability=(table["outlier_score"] > OUTLIER_SCORE).astype(np.float32), state=1)


def junk_probabilities(run: Path) -> NDArray[np.float32]:
    """Return each particle's `(N,)` probability of being junk."""
    try:
        if (run / ANALYSIS_RECORD).is_file():
            stored = run / JUNK_FILE
            return np.load(stored) if stored.is_file() else 1.0 * (np.load(run / "outlier_scores.npy") > OUTLIER_SCORE)
        return read_table(run)["junk_probability"].to_numpy()
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{run} is incomplete or damaged ({first_line(error)}). Restore it, or make it again."
        ) from error


def describe_file(particles: Particles) -> dict[str, Any]:
    """Return what a run records to know its particles again: by their poses and defoci, so without their stacks."""
    digest = hashlib.sha256()
    for values in (particles.rotations, particles.defocus_u):
        digest.update(np.rint(np.nan_to_num(np.asarray(values, float)) * 1000).astype("<i8").tobytes())
    return {
        "name": particles.path.name,
        "rows": particles.file_length,
        "is_subset": indices_beside(particles.path).is_file(),
        "signature": digest.hexdigest()[:16],
    }


def finished_record(run: Path) -> dict[str, Any]:
    """Return the record of a finished reconstruction, or of an analysis."""
    try:
        record = json.loads(next(run / name for name in _RECORDS if (run / name).is_file()).read_bytes())
    except (StopIteration, ValueError):
        record = {}
    if "particle_file" not in record or not (run / INDICES).is_file():
        raise InputError(f"{run} is not a finished reconstruction. Give a folder that nuvit reconstruct completed.")
    return record


def run_particles(run: Path, particles: str | Path, **files: Unpack[ParticleFiles]) -> Particles:
    """Return the run's particles in the order of its `z.npy`, and expanded by its symmetry.

    `particles` must be the file that the run was made from or, if `select` wrote that one, the original.
    """
    record, found = finished_record(run), read_particles(particles, **files)
    own, group = record["particle_file"], PointGroup.named(record.get("symmetry"))
    positions = match_rows(np.load(run / INDICES)[:: len(group)], original_rows(found))
    if positions.min() >= 0 and (own["is_subset"] or found.file_length == own["rows"]):
        chosen = found.subset(positions)
        if describe_file(chosen)["signature"] == own["signature"]:
            return group.expand(chosen)
    cause = "its rows have other poses or defoci"
    if found.file_length != own["rows"]:
        cause = f"it has {found.file_length:,} rows, not {own['rows']:,}"
    elif own["is_subset"] and not indices_beside(found.path).is_file():
        cause = f"{indices_beside(found.path).name} is not beside it"
    raise InputError(f"{found.path} is not the particle file of {run}: {cause}. Give the run's own {own['name']}.")


def analysis_folders(run: Path) -> Iterator[Path]:
    """Yield the names that a run's analyses get by default, without end."""
    return (run / (f"{ANALYSIS}_{number}" if number > 1 else ANALYSIS) for number in count(1))


def first_analysis(run: Path) -> Path:
    """Return the first of the `analysis_folders` that is whole, or free for a new analysis."""
    return next(
        x for x in analysis_folders(run) if is_free(x) or all((x / y).is_file() for y in (ANALYSIS_RECORD, REPORT))
    )


def copy_first_report(run: Path) -> None:
    """Put a copy of the first analysis's report in the run folder."""
    with atomic_path(run / REPORT) as path:
        shutil.copyfile(first_analysis(run) / REPORT, path)


def analysis_file(run: Path, name: str) -> Path:
    """Return the path of a file of an analysis. A run stands for its analyses only while they agree on that file."""
    if (run / ANALYSIS_RECORD).is_file():
        return run / name
    paths = sorted(run.glob(f"[!.]*/{name}"))
    if any(not filecmp.cmp(paths[0], path, shallow=False) for path in paths[1:]):
        folders = ", ".join(str(path.parent) for path in paths)
        raise InputError(f"{run} has analyses whose {name} differ. Give --run one of them: {folders}.")
    return paths[0] if paths else run / ANALYSIS / name
