"""The report of a reconstruction."""

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from nuvit_hf.cryoem.analysis.explorer import explorer
from nuvit_hf.cryoem.analysis.findings import Analysis, StateResults
from nuvit_hf.cryoem.analysis.plots import Plot
from nuvit_hf.cryoem.reconstruction.outliers import OUTLIER_SCORE
from nuvit_hf.cryoem.resolution import reaches_nyquist, resolution_text
from nuvit_hf.report.page import Section, plot_style, provenance, render_page

_CONVERGENCE = {
    "converged": "Training converged: in its second half the validation loss moved by {gain}, within the {allowed}.",
    "improving": "Training has not converged: in its second half the validation loss still fell by {gain}, over the "
    "{allowed}. Raise training.epochs in a recipe.",
    "overfitting": "Training has not converged: in its second half the validation loss rose from its best by more "
    "than the {allowed}. Lower training.epochs or training.learning_rate in a recipe, or give more particles.",
    "too_short": "Training was too short to tell whether it converged. Raise training.epochs in a recipe.",
}


def verdict_text(results: Mapping[str, Any]) -> str:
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


def convergence_text(results: Mapping[str, Any]) -> str:
    """Put the state of training into words."""
    gain, allowed = abs(results["late_gain_nats"]), results["late_gain_allowed_nats"]
    return _CONVERGENCE[results["convergence"]].format(
        gain=f"{gain:.2f} nats a particle", allowed=f"{allowed:.2f} allowed for a loss that has stopped falling"
    )


def outlier_text(analysis: Mapping[str, Any]) -> str:
    """Put the number of outliers into words."""
    outliers, count = analysis["outliers"], analysis["particles"]
    return (
        f"{outliers:,} of {count:,} particles ({outliers / count:.1%}) have an outlier score above {OUTLIER_SCORE:g}."
    )


def _state_sections(states: StateResults, plots: Mapping[str, Plot]) -> list[Section]:
    counts = states.clusters[["cluster", "particles", "outliers"]].to_numpy()
    rows = [[number, f"{n:,}", f"{n / counts[:, 1].sum():.1%}", f"{bad:,}"] for number, n, bad in counts]
    shares = ", ".join(f"{share:.0%}" for share in states.space.explained[:3])
    texts = {
        "Principal components": f"The first hold {shares} of the variance of the latents, outliers aside.",
        "UMAP": "Neighbours here are neighbours in the latents. Sizes of islands and of gaps mean little.",
        "Clusters": "k-means cuts a continuous motion into clusters too, so a cluster need not be a distinct state. "
        "Each map is that of the cluster's central particle, along z, y and x. The state maps are not independent "
        "of each other and have no half maps: check a state with nuvit backproject.",
        "Trajectories": "Each frame is the map of a real particle's latent, on a path through populated regions. "
        "The order is not one of time.",
        "Variance": "Where the particles' maps differ from each other, outliers aside.",
    }
    names = ("pca", "umap", "clusters", "trajectories", "variance")
    sections = [Section(*words, figure=plots[x].figure) for words, x in zip(texts.items(), names, strict=True)]
    sections[2] = sections[2]._replace(table=[["Cluster", "Particles", "Share", "Outliers"], *rows])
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
    summary = Markup("</p><p>").join([verdict_text(results), convergence_text(results), outlier_text(analysis)])
    junk = (
        f"{outlier_text(analysis)} The score says, in robust standard deviations, how poorly an image matches the "
        "consensus or how much of it is left unexplained, whichever is worse. A real state that is very unlike the "
        "consensus scores high too, so look before you discard."
    )
    worst = "Each has its index and score, and below it the consensus as its pose and CTF should show it."
    found = resolution_text(results["consensus_resolution_angstrom"], reaches_nyquist(record["consensus_fsc"]))
    consensus = (
        f"All the particles, with the mask's outline. Inside the mask, and not corrected for it, the resolution is "
        f"{found}. The half maps are independent if the refinement kept the same half sets apart, and no latent chose "
        "the particles."
    )
    training = f"{convergence_text(results)} The loss is counted from that of the consensus alone. Lower is better."
    sections = [
        Section("Result", summary, facts),
        Section("Explore", explorer(findings)),
        *(_state_sections(findings.states, plots) if findings.states else []),
        Section("Junk", junk, figure=plots["outlier_scores"].figure),
        Section("The worst particles", worst, figure=plots["worst_particles"].figure),
        Section("Consensus", consensus, figure=plots["consensus"].figure),
        Section("Training curves", training, figure=plots["training"].figure),
    ]
    return render_page(f"NUViT reconstruction: {analysis['run']}", sections + provenance(record))
