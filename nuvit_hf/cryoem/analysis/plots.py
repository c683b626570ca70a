"""An analysis's plots, each with the table that it shows."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from numpy.typing import NDArray

from nuvit_hf.cryoem.analysis.findings import LABELS, Analysis, StateResults
from nuvit_hf.cryoem.figures import show_fsc, show_projections
from nuvit_hf.cryoem.reconstruction.saved import JUNK, ParticleResults
from nuvit_hf.io.tables import write_csv
from nuvit_hf.report.page import plot_style
from nuvit_hf.report.plots import training_curves
from nuvit_hf.train.rows import sample_rows

PALETTE = [to_hex(matplotlib.colormaps["tab20"](x)) for x in (*range(0, 20, 2), *range(1, 20, 2))]
JUNK_COLOUR = "#c8c8c8"
MOST_NUMBERED = 40  # the numbers of more clusters would hide the particles
_DRAWN, _COLUMNS, _MOST_MAPS, _MOST_NAMED = 20_000, 12, 24, 6
_SVG: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "nuvit"}  # editable text, and the same file each time


class Plot(NamedTuple):
    """A figure and its data."""

    figure: Figure
    table: pd.DataFrame


@plot_style()
def analysis_plots(record: Mapping[str, Any], findings: Analysis) -> dict[str, Plot]:
    """Return the plots by name."""
    plots = {
        "outlier_scores": _outlier_scores(findings.particles.table),
        "worst_particles": _worst_particles(findings.particles),
        "consensus": _consensus(findings, np.array(record["consensus_fsc"])),
        "training": _training(record["history"]),
    }
    if "micrograph" in findings.particles.table:
        plots["micrographs"] = _micrographs(findings.particles.table)
    if states := findings.states:
        plots |= {
            "pca": _pca(findings.particles.table, states),
            "umap": _umap(findings.particles.table, states),
            "explained_variance": _explained_variance(states.space.explained),
            "clusters": _clusters(states),
            "trajectories": _trajectories(states),
            "variance": _variance(states.variance),
        }
    return plots


@plot_style()
def save_plots(plots: Mapping[str, Plot], folder: Path) -> None:
    """Write NAME.svg and NAME.csv for each plot into a new folder."""
    folder.mkdir()
    for name, (figure, table) in plots.items():
        with matplotlib.rc_context(_SVG):
            figure.savefig(folder / f"{name}.svg", dpi=200, metadata={"Date": None})
        figure.set_layout_engine("none")  # it is laid out now, which takes longer than drawing it again
        write_csv(folder / f"{name}.csv", table)


def _colours(clusters: pd.Series) -> NDArray[Any]:
    places = np.where(clusters > 0, (clusters - 1) % len(PALETTE), -1)
    return matplotlib.colors.to_rgba_array([*PALETTE, JUNK_COLOUR])[places]


def _scatter(axes: Axes, table: pd.DataFrame, x: str, y: str) -> None:
    drawn = table.iloc[sample_rows(np.arange(len(table)), _DRAWN)]
    size = np.clip(3e4 / len(drawn), 1.5, 12)
    axes.scatter(drawn[x], drawn[y], size, _colours(drawn["cluster"]), alpha=0.6, linewidths=0, rasterized=True)
    axes.set(xlabel=LABELS[x], ylabel=LABELS[y])


def _latent_panel(axes: Axes, table: pd.DataFrame, states: StateResults, x: str, y: str) -> None:
    _scatter(axes, table, x, y)
    if len(states.space.centres) > MOST_NUMBERED:
        return
    for number, point in enumerate(table[[x, y]].iloc[states.space.centres].to_numpy(), 1):
        circle = {"boxstyle": "circle,pad=0.2", "fc": "white", "lw": 0.6}
        axes.annotate(str(number), point, ha="center", va="center", fontsize=8, bbox=circle)


def _histogram(axes: Axes, table: pd.DataFrame, x: str, clusters: pd.Series, name: Callable[[int], str]) -> None:
    """Draw a column's counts on a log scale, on which a rare state shows, with an outline for each cluster."""
    edges = np.histogram_bin_edges(table[x].clip(*np.quantile(table[x], [0.0005, 0.9995])), 70)
    for number, values in table[x].groupby(clusters):
        colour = _colours(pd.Series([number]))[0]
        axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=colour, alpha=0.7, label=name(number))
    axes.set(xlabel=LABELS[x], ylabel="Particles", yscale="log", ylim=(0.5, None))
    axes.yaxis.set(major_formatter="{x:,.0f}", minor_formatter=NullFormatter())
    if clusters.nunique() <= _MOST_NAMED:
        axes.legend(frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))


