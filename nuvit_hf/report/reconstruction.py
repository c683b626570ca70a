"""The report of a reconstruction."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nuvit_hf.report.maps import show_fsc, show_projections
from nuvit_hf.report.page import Section, plot_style, provenance, render_page
from nuvit_hf.report.plots import training_curves


class Findings(NamedTuple):
    """What the report draws.

    Attributes:
        latents, states: `(N, L)` of the particles, and `(S, L)` of the states whose maps were written.
        views: `(S, 3, D, D)` those maps summed along z, y and x.
        consensus, mask: `(D, D, D)`.
        curve: `(D // 2,)` the masked FSC of the consensus's half maps.
    """

    latents: NDArray[np.float32]
    states: NDArray[np.float32]
    views: NDArray[np.float32]
    consensus: NDArray[np.float32]
    mask: NDArray[np.float32]
    curve: NDArray[np.float32]
    field_of_view_angstrom: float


def verdict_text(results: dict[str, Any]) -> str:
    """Put the test of variability into words."""
    evidence = (
        f"The evidence, on Fourier pixels that the encoder did not see, is {results['evidence_standard_errors']:.1f} "
        f"standard errors; {results['evidence_needed']:g} are needed."
    )
    if not results["variability_found"]:
        return (
            f"No variability was found down to {results['band_resolution_angstrom']:.0f} Å, in a test on "
            f"{results['held_out_particles']:,} particles. {evidence} Every latent gives the consensus map. Finer "
            "changes may show with a larger model.image_size or a --focus-mask."
        )
    return (
        f"The molecule varies. {evidence} The maps keep the {results['changes_kept']} of {results['changes_tested']} "
        f"changes that passed, worth {results['held_out_nats_per_particle']:.2f} nats a particle."
    )


def _latent_figure(latents: NDArray[np.float32], states: NDArray[np.float32]) -> Figure:
    pairs = [(0, second) for second in range(1, min(latents.shape[1], 3))]
    figure = Figure(figsize=(4.5 * max(len(pairs), 1), 4))
    if not pairs:
        axes = figure.subplots()
        axes.hist(latents[:, 0], 80)
        axes.set(xlabel="Latent axis 1", ylabel="Particles")
        places = [[(x, 0) for x in states[:, 0]]]
    else:
        for axes, (x, y) in zip(figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True):
            axes.hexbin(latents[:, x], latents[:, y], gridsize=60, cmap="Blues", mincnt=1, bins="log", linewidths=0)
            axes.set(xlabel=f"Latent axis {x + 1}", ylabel=f"Latent axis {y + 1}")
        places = [[(state[x], state[y]) for state in states] for x, y in pairs]
    for axes, points in zip(figure.axes, places, strict=True):
        for number, point in enumerate(points):
            axes.annotate(str(number), point, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "white"})
    return figure


def _states_figure(views: NDArray[np.float32]) -> Figure:
    figure = Figure(figsize=(10, 3.4))
    bright = (views > 0.1 * views.max()).any((0, 1))
    occupied = np.flatnonzero(bright.any(0) | bright.any(1))
    inside = slice(occupied[0], occupied[-1] + 1)
    for (direction, state), axes in np.ndenumerate(figure.subplots(3, len(views), squeeze=False)):
        axes.imshow(views[state, direction, inside, inside], cmap="gray", vmin=0, vmax=views.max(), origin="lower")
        axes.set_axis_off()
        if direction == 0:
            axes.set_title(str(state))
    return figure


def _consensus_figure(findings: Findings) -> Figure:
    figure = Figure(figsize=(10, 2.6))
    *projections, curve = figure.subplots(1, 4)
    show_projections(projections, findings.consensus, findings.mask)
    show_fsc(curve, findings.curve, findings.field_of_view_angstrom)
    return figure


@plot_style()
def reconstruction_report(name: str, record: dict[str, Any], findings: Findings) -> str:
    """Return the HTML for a finished run."""
    results = record["results"]
    sections = [Section("Result", verdict_text(results))]
    if results["variability_found"]:
        text = "Each particle's latent. The numbers mark the states whose maps are in the folder states."
        sections.append(Section("Latents", text, figure=_latent_figure(findings.latents, findings.states)))
        sections.append(Section("States", "Each map along z, y and x.", figure=_states_figure(findings.views)))
    text = (
        f"All {record['data']['count']:,} particles, with the mask's outline. Inside the mask, the half maps agree to "
        f"{results['consensus_resolution_angstrom']:.1f} Å (FSC 0.143, not corrected for the mask)."
    )
    sections.append(Section("Consensus", text, figure=_consensus_figure(findings)))
    text = "In nats per particle, counted from the consensus alone. Lower is better."
    sections.append(Section("Training curves", text, figure=training_curves(record["history"])))
    return render_page(f"NUViT reconstruction: {name}", sections + provenance(record))
