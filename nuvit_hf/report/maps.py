"""Pictures of maps and of their agreement."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD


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
