"""`nuvit analyze`: from a run's latents to clusters, trajectories, maps, plots and a report."""

import json
import logging
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nuvit_hf.analysis.latent_space import LatentSpace
from nuvit_hf.analysis.outliers import OUTLIER_SCORE
from nuvit_hf.analysis.sharpening import check_b_factor
from nuvit_hf.analysis.styled_maps import StyledMaps, contour_level
from nuvit_hf.data.examples import sample_rows
from nuvit_hf.io import InputError
from nuvit_hf.io.atomic import atomic_path, refuse_existing
from nuvit_hf.io.chimerax import chimerax_script
from nuvit_hf.io.csv_tables import write_csv
from nuvit_hf.io.maps import read_map, write_map
from nuvit_hf.io.particle_results import INDICES, ParticleResults
from nuvit_hf.report.analysis_plots import analysis_plots, save_plots
from nuvit_hf.report.findings import Findings, States
from nuvit_hf.report.reconstruction import reconstruction_report
from nuvit_hf.workflows.latents import load_reconstruction, write_numbered
from nuvit_hf.workflows.run_particles import ANALYSIS, ANALYSIS_RECORD, finished_record

MAX_CLUSTERS = MAX_FRAMES = 200
_MIN_BOX = 16
_VARIANCE_SAMPLE = 50_000
_REPORT = "report.html"
logger = logging.getLogger(__name__)


@torch.no_grad()
def analyze(
    run: str | Path,
    out: str | Path | None = None,
    *,
    clusters: int = 10,
    frames: int = 12,
    through: Sequence[int] = (),
    flip: bool = False,
    b_factor: float = 0.0,
    box_size: int | None = None,
) -> dict[str, Any]:
    """Analyse a run of `reconstruct`, from its folder alone, into the new folder `out`.

    Args:
        out: By default the first of the run's `analysis`, `analysis_2`, ... that is free.
        frames: The number of maps in each trajectory.
        through: The clusters, from 1, that the trajectory "clusters" visits. By default, all that are not junk.
        flip, b_factor: Mirror the maps, and multiply their spectra by exp(-B s² / 4), with B in Å².
        box_size: Fourier-crop the maps to this even box. By default trajectories take the box of the changes, and
            the other maps that of the consensus.
    Returns:
        What `analysis.json` records, among it "cluster_sizes" and "outliers"; and "folder", where that is.
    """
    run = Path(run).expanduser()
    record, out = finished_record(run), _free_folder(run) if out is None else Path(out).expanduser()
    refuse_existing(out)
    _, state_maps, calibration = load_reconstruction(run)
    particles, full_box = ParticleResults.load(run), len(state_maps.consensus_support)
    width = calibration.field_of_view_angstrom or math.nan
    maps = StyledMaps(state_maps.cpu(), width, full_box if box_size is None else box_size, flip, b_factor)
    _check_options(maps, full_box, clusters, frames, through)
    logger.info("Analysing %s particles", f"{len(particles.table):,}")
    good = particles.table["outlier_score"].to_numpy() <= OUTLIER_SCORE
    space = None
    if record["results"]["variability_found"]:
        space = LatentSpace.of(particles.latents, good, clusters, frames, through)
    table = _with_coordinates(particles.table, space)
    analysis = {
        "run": run.resolve().name,
        **{name: record[name] for name in ("particle_file", "results")},
        "particles": len(table),
        "outliers": int((~good).sum()),
        "cluster_sizes": np.bincount(table["cluster"])[1:].tolist(),
        "through": list(through),
        "hand_flipped": flip,
        "b_factor": b_factor,
    }
    with atomic_path(out) as folder:
        folder.mkdir()
        _write_tables(folder, table, space)
        frame_box = box_size or len(state_maps.change_support)
        findings = _write_maps(folder, particles._replace(table=table), good, space, maps, frame_box, run / "mask.mrc")
        analysis["contour_level"] = findings.contour_level
        plots = analysis_plots(record, findings)
        save_plots(plots, folder / "plots")
        (folder / _REPORT).write_text(reconstruction_report(record, analysis, findings, plots), encoding="utf-8")
        (folder / ANALYSIS_RECORD).write_text(json.dumps(analysis, indent=2) + "\n")
    if out == run / ANALYSIS:
        with atomic_path(run / _REPORT) as path:
            shutil.copyfile(out / _REPORT, path)
    return analysis | {"folder": out}