def _pca(table: pd.DataFrame, states: StateResults) -> Plot:
    if not (others := [name for name in ("pc2", "pc3") if name in table]):
        figure = Figure(figsize=(6, 3.2))
        _histogram(figure.subplots(), table[table["cluster"] > 0], "pc1", table["cluster"], "Cluster {}".format)
        return Plot(figure, table[["index", "cluster", "pc1"]])
    figure = Figure(figsize=(4.5 * len(others), 4))
    for axes, other in zip(figure.subplots(1, len(others), squeeze=False)[0], others, strict=True):
        _latent_panel(axes, table, states, "pc1", other)
    for style, (name, positions) in zip(("k-", "k--", "k:"), states.space.trajectories.items(), strict=False):
        figure.axes[0].plot(*table[["pc1", others[0]]].iloc[positions].to_numpy().T, style, linewidth=0.9, label=name)
    figure.legend(loc="outside upper left", ncols=3, frameon=False, title="Trajectories", alignment="left")
    return Plot(figure, table[["index", "cluster", "pc1", *others]])


def _umap(table: pd.DataFrame, states: StateResults) -> Plot:
    figure = Figure(figsize=(4.5, 4))
    _latent_panel(figure.subplots(), table, states, "umap1", "umap2")
    return Plot(figure, table[["index", "cluster", "umap1", "umap2"]])


def _explained_variance(shares: NDArray[np.floating]) -> Plot:
    table, figure = pd.DataFrame({"pc": np.arange(len(shares)) + 1, "share": shares}), Figure(figsize=(4.5, 2.2))
    axes = figure.subplots(subplot_kw={"xlabel": "PC", "ylabel": "Share of the variance", "xticks": table["pc"]})
    axes.bar(table["pc"], shares)
    return Plot(figure, table)


