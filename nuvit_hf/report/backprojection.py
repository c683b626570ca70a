"""What a backprojection's half maps show, in words and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from nuvit_hf.io.csv_tables import write_csv
from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD, HalfMapCurves
from nuvit_hf.report.maps import show_fsc
from nuvit_hf.report.page import plot_style


def resolution_text(results: Mapping[str, Any]) -> str:
    """State the resolution, or that the box or the lack of any signal sets it."""
    value = results["resolution_angstrom"]
    if results["limited_by_box"]:
        return f"{value:.2f} Å or better: the FSC stays above {HALF_MAP_THRESHOLD} to the last shell"
    return f"{value:.2f} Å at FSC {HALF_MAP_THRESHOLD}"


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
def write_fsc(folder: Path, curves: HalfMapCurves, results: Mapping[str, Any]) -> None:
    """Write fsc.png, fsc.svg and fsc.csv."""
    width, shells = results["box_size"] * results["pixel_size_angstrom"], np.arange(1, len(curves.masked))
    columns = {
        "frequency_per_angstrom": shells / width,
        "resolution_angstrom": width / shells,
        **{name: getattr(curves, name)[1:].numpy() for name in ("unmasked", "masked", "randomised", "corrected")},
    }
    write_csv(folder / "fsc.csv", pd.DataFrame(columns))
    figure = Figure(figsize=(6.5, 4.2))
    axes = figure.subplots()
    show_fsc(axes, curves.corrected.numpy(), width)
    axes.lines[0].set(label="Masked and corrected", linewidth=2.2, zorder=3)
    axes.plot(curves.masked, "C1", linewidth=1, label="Masked")
    axes.plot(curves.unmasked, "C2", linewidth=1, label="Unmasked")
    random = shells[shells >= curves.first_random]
    if len(random):
        axes.plot(random, curves.randomised[random], "C3", linewidth=1, label="Masked, with random phases")
    if band := results["latent_band_angstrom"]:
        axes.axvspan(0, width / band, color="0.9", zorder=0, label="Biased by the selection")
    split = "" if results["own_half_sets"] else ", split after refinement"
    axes.set_title(f"{results['particles']:,} particles{split}\n{resolution_text(results)}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    for suffix in ("png", "svg"):
        figure.savefig(folder / f"fsc.{suffix}", dpi=150)
