"""Pictures of what drove a prediction, and a class."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from nuvit_hf.classify.attribution import Attribution, on_detector
from nuvit_hf.report.plots import show_image

MOST_MAPS = 20  # with more classes, each gets a row of one chart


def _show_signed(axes: Axes, values: NDArray[np.floating], reach: float | None = None) -> None:
    top = float(np.quantile(np.abs(values), 0.999)) or 1
    extent = None if reach is None else (-reach, reach, reach, -reach)
    axes.imshow(values, cmap="RdBu_r", vmin=-top, vmax=top, extent=extent, interpolation="nearest")


def _show_map(axes: Axes, found: Attribution) -> None:
    smooth = gaussian_filter(found.polar, (0, 0.7), mode="wrap")
    _show_signed(axes, on_detector(smooth), found.radii[-1] + found.radii[0])


def _axis_name(found: Attribution) -> str:
    return f"Frequency ({found.unit})" if found.unit.startswith("cycles") else f"Radius ({found.unit})"


def attribution_figure(found: Attribution, title: str) -> Figure:
    """Draw the input, its pixels' contributions, the polar map, and that map's radial profile."""
    figure = Figure(figsize=(13, 3.7))
    figure.set_layout_engine("none")  # laying it out would take as long as all the rest
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.14, "top": 0.84, "wspace": 0.28}
    image, local, polar, profile = figure.subplots(1, 4, gridspec_kw=margins)
    show_image(image, found.image[None])
    _show_signed(local, gaussian_filter(found.local, len(found.local) / 64))
    _show_map(polar, found)
    image.set_title("What the model sees")
    local.set(title="Where, in that", xticks=(), yticks=())
    polar.set(title="At which frequencies", xlabel=found.unit)
    profile.bar(found.radii, found.profile, 2 * found.radii[0], color=np.where(found.profile > 0, "C3", "C0"))
    profile.set(title="By shell", xlabel=_axis_name(found), ylabel="Contribution to the logit")
    figure.suptitle(f"{title}. Red speaks for that class, and blue against it.")
    return figure


def classes_figure(found: Mapping[str, Attribution]) -> Figure:
    """Draw each class's mean polar map, and a chart with a row for each class's radial profile."""
    first, columns = next(iter(found.values())), 5
    rows = math.ceil(len(found) / columns) if len(found) <= MOST_MAPS else 0
    heights = [1.9 * rows or 0.01, min(1 + 0.17 * len(found), 9)]
    figure = Figure(figsize=(9, sum(heights)))
    above, below = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
    for number, (name, own) in enumerate(found.items() if rows else (), 1):
        axes = above.add_subplot(rows, min(columns, len(found)), number)
        _show_map(axes, own)
        axes.set_title(name, fontsize=8)
        axes.set_axis_off()
    profiles = np.stack([own.profile / (np.abs(own.profile).max() or 1) for own in found.values()])
    axes, extent = below.subplots(), (0, first.radii[-1] + first.radii[0], len(found) - 0.5, -0.5)
    axes.imshow(profiles, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
    axes.set_yticks(range(len(found)), list(found), fontsize=min(8, 500 / len(found)))
    axes.set_xlabel(_axis_name(first))
    return figure
