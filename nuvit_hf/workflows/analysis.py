"""`nuvit analyze`: from a run's latents to clusters, trajectories, maps, plots and a report."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from nuvit_hf.cryoem.analysis.cluster_maps import write_cluster_maps
from nuvit_hf.cryoem.analysis.latent_space import LatentSpace
from nuvit_hf.cryoem.analysis.maps import StyledMaps
from nuvit_hf.cryoem.analysis.plots import analysis_plots, save_plots
from nuvit_hf.cryoem.analysis.report import reconstruction_report
from nuvit_hf.cryoem.analysis.results import (
    with_coordinates,
    write_maps,
    write_tables,
)
from nuvit_hf.cryoem.reconstruction.embedding import load_reconstruction
from nuvit_hf.cryoem.reconstruction.recipe import CLUSTERS, FRAMES, analysis_needs
from nuvit_hf.cryoem.reconstruction.saved import (
    ANALYSIS_RECORD,
    JUNK,
    OUTLIER_SCORE,
    REPORT,
    ParticleResults,
    analysis_folders,
    copy_first_report,
    finished_record,
    first_analysis,
    run_particles,
)
from nuvit_hf.cryoem.sharpening import check_b_factor
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError
from nuvit_hf.io.files import atomic_path, clear_scratch, is_free, refuse_existing
from nuvit_hf.io.maps import read_map
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import choose_device, enough_memory

MAX_CLUSTERS = MAX_FRAMES = 200
_MIN_BOX = 16

logger = logging.getLogger(__name__)


@torch.no_grad()
@enough_memory("Give a smaller --box-size.")
def analyze(
    run: str | Path,
    out: str | Path | None = None,
    *,
    particles: str | Path | ParticleStream | None = None,
    clusters: int | None = None,
    frames: int = FRAMES,
    through: Sequence[int] = (),
    flip: bool = False,
    b_factor: float = 0.0,
    box_size: int | None = None,
    force: bool = False,
    device: Device | None = None,
    **files: Unpack[ParticleFiles],
) -> dict[str, Any]:
    """Analyse a run of `reconstruct` into the new folder `out`.

    Args:
        out: By default the first of the run's `analysis`, `analysis_2`, ... that is free.
        particles: The run's particle file, with the `files` options of `io.read_particles`. With it, each cluster also
            gets half maps of its own. All else needs only the run's folder.
        clusters: How many k-means clusters to make. By default, those of the states that the run found.
        frames: The number of maps in each trajectory.
        through: The clusters, from 1, that the trajectory "clusters" visits. By default, all.
        flip, b_factor: Mirror the maps, and multiply their spectra by exp(-B s² / 4), with B in Å².
        box_size: Fourier-crop the maps to this even box. By default trajectories take the box of the changes, and
            the other maps that of the consensus.
        force: Show the latents even if the run found no variability.
        device: Where the maps are made, as for `reconstruct`.
    Returns:
        What `analysis.json` records, among it "cluster_sizes" and "outliers"; and "folder", where that is.
    """
    run, device = Path(run).expanduser(), choose_device(device)
    record = finished_record(run)
    out = next(filter(is_free, analysis_folders(run))) if out is None else Path(out).expanduser()
    refuse_existing(out)
    clear_scratch(run)
    _, state_maps, _, width = load_reconstruction(run, device)
    saved, full_box = ParticleResults.load(run), len(state_maps.consensus_support)
    maps = StyledMaps(state_maps, width, full_box if box_size is None else box_size, flip, b_factor)
    states, counts = saved.table["state"].to_numpy(), [x["clusters"] for x in record["results"].get("states", [])]
    if clusters is not None or not counts:
        states, counts = states.clip(max=1), [CLUSTERS if clusters is None else clusters]
    is_shown = force or record["results"]["variability_found"]
    _check_options(maps, full_box, min(sum(counts), MAX_CLUSTERS) if clusters is None else clusters, frames, through)
    frame_box = box_size or len(state_maps.change_support)
    series = (sum(counts), frames) if is_shown else (0, 0)
    stream = particles if record["results"]["variability_found"] else None
    if isinstance(stream, str | Path):
        found = run_particles(run, stream, **files)
        stream = ParticleStream.calibrated(found, np.arange(len(found)), full_box, device)
    needs = analysis_needs(len(saved.table), full_box, maps.box_size, frame_box, *series, stream is not None)
    logger.info("Analysing %s particles, with %s", f"{record['data']['count']:,}", needs)
    needs.require(out, device, "Give fewer --clusters or --frames or a smaller --box-size, or use a larger machine.")
    good = saved.table["junk_probability"].to_numpy() <= JUNK
    space = LatentSpace.of(saved.latents, good, states, counts, frames, through) if is_shown else None
    table = with_coordinates(saved.table, space)
    analysis = {
        "run": run.resolve().name,
        **{name: record[name] for name in ("particle_file", "results")},
        "symmetry": record.get("symmetry"),
        "particles": record["data"]["count"],
        "outliers": int((table["outlier_score"] > OUTLIER_SCORE).sum()),
        "untested": is_shown and not record["results"]["variability_found"],
        "cluster_sizes": np.bincount(table["cluster"])[1:].tolist(),
        "through": list(through),
        "hand_flipped": flip,
        "b_factor": b_factor,
    }
    with atomic_path(out) as folder:
        folder.mkdir()
        write_tables(folder, table, space)
        findings = write_maps(folder, saved._replace(table=table), good, space, maps, frame_box, run / "mask.mrc")
        analysis["contour_level"] = findings.contour_level
        if stream and findings.states:
            mask = torch.tensor(read_map(run / "mask.mrc").density)
            own = write_cluster_maps(folder, stream, findings.states.space.clusters, mask, maps.box_size, flip)
            findings = findings._replace(states=findings.states._replace(clusters=findings.states.clusters.join(own)))
            analysis["cluster_resolutions_angstrom"] = [
                None if np.isnan(x) else x for x in own["resolution_angstrom"].astype(float)
            ]
        plots = analysis_plots(record, findings)
        save_plots(plots, folder / "plots")
        (folder / REPORT).write_text(reconstruction_report(record, analysis, findings, plots), encoding="utf-8")
        (folder / ANALYSIS_RECORD).write_text(json.dumps(analysis, indent=2) + "\n")
    if out.resolve() == first_analysis(run).resolve():
        copy_first_report(run)
    return analysis | {"folder": out}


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
