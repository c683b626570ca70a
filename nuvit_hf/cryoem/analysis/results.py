"""The tables and maps that an analysis leaves in its folder."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.analysis.chimerax import chimerax_script
from nuvit_hf.cryoem.analysis.findings import Analysis, StateResults
from nuvit_hf.cryoem.analysis.latent_space import LatentSpace
from nuvit_hf.cryoem.analysis.maps import StyledMaps, write_numbered
from nuvit_hf.cryoem.masks import contour_level
from nuvit_hf.cryoem.reconstruction.saved import INDICES, JUNK_FILE, OUTLIER_SCORE, ParticleResults
from nuvit_hf.io.maps import read_map, write_map
from nuvit_hf.io.tables import write_csv
from nuvit_hf.train.rows import sample_rows

_VARIANCE_SAMPLE = 50_000


def _numbered(stem: str, values: NDArray[np.float32]) -> dict[str, NDArray[np.float32]]:
    return {f"{stem}{number}": column for number, column in enumerate(values.T, 1)}


def with_coordinates(table: pd.DataFrame, space: LatentSpace | None) -> pd.DataFrame:
    if space is None:
        return table.assign(cluster=table["state"].clip(upper=1))
    return table.assign(cluster=space.clusters, **_numbered("pc", space.pca), **_numbered("umap", space.umap))


def write_tables(folder: Path, table: pd.DataFrame, space: LatentSpace | None) -> None:
    write_csv(folder / "particles.csv", table)
    arrays = {INDICES: "index", "clusters.npy": "cluster", "outlier_scores.npy": "outlier_score"}
    for name, column in (arrays | {JUNK_FILE: "junk_probability"}).items():
        np.save(folder / name, table[column])
    if space:
        np.save(folder / "pca.npy", space.pca)
        np.save(folder / "umap.npy", space.umap)


def write_maps(
    folder: Path,
    particles: ParticleResults,
    good: NDArray[np.bool_],
    space: LatentSpace | None,
    maps: StyledMaps,
    frame_box: int,
    mask: Path,
) -> Analysis:
    """Write every map, and the script that opens them."""
    consensus, states = maps.consensus(), None
    write_map(folder / "consensus.mrc", consensus.numpy(force=True), maps.pixel_size)
    level = contour_level(consensus)
    script = chimerax_script(level, None, [])
    if space:
        latents = particles.latents
        variance = maps.variance(torch.tensor(latents[sample_rows(np.flatnonzero(good), _VARIANCE_SAMPLE)]))
        write_map(folder / "variance.mrc", variance.numpy(force=True), maps.pixel_size)
        views = {"clusters": _write_series(folder / "clusters", "cluster", 1, latents[space.centres], maps)}
        for name, positions in space.trajectories.items():
            place, small = f"trajectories/{name}", replace(maps, box_size=min(frame_box, maps.box_size))
            views[place] = _write_series(folder / place, "frame", 0, latents[positions], small)
        script = chimerax_script(level, contour_level(variance), list(views))
        states = StateResults(space, *_state_tables(particles, space), views, variance.numpy(force=True))
    (folder / "view.cxc").write_text(script)
    outline = maps.place(torch.tensor(read_map(mask).density)).numpy(force=True)
    return Analysis(
        particles, states, consensus.numpy(force=True), outline, maps.preview(), level, maps.field_of_view_angstrom
    )


def _write_series(
    folder: Path, stem: str, first: int, latents: NDArray[np.float32], maps: StyledMaps
) -> NDArray[np.float32]:
    """Write `(n, L)` latents and their maps, numbered from `first`. Return their `(n, 3, D, D)` projections."""
    # Made in advance: small arrays that stay between the freed maps would keep their memory from being used again.
    views = np.empty((len(latents), 3, maps.box_size, maps.box_size), np.float32)

    def densities() -> Iterator[torch.Tensor]:
        for own, latent in zip(views, latents, strict=True):
            density = maps.state(torch.tensor(latent))
            own[:] = [density.sum(axis).numpy(force=True) for axis in range(3)]
            yield density

    write_numbered(densities(), range(first, first + len(latents)), folder, stem, maps.pixel_size)
    np.save(folder / "z.npy", latents)
    return views


def _state_tables(particles: ParticleResults, space: LatentSpace) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each cluster and one for each frame, with the particle whose latent gives its map."""

    def described(positions: NDArray[np.int64]) -> pd.DataFrame:
        rows = particles.table.iloc[positions].filter(regex=r"^(cluster|state|index|pc\d+|umap\d)$")
        return rows.assign(**_numbered("z", particles.latents[positions])).reset_index(drop=True)

    is_outlier = particles.table["outlier_score"] > OUTLIER_SCORE
    sizes, outliers = (np.bincount(space.clusters, weights)[1:].astype(int) for weights in (None, is_outlier))
    clusters = described(space.centres).assign(cluster=np.arange(len(sizes)) + 1, particles=sizes, outliers=outliers)
    first = ["cluster", "particles", "outliers"]
    frames = pd.concat({x: described(rows) for x, rows in space.trajectories.items()}, names=["trajectory", "frame"])
    return clusters.set_index(first).reset_index(), frames.reset_index()
