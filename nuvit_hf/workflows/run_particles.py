"""From a reconstruction, or one of its analyses, back to the rows of the particle file that it was made from.

Wherever `run` is taken here, it may name a run folder or an analysis folder. Find `clusters.npy` and
`outlier_scores.npy` with `analysis_file`, since a run can have several analyses.
"""

import filecmp
import hashlib
import json
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nuvit_hf.io import InputError, Particles, read_particles
from nuvit_hf.io.columns import match_rows
from nuvit_hf.io.particle_files import ParticleFiles
from nuvit_hf.io.particle_results import INDICES
from nuvit_hf.io.run_records import RUN_RECORD
from nuvit_hf.io.subsets import indices_beside, original_rows

ANALYSIS, ANALYSIS_RECORD = "analysis", "analysis.json"
_RECORDS = (ANALYSIS_RECORD, RUN_RECORD)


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
    """Return the run's particles in the order of its `z.npy`.

    `particles` must be the file that the run was made from or, if `select` wrote that one, the original.
    """
    own, found = finished_record(run)["particle_file"], read_particles(particles, **files)
    positions = match_rows(np.load(run / INDICES), original_rows(found))
    if positions.min() >= 0 and (own["is_subset"] or found.file_length == own["rows"]):
        chosen = found.subset(positions)
        if describe_file(chosen)["signature"] == own["signature"]:
            return chosen
    cause = "its rows have other poses or defoci"
    if found.file_length != own["rows"]:
        cause = f"it has {found.file_length:,} rows, not {own['rows']:,}"
    elif own["is_subset"] and not indices_beside(found.path).is_file():
        cause = f"{indices_beside(found.path).name} is not beside it"
    raise InputError(f"{found.path} is not the particle file of {run}: {cause}. Give the run's own {own['name']}.")


def analysis_file(run: Path, name: str) -> Path:
    """Return the path of a file of an analysis. A run stands for its analyses only while they agree on that file."""
    if (run / ANALYSIS_RECORD).is_file():
        return run / name
    paths = sorted(run.glob(f"[!.]*/{name}"))
    if any(not filecmp.cmp(paths[0], path, shallow=False) for path in paths[1:]):
        folders = ", ".join(str(path.parent) for path in paths)
        raise InputError(f"{run} has analyses whose {name} differ. Give --run one of them: {folders}.")
    return paths[0] if paths else run / ANALYSIS / name
