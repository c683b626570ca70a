"""Pictures of particles, of maps and of their agreement, with the words that go with them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from nuvit_hf.cryoem.resolution import resolution_text
from nuvit_hf.cryoem.uneven_resolution import DirectionalFSC
from nuvit_hf.io import Particles
from nuvit_hf.io.tables import write_csv
from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD, HalfMapCurves
from nuvit_hf.report.page import plot_style
from nuvit_hf.report.plots import show_image


def show_projections(axes: list[Axes], density: NDArray[np.floating], mask: NDArray[np.floating] | None = None) -> None:
    """Draw a `[z, y, x]` map summed along each of its axes, and the outline of a mask."""
    for axis, (panel, name) in enumerate(zip(axes, "zyx", strict=True)):
        panel.imshow(density.sum(axis), cmap="gray", origin="lower")
        if mask is not None and mask.max(axis).min() < 0.5:
            panel.contour(mask.max(axis), [0.5], colors="C1", linewidths=0.8)
        panel.set_title(f"Along {name}")
        panel.set_axis_off()


def show_fsc(axes: Axes, curve: NDArray[np.floating], field_of_view_angstrom: float) -> None:
    """Draw a `(D // 2,)` half-map FSC against resolution."""
    axes.plot(curve)
    axes.axhline(HALF_MAP_THRESHOLD, color="gray", linestyle=":", linewidth=1)
    ticks = np.linspace(0, len(curve), 5)[1:]
    axes.set_xticks(ticks, [f"{field_of_view_angstrom / shell:.3g}" for shell in ticks])
    axes.set(xlabel="Resolution (Å)", ylabel="Half-map FSC", xlim=(0, len(curve)), ylim=(-0.1, 1.05))


def independence_text(results: Mapping[str, Any]) -> str:
    """Say how far the half maps are independent, given where the half sets and the selection came from."""
    band = results["latent_band_angstrom"]
    if not results["own_half_sets"]:
        halves = (
            "The half maps are not independent: the file has no half sets, so the particles were split here, after "
            "their poses were fitted. The resolution may be too good."
        )
    elif band:
        halves = "The half maps follow the file's own half sets."
    else:
        halves = "The half maps follow the file's own half sets, and are independent if the refinement kept them apart."
    if band:
        return (
            f"{halves} The particles were chosen with a model that saw both halves up to {band:.1f} Å. Within that "
            "band the halves are not independent, and the maps lean towards the chosen state. Only finer detail "
            "can confirm it."
        )
    return (
        f"{halves} If the particles were chosen by latents or by classification, the maps are biased, and the halves "
        "not independent, within the band that made the choice."
    )


@plot_style()
def write_fsc(folder: Path, curves: HalfMapCurves, cones: DirectionalFSC, results: Mapping[str, Any]) -> None:
    """Write fsc.png, fsc.svg, fsc.csv and directional_fsc.csv."""
    width, shells = results["box_size"] * results["pixel_size_angstrom"], np.arange(1, len(curves.masked))
    columns = {
        "frequency_per_angstrom": shells / width,
        "resolution_angstrom": width / shells,
        **{name: getattr(curves, name)[1:].numpy() for name in ("unmasked", "masked", "randomised", "corrected")},
    }
    write_csv(folder / "fsc.csv", pd.DataFrame(columns))
    names = ["x{:+.2f} y{:+.2f} z{:+.2f}".format(*direction) for direction in cones.directions.tolist()]
    by_direction = pd.DataFrame(cones.curves[:, 1:].T.numpy(), columns=names)
    write_csv(folder / "directional_fsc.csv", pd.DataFrame(columns).iloc[:, :2].join(by_direction))
    figure = Figure(figsize=(6.5, 4.2))
    axes = figure.subplots()
    show_fsc(axes, curves.corrected.numpy(), width)
    axes.lines[0].set(label="Masked and corrected", linewidth=2.2, zorder=3)
    axes.plot(curves.masked, "C1", linewidth=1, label="Masked")
    axes.plot(curves.unmasked, "C2", linewidth=1, label="Unmasked")
    ends = by_direction.min(axis=1), by_direction.max(axis=1)
    axes.fill_between(shells, *ends, color="C1", alpha=0.15, linewidth=0, label="Masked, by direction")
    random = shells[shells >= curves.first_random]
    if len(random):
        axes.plot(random, curves.randomised[random], "C3", linewidth=1, label="Masked, with random phases")
    if band := results["latent_band_angstrom"]:
        axes.axvspan(0, width / band, color="0.9", zorder=0, label="Biased by the selection")
    split = "" if results["own_half_sets"] else ", split after refinement"
    found = resolution_text(results["resolution_angstrom"], results["limited_by_box"])
    axes.set_title(f"{results['particles']:,} particles{split}\n{found}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    for suffix in ("png", "svg"):
        figure.savefig(folder / f"fsc.{suffix}", dpi=150)


class QuickMap(NamedTuple):
    """A `(D, D, D)` backprojection and its `(D // 2,)` half-map FSC."""

    density: NDArray[np.float32]
    curve: NDArray[np.float32]


def map_figure(density: NDArray[np.float32]) -> Figure:
    """Draw a `[z, y, x]` map."""
    figure = Figure(figsize=(9, 3.3))
    show_projections(list(figure.subplots(1, 3)), density)
    return figure


def _distributions(panel: SubFigure, particles: Particles) -> None:
    views, defocus = panel.subplots(1, 2)
    views.set(title="Views, in cells of equal area", xlabel="Rot (°)", ylabel="cos Tilt")
    defocus.set(title="Defocus", xlabel="µm", ylabel="Particles")
    if particles.rotations is not None:
        x, y, z = np.nan_to_num(particles.rotations[:, 2].T)
        rows = int(np.clip(np.sqrt(len(particles) / 40), 6, 30))
        cells = views.hist2d(np.degrees(np.arctan2(y, x)), z, (2 * rows, rows), range=[(-180, 180), (-1, 1)], vmin=0)
        panel.colorbar(cells[3], ax=views, label="Particles")
    if particles.defocus_u is not None:
        defocus.hist(particles.defocus_u[np.isfinite(particles.defocus_u)] / 1e4, 50)
    for axes, values in ((views, particles.rotations), (defocus, particles.defocus_u)):
        if values is None:
            axes.text(0.5, 0.5, "not given", ha="center", transform=axes.transAxes)


def particle_figure(particles: Particles, pictures: NDArray[np.float32] | None, quick_map: QuickMap | None) -> Figure:
    """Draw the distributions of view and defocus, with any `(N, 1, D, D)` sample images and any backprojection."""
    rows = 1 + (pictures is not None) + (quick_map is not None)
    figure = Figure(figsize=(11, 3 * rows))
    panels = list(figure.subfigures(rows, squeeze=False)[:, 0])
    if pictures is not None:
        panel = panels.pop(0)
        panel.suptitle("A sample of the particles, centred and blurred")
        for number, picture in enumerate(pictures, 1):
            show_image(panel.add_subplot(2, 8, number), picture)
    _distributions(panels[0], particles)
    if quick_map is not None:
        panels[1].suptitle("A quick backprojection. If poses, CTF and sign are right, the molecule is light on dark")
        *projections, curve = panels[1].subplots(1, 4)
        show_projections(projections, quick_map.density)
        show_fsc(curve, quick_map.curve, particles.width_angstrom)
    return figure
