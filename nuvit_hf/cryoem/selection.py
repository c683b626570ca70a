"""Choose particles by their indices, or by a run's analysis."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np

from nuvit_hf.cryoem.reconstruction.saved import JUNK, analysis_file, junk_probabilities, run_particles
from nuvit_hf.io import InputError, Particles, read_particles
from nuvit_hf.io.errors import first_line
from nuvit_hf.io.indices import Indices, read_indices
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.io.particles.subsets import indices_beside, original_rows


class Selection(ParticleFiles, total=False):
    """The arguments of `choose_particles`."""

    indices: Indices | None
    run: str | Path | None
    clusters: Sequence[int] | None
    max_outlier_score: float | None
    no_junk: bool | None
    complement: bool | None


def is_narrowed(selection: Selection) -> bool:
    """Tell whether there is a condition, other than being a run's particle."""
    clusters = selection.get("clusters")
    has_clusters = clusters is not None and len(clusters) > 0
    is_cleaned = bool(selection.get("no_junk")) or selection.get("max_outlier_score") is not None
    return has_clusters or is_cleaned or selection.get("indices") is not None


def choose_particles(particles: str | Path, **selection: Unpack[Selection]) -> Particles:
    """Return the particles that meet every condition given. The conditions are the arguments of `_choose`."""
    found, keep = _choose(particles, **selection)
    return found.subset(keep)


def choose_with_clusters(particles: str | Path, **selection: Unpack[Selection]) -> tuple[Particles, np.ndarray]:
    """Return the same for a selection from a run, and the particles' `(N,)` clusters."""
    found, keep = _choose(particles, **selection)
    return found.subset(keep), _per_particle(Path(selection["run"] or "").expanduser(), "clusters.npy", len(found))[
        keep
    ]


def _choose(
    particles: str | Path,
    *,
    indices: Indices | None = None,
    run: str | Path | None = None,
    clusters: Sequence[int] | None = None,
    max_outlier_score: float | None = None,
    no_junk: bool | None = False,
    complement: bool | None = False,
    **files: Unpack[ParticleFiles],
) -> tuple[Particles, np.ndarray]:
    """Return the particles of the file or of the run, and the `(N,)` mask of those that are chosen.

    Args:
        indices: Rows of the original file, from 0, in any form that `io.indices.read_indices` takes.
        run: A run of `reconstruct` on this file, or one of its analyses. Only its particles can be chosen, also
            by `complement`.
        clusters: Numbers of the run's clusters, from 1.
        max_outlier_score: The highest of the run's outlier scores to keep, in robust standard deviations.
        no_junk: Leave out what the run found to be junk.
        complement: Return the other particles instead.
        files: The options of `io.read_particles`.
    """
    clusters = () if clusters is None else clusters
    if run is not None:
        run = Path(run).expanduser()
        found = run_particles(run, particles, **files)
        keep = _by_analysis(run, len(found), clusters, max_outlier_score)
        if no_junk:
            keep &= junk_probabilities(run) <= JUNK
    elif len(clusters) or max_outlier_score is not None or no_junk:
        raise InputError("--cluster, --no-junk and --max-outlier-score come from a run. Add --run with its folder.")
    else:
        found = read_particles(particles, **files)
        keep = np.ones(len(found), bool)
    if indices is not None:
        keep &= _by_indices(found, indices)
    if complement:
        keep = ~np.isin(found.rows, found.rows[keep])  # a run with symmetry holds each row several times
    if not keep.any():
        among = f"the {len(found):,} particles of {run or found.path}"
        if complement:
            raise InputError(f"The selection holds all {among}, so its complement is empty. Select fewer.")
        raise InputError(f"None of {among} meets all the conditions. Loosen one, or leave it out.")
    return found, keep


def _by_indices(found: Particles, indices: Indices) -> np.ndarray:
    """Return a mask of the particles. Indices count the original's rows, also if their file is a subset of it."""
    if not indices_beside(found.path).is_file():
        return np.isin(found.rows, read_indices(indices, found.file_length))
    rows, fix = original_rows(found), f"{found.path} is a subset, and indices count the rows of its original"
    try:
        wanted = read_indices(indices, int(rows.max()) + 1)
    except InputError as error:
        raise InputError(f"{error} Note that {fix}.") from error
    if len(absent := np.setdiff1d(wanted, rows)):
        raise InputError(f"{fix}, whose row {absent[0]} is not among its particles. Name the original file instead.")
    return np.isin(rows, wanted)


def _by_analysis(run: Path, count: int, clusters: Sequence[int], max_outlier_score: float | None) -> np.ndarray:
    """Return a `(count,)` mask of the run's particles."""
    keep = np.ones(count, bool)
    if len(clusters):
        labels = _per_particle(run, "clusters.npy", count)
        if unknown := sorted(set(clusters) - set(np.unique(labels))):
            raise InputError(f"{run} has no cluster {unknown[0]}. Choose from 1 to {labels.max()}.")
        keep &= np.isin(labels, clusters)
    if max_outlier_score is not None:
        keep &= _per_particle(run, "outlier_scores.npy", count) <= max_outlier_score
    return keep


def _per_particle(run: Path, name: str, count: int) -> np.ndarray:
    path, fix = analysis_file(run, name), f"Make it with: nuvit analyze {run}"
    try:
        values = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{path} cannot be read ({getattr(error, 'strerror', None) or first_line(error)}). {fix}"
        ) from error
    if values.shape != (count,):
        raise InputError(f"{path} has shape {values.shape}, but the run has {count:,} particles. {fix}")
    return values
