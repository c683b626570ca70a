"""The pictures that `nuvit inspect` draws."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from numpy.typing import NDArray

from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import PLANES
from nuvit_hf.models.pattern_views import Views
from nuvit_hf.report.plots import show_image, show_spectrum

_EDGES = ("front up, patient's right on the left", "head up, patient's right on the left", "head up, front on the left")
_MOST_POINTS = 200_000


@dataclass
class Findings:
    """`problems` would give a wrong result or none. `notes` limit what the file can be used for."""

    facts: dict[str, str]
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def image_figure(image: NDArray[np.float32]) -> Figure:
    """Draw a `(C, H, W)` image and its spectrum."""
    figure = Figure(figsize=(9, 4.2))
    left, right = figure.subplots(1, 2)
    show_image(left, image)
    show_spectrum(right, image, "Log amplitude")
    return figure


def scan_figure(scan: Scan) -> Figure:
    """Draw the middle slice across each axis, to scale. A scan with no geometry shows its stored slices alone."""
    across = [axis for axis in range(3) if 1 not in np.delete(scan.voxels.shape, axis)] if scan.spacing_mm else [0]
    figure = Figure(figsize=(4 * len(across), 4.3))
    for axis, axes in zip(across, figure.subplots(1, len(across), squeeze=False)[0], strict=True):
        image = scan.voxels.take(scan.voxels.shape[axis] // 2, axis)
        show_image(axes, image[None, :: -1 if axis else 1])
        if scan.spacing_mm:
            axes.set(title=f"{PLANES[axis].capitalize()}: {_EDGES[axis]}")
            axes.set_aspect(np.divide(*np.delete(scan.spacing_mm, axis)))
    return figure


def kspace_figure(kspace: KSpace, image: NDArray[np.float32], method: str) -> Figure:
    """Draw one slice's samples, coloured by their amplitude over all coils, beside its `(H, W)` reconstruction."""
    figure = Figure(figsize=(10, 4.8))
    left, right = figure.subplots(1, 2)
    amplitude = np.linalg.norm(kspace.values[0].astype(np.complex128), axis=0)
    logarithm = np.ma.log10(amplitude)
    logarithm = logarithm.clip(min=np.percentile(logarithm.compressed(), 2))
    if kspace.trajectory is None:
        left.imshow(logarithm, cmap="magma", extent=(-1, 1, 1, -1), interpolation="antialiased")
    else:
        step = math.ceil(len(amplitude) / _MOST_POINTS)
        ky, kx = kspace.trajectory[::step].T / math.pi
        left.scatter(kx, ky, c=logarithm[::step], s=2, cmap="magma", linewidths=0, rasterized=True)
    left.set(title="Sampling, and log amplitude (white is not measured)", xlim=(-1, 1), ylim=(1, -1), aspect=1)
    left.set(xlabel="kx / Nyquist", ylabel="ky / Nyquist")
    show_image(right, image[None])
    right.set_title(f"{method} reconstruction, root sum of squares")
    return figure


def pattern_figure(counts: NDArray[Any], measured: NDArray[np.bool_], views: Views, radius: float) -> Figure:
    """Draw `(H, W)` counts with their missing pixels and their centre, beside their polar view of `radius` pixels."""
    figure = Figure(figsize=(11, 5))
    left, right = figure.subplots(1, 2)
    colours, centre = colormaps["magma"].with_extremes(bad="c"), views.centres[0].tolist()
    values = np.ma.masked_array(np.where(measured, counts, 0).astype(np.float32), ~measured)
    left.imshow(np.log1p(values / (np.ma.median(values) or values.mean() or 1)), cmap=colours)
    left.plot(*centre, "+", color="lime", markersize=14, scalex=False, scaley=False)
    left.add_artist(Circle((centre[0], centre[1]), radius, fill=False, color="lime", linewidth=0.7))
    left.set(title="Log counts, the centre, and missing pixels in cyan", xlabel="X (pixels)", ylabel="Y (pixels)")
    view = np.ma.masked_array(views.values[0].numpy(), ~views.measured[0].numpy())
    right.imshow(view, cmap=colours, aspect="auto", origin="lower", extent=(0, 360, 0, radius), interpolation="nearest")
    right.set(
        title="The polar view: rings should be level", xlabel="Degrees clockwise from up", ylabel="Radius (pixels)"
    )
    return figure