def _free_folder(run: Path) -> Path:
    folders = (run / (f"{ANALYSIS}_{number}" if number > 1 else ANALYSIS) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _check_options(maps: StyledMaps, full_box: int, clusters: int, frames: int, through: Sequence[int]) -> None:
    for name, value, low, high in [
        ("clusters", clusters, 1, MAX_CLUSTERS),
        ("frames", frames, 2, MAX_FRAMES),
        ("box-size", maps.box_size, _MIN_BOX, full_box),
        *(("through", number, 1, clusters) for number in through),
    ]:
        if not low <= value <= high:
            raise InputError(f"--{name} {value} is out of range. Choose from {low} to {high}.")
    if maps.box_size % 2:
        raise InputError(f"--box-size {maps.box_size} is odd. Choose an even one.")
    if len(set(through)) == 1:
        raise InputError("--through names only one cluster. Repeat it with another, such as --through 2 --through 5.")
    check_b_factor(maps.b_factor, maps.pixel_size)


def _numbered(stem: str, values: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    return {f"{stem}{number}": column for number, column in enumerate(values.T, 1)}


def _with_coordinates(table: pd.DataFrame, space: LatentSpace | None) -> pd.DataFrame:
    if space is None:
        return table.assign(cluster=1)
    return table.assign(cluster=space.clusters, **_numbered("pc", space.pca), **_numbered("umap", space.umap))


def _write_tables(folder: Path, table: pd.DataFrame, space: LatentSpace | None) -> None:
    write_csv(folder / "particles.csv", table)
    for name, column in {INDICES: "index", "clusters.npy": "cluster", "outlier_scores.npy": "outlier_score"}.items():
        np.save(folder / name, table[column])
    if space:
        np.save(folder / "pca.npy", space.pca)
        np.save(folder / "umap.npy", space.umap)


def _write_maps(
    folder: Path,
    particles: ParticleResults,
    good: NDArray[np.bool_],
    space: LatentSpace | None,
    maps: StyledMaps,
    frame_box: int,
    mask: Path,
) -> Findings:
    """Write every map, and the script that opens them."""
    consensus, states = maps.consensus(), None
    write_map(folder / "consensus.mrc", consensus.numpy(), maps.pixel_size)
    level = contour_level(consensus)
    script = chimerax_script(level, None, [])
    if space:
        latents = particles.latents
        variance = maps.variance(torch.tensor(latents[sample_rows(np.flatnonzero(good), _VARIANCE_SAMPLE)]))
        write_map(folder / "variance.mrc", variance.numpy(), maps.pixel_size)
        views = {"clusters": _write_series(folder / "clusters", "cluster", 1, latents[space.centres], maps)}
        for name, positions in space.trajectories.items():
            place, small = f"trajectories/{name}", replace(maps, box_size=min(frame_box, maps.box_size))
            views[place] = _write_series(folder / place, "frame", 0, latents[positions], small)
        script = chimerax_script(level, contour_level(variance), list(views))
        states = States(space, *_state_tables(particles, good, space), views, variance.numpy())
    (folder / "view.cxc").write_text(script)
    outline = maps.place(torch.tensor(read_map(mask).density)).numpy()
    return Findings(particles, states, consensus.numpy(), outline, maps.preview(), level, maps.field_of_view_angstrom)


def _write_series(
    folder: Path, stem: str, first: int, latents: NDArray[np.float32], maps: StyledMaps
) -> NDArray[np.float32]:
    """Write `(n, L)` latents and their maps, numbered from `first`. Return their `(n, 3, D, D)` projections."""
    views = []

    def densities() -> Iterator[torch.Tensor]:
        for latent in latents:
            density = maps.state(torch.tensor(latent))
            views.append([density.sum(axis).numpy() for axis in range(3)])
            yield density

    write_numbered(densities(), range(first, first + len(latents)), folder, stem, maps.pixel_size)
    np.save(folder / "z.npy", latents)
    return np.array(views)


def _state_tables(
    particles: ParticleResults, good: NDArray[np.bool_], space: LatentSpace
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each cluster and one for each frame, with the particle whose latent gives its map."""

    def described(positions: NDArray[np.int64]) -> pd.DataFrame:
        rows = particles.table.iloc[positions].filter(regex=r"^(cluster|index|pc\d+|umap\d)$")
        return rows.assign(**_numbered("z", particles.latents[positions])).reset_index(drop=True)

    sizes, outliers = (np.bincount(space.clusters, weights)[1:].astype(int) for weights in (None, ~good))
    clusters = described(space.centres).assign(cluster=np.arange(len(sizes)) + 1, particles=sizes, outliers=outliers)
    first = ["cluster", "particles", "outliers"]
    frames = pd.concat({x: described(rows) for x, rows in space.trajectories.items()}, names=["trajectory", "frame"])
    return clusters.set_index(first).reset_index(), frames.reset_index()
