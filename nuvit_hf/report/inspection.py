"""The pictures that `nuvit inspect` draws."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

from nuvit_hf.io import Particles
from nuvit_hf.report.maps import show_fsc, show_projections
from nuvit_hf.report.plots import show_image, show_spectrum


class QuickMap(NamedTuple):
    """A `(D, D, D)` backprojection and its `(D // 2,)` half-map FSC."""

    density: NDArray[np.float32]
    curve: NDArray[np.float32]


def image_figure(image: NDArray[np.float32]) -> Figure:
    """Draw a `(C, H, W)` image and its spectrum."""
    figure = Figure(figsize=(9, 4.2))
    left, right = figure.subplots(1, 2)
    show_image(left, image)
    show_spectrum(right, image, "Log amplitude")
    return figure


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
        show_fsc(curve, quick_map.curve, particles.field_of_view_angstrom or np.nan)
    return figure
