"""The report of a reconstruction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from markupsafe import Markup

from nuvit_hf.cryoem.analysis.cluster_maps import BACKPROJECTED
from nuvit_hf.cryoem.analysis.explorer import explorer
from nuvit_hf.cryoem.analysis.findings import Analysis, StateResults
from nuvit_hf.cryoem.analysis.plots import Plot
from nuvit_hf.cryoem.analysis.wording import population_text, summary_lines
from nuvit_hf.cryoem.reconstruction.saved import OUTLIER_SCORE
from nuvit_hf.cryoem.resolution import reaches_nyquist, resolution_text
from nuvit_hf.report.page import Section, plot_style, provenance, render_page

_UNTESTED = (
    "These latents are untested: the run found no variability, so they may be nothing but noise. Every map is the "
    "consensus."
)


def _state_sections(
    states: StateResults, width_angstrom: float, results: Mapping[str, Any], plots: Mapping[str, Plot]
) -> list[Section]:
    counts = states.clusters[["cluster", "state", "particles"]].to_numpy()
    table = [["Cluster", "Particles", "Share"], *([x, f"{n:,}", f"{n / counts[:, 2].sum():.1%}"] for x, _, n in counts)]
    if len(populations := results.get("states", [])) > 1:
        named = [[state, population_text(populations[state - 1])] for state in counts[:, 1]]
        heads = ["State of its centre", "That state's population (95% interval)"]
        table = [row + more for row, more in zip(table, [heads, *named], strict=True)]
    own_maps = "For each cluster's own half maps, run nuvit analyze with --particles."
    if "resolution_angstrom" in states.clusters:
        found = states.clusters[["resolution_angstrom", "reaches_nyquist"]].to_numpy()
        cells = ["" if np.isnan(x) else f"{x:.1f} Å{' (Nyquist)' * bool(limited)}" for x, limited in found]
        table = [[*row, cell] for row, cell in zip(table, ["Resolution", *cells], strict=True)]
        own_maps = (
            f"The folder {BACKPROJECTED} has each cluster's half maps and sharpened map, from its images alone. The "
            f"model chose the particles by what it saw up to {results['band_resolution_angstrom']:.0f} Å, so within "
            "that band the halves are not independent. Only finer detail confirms a state."
        )
    shares = ", ".join(f"{share:.0%}" for share in states.space.explained[:3])
    place = np.unravel_index(states.variance.argmax(), states.variance.shape)[::-1]
    peak = "x, y, z = {:.0f}, {:.0f}, {:.0f} Å".format(*np.multiply(place, width_angstrom / len(states.variance)))
    texts = {
        "Principal components": f"The first hold {shares} of the variance of the latents, junk aside.",
        "UMAP": "Neighbours here are neighbours in the latents. Sizes of islands and of gaps mean little.",
        "Clusters": "A cluster holds the particles that most probably belong to it. A state's population "
        "allows for those that are uncertain, so it can differ from that count. "
        f"The pictures are the model's maps of the central particles, along z, y and x. {own_maps}",
        "Trajectories": "Each frame is the map of a real particle's latent, on a path through populated regions. "
        "The order is not one of time.",
        "Variance": "Where the particles' maps differ from each other, junk aside. To look closer at "
        "that part, make a focus mask with nuvit mask RUN --out focus.mrc, and give it to nuvit reconstruct as "
        f"--focus-mask. The variance is highest at {peak}, in the coordinates of variance.mrc.",
    }
    names = ("pca", "umap", "clusters", "trajectories", "variance")
    sections = [Section(*words, figure=plots[x].figure) for words, x in zip(texts.items(), names, strict=True)]
    sections[2] = sections[2]._replace(table=table)
    return sections


@plot_style()
def reconstruction_report(
    record: Mapping[str, Any], analysis: Mapping[str, Any], findings: Analysis, plots: Mapping[str, Plot]
) -> str:
    """Return the HTML for a finished run's `record`, and the record of an `analysis` of it."""
    results, source = record["results"], record["particle_file"]
    facts = [
        ["Particle file", source["name"]],
        ["Particles", f"{analysis['particles']:,} of its {source['rows']:,} rows"],
        ["Hand", "Flipped" if analysis["hand_flipped"] else "That of the poses"],
        ["B-factor", f"{analysis['b_factor']:g} Å²"],
    ]
    if group := analysis["symmetry"]:
        facts.append(["Symmetry", f"{group}. Each particle is a point, and in a cluster, once for each of its poses"])
    if "pose_error_degrees" in results:
        errors = "{pose_error_degrees:.1f}° about each axis, and {shift_error_angstrom:.1f} Å along each"
        facts.append(["Errors of the poses, at most", errors.format(**results)])
    untested = [_UNTESTED] * (findings.states is not None and not results["variability_found"])
    summary = Markup("</p><p>").join([*summary_lines(results, analysis["particles"]), *untested])
    junk = (
        "Junk is a class of particles that hold less of the molecule, and no density of their own in its place. "
        "Leave it out with nuvit select --no-junk. The match is the scale of the consensus in an image, and the "
        f"residual is what stays unexplained. By those two alone, {analysis['outliers']:,} particles have an outlier "
        f"score above {OUTLIER_SCORE:g} robust standard deviations."
    )
    ice = "In the file's order, and relative to all the data. Thick ice lowers the scale and raises the B-factor."
    worst = "Each has its index and score, and below it the consensus as its pose and CTF should show it."
    found = resolution_text(results["consensus_resolution_angstrom"], reaches_nyquist(record["consensus_fsc"]))
    consensus = (
        f"The particles that were kept, with the mask's outline. Inside the mask, and not corrected for it, the "
        f"resolution is {found}. The half maps are independent if the refinement kept the same half sets apart, and no "
        "latent chose the particles."
    )
    training = "The loss is counted from that of the consensus alone. Lower is better."
    sections = [
        Section("Result", summary, facts),
        Section("Explore untested latents" if untested else "Explore", explorer(findings)),
        *(_state_sections(findings.states, findings.field_of_view_angstrom, results, plots) if findings.states else []),
        Section("Junk", junk, figure=plots["outlier_scores"].figure),
        Section("The worst particles", worst, figure=plots["worst_particles"].figure),
        *([Section("Micrographs", ice, figure=plots["micrographs"].figure)] if "micrographs" in plots else []),
        Section("Consensus", consensus, figure=plots["consensus"].figure),
        Section("Training curves", training, figure=plots["training"].figure),
    ]
    return render_page(f"NUViT reconstruction: {analysis['run']}", sections + provenance(record))