def _tiles(axes: Axes, tiles: NDArray[Any], top: float, captions: list[str]) -> None:
    """Draw `(rows, columns, d, d)` images as one, on one gray scale, with a caption over each of the first columns."""
    size = tiles.shape[-1]
    image = np.pad(tiles[:, :, ::-1].astype(float), [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    axes.imshow(np.hstack(tuple(np.hstack(tuple(image)))), cmap="gray", vmin=0, vmax=top, interpolation="antialiased")
    axes.set_xticks(np.arange(len(captions)) * (size + 1) + size / 2, captions, fontsize=8)
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelleft=False)
    axes.spines[:].set_visible(False)


def _trimmed(views: NDArray[np.float32]) -> NDArray[np.float32]:
    """Cut the empty margin from `(n, 3, d, d)` projections."""
    bright = (np.abs(views) >= 0.1 * np.abs(views).max()).any((0, 1))
    first, *_, last = np.flatnonzero(bright.any(0) | bright.any(1)).repeat(2)
    return views[..., first : last + 1, first : last + 1]


def _clusters(states: StateResults) -> Plot:
    table = states.clusters
    shown = np.sort(np.argsort(-table["particles"].to_numpy())[:_MOST_MAPS])
    views = _trimmed(states.projections["clusters"][shown])
    height = 3 * min(9 / len(views), 1.2)
    figure = Figure(figsize=(9, 2.2 + height))
    bars, maps = figure.subplots(2, height_ratios=(1.5, height))
    bars.bar(table["cluster"], table["particles"], color=_colours(table["cluster"]))
    bars.bar(table["cluster"], table["outliers"], fill=False, hatch="////", linewidth=0, label="Outliers")
    bars.set(xlabel="Cluster", ylabel="Particles", xticks=table["cluster"][:: len(table) // 30 + 1])
    bars.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.95))
    _tiles(maps, views.swapaxes(0, 1), float(views.max()), [str(number + 1) for number in shown])
    return Plot(figure, table)


def _trajectories(states: StateResults) -> Plot:
    names = list(states.space.trajectories)
    series = [states.projections[f"trajectories/{name}"] for name in names]
    shown = np.unique(np.linspace(0, len(series[0]) - 1, _COLUMNS).round().astype(int))
    views = _trimmed(np.concatenate([frames[shown] for frames in series]))
    figure = Figure(figsize=(9, (min(9 / len(shown), 1.2) + 0.25) * len(names)))
    rows = figure.subplots(len(names), squeeze=False)[:, 0]
    for axes, name, frames in zip(rows, names, np.split(views, len(names)), strict=True):
        _tiles(axes, frames[None, :, frames.var(0).sum((1, 2)).argmax()], float(views.max()), list(map(str, shown)))
        axes.set_ylabel(name)
    return Plot(figure, states.frames)


def _variance(variance: NDArray[np.float32]) -> Plot:
    figure = Figure(figsize=(7.5, 2.7))
    show_projections(list(figure.subplots(1, 3)), variance)
    row, column = np.indices(variance.shape[1:]).reshape(2, -1)
    sums = {f"along_{name}": variance.sum(axis).ravel() for axis, name in enumerate("zyx")}
    return Plot(figure, pd.DataFrame({"row": row, "column": column, **sums}))


def _outlier_scores(table: pd.DataFrame) -> Plot:
    figure, is_kept = Figure(figsize=(9, 3.2)), (table["junk_probability"] <= JUNK).astype(int)
    histogram, parts = figure.subplots(1, 2)
    _histogram(histogram, table, "match", is_kept, ("Junk", "Kept").__getitem__)
    _scatter(parts, table.assign(cluster=is_kept), "match", "residual")
    return Plot(figure, table[["index", "match", "residual", "outlier_score", "junk_probability"]])


def _micrographs(table: pd.DataFrame) -> Plot:
    columns = ["micrograph_scale", "micrograph_b_factor", "micrograph_noise", "junk_probability"]
    grouped = table.groupby("micrograph", observed=True, sort=False)
    means, figure = grouped[columns].mean().assign(particles=grouped.size()).reset_index(), Figure(figsize=(9, 2.4))
    titles = ("Scale", "B-factor (Å²)", "Noise level", "Share of junk")
    for axes, column, title in zip(figure.subplots(1, 4), columns, titles, strict=True):
        axes.plot(means.index + 1, means[column], ".", markersize=np.clip(600 / len(means), 1, 6), rasterized=True)
        axes.set(xlabel="Micrograph", title=title)
    return Plot(figure, means)


def _worst_particles(particles: ParticleResults) -> Plot:
    positions, images, expected = particles.thumbnails
    table = particles.table.iloc[positions[: len(expected)]]
    starts = range(0, len(expected), _COLUMNS)
    figure = Figure(figsize=(9, 1.85 * len(starts)))
    captions = [f"{index}\n{score:.1f}" for index, score in zip(table["index"], table["outlier_score"], strict=True)]
    for axes, start in zip(figure.subplots(len(starts), squeeze=False)[:, 0], starts, strict=True):
        part = slice(start, min(start + _COLUMNS, len(expected)))
        _tiles(axes, np.stack([images[part], expected[part]]), 255, captions[part])
        axes.set_ylabel("Expected   Image", fontsize=8)
    return Plot(figure, table[["index", "stack", "image_number", "match", "residual", "outlier_score"]])


def _consensus(findings: Analysis, curve: NDArray[np.floating]) -> Plot:
    figure = Figure(figsize=(9, 2.4))
    *projections, agreement = figure.subplots(1, 4)
    show_projections(projections, findings.consensus, findings.mask)
    show_fsc(agreement, curve, findings.field_of_view_angstrom)
    frequencies = np.arange(len(curve)) / findings.field_of_view_angstrom
    return Plot(figure, pd.DataFrame({"frequency_per_angstrom": frequencies, "fsc": curve}))


def _training(history: list[dict[str, float]]) -> Plot:
    figure, log = (
        training_curves(history),
        pd.DataFrame(history).reindex(columns=["step", "epoch", "loss", "eval_loss"]),
    )
    table = log.groupby("step", as_index=False).first().rename(columns={"eval_loss": "validation_loss"})
    later = table.loc[table["step"] >= table["step"].max() / 10, ["loss", "validation_loss"]].to_numpy()
    low, high = np.nanmin(later), np.nanmax(later)  # the first steps' loss would flatten all the rest
    figure.axes[0].set_ylim(low - 0.1 * (high - low) - 0.01, high + 0.5 * (high - low) + 0.01)
    return Plot(figure, table)
