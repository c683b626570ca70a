"""A run's results in a biologist's words, for the console and the report."""

from collections.abc import Mapping
from typing import Any

_NAMED_STATES = 8
_CONVERGENCE = {
    "converged": "Training converged.",
    "improving": "Training was still improving when it ended, so the maps may gain from more. Raise training.epochs "
    "in a recipe.",
    "overfitting": "Training began to fit the noise. Lower training.epochs or training.learning_rate in a recipe, or "
    "give more particles.",
    "too_short": "Training was too short to tell whether it converged. Raise training.epochs in a recipe.",
}


def verdict_text(results: Mapping[str, Any]) -> str:
    """Say whether the molecule varies, and how sure that is or what could have been missed."""
    band = f"{results['band_resolution_angstrom']:.0f} Å"
    if results["variability_found"]:
        return (
            f"The molecule varies, at a resolution of {band}. The evidence is "
            f"{results['evidence_standard_errors']:.1f} standard errors; {results['evidence_needed']:g} are needed."
        )
    reach = ""
    if mass := results.get("smallest_change_kda"):
        reach = (
            f" In these {results['tested_particles']:,} particles, the test could have found a compact part of about "
            f"{float(f'{mass:.1g}'):g} kDa that half of them have."
        )
    return (
        f"No variability was found down to a resolution of {band}.{reach} Finer changes may show with a larger "
        "model.image_size or a --focus-mask."
    )


def population_text(state: Mapping[str, Any]) -> str:
    """Return a state's share with its interval."""
    return "{:.1%} ({:.1%} to {:.1%})".format(state["population"], *state["interval"])


def states_text(results: Mapping[str, Any]) -> str:
    """Say whether the states are discrete or continuous, with their populations."""
    states = results["states"]
    if len(states) == 1:
        return (
            "The change is continuous, or its states are too alike to tell apart. The noise allows about "
            f"{states[0]['clusters']} steps along it, and clusters are such steps, not states."
        )
    shares = "; ".join(f"state {n}: {population_text(x)}" for n, x in enumerate(states[:_NAMED_STATES], 1))
    moving = [str(number) for number, state in enumerate(states, 1) if state["clusters"] > 1]
    return (
        f"There are {len(states)} discrete states. Populations, with 95% intervals, are {shares}"
        f"{'; and smaller ones' * (len(states) > _NAMED_STATES)}."
        + (f" Within state {' and '.join(moving)} there is continuous change too." if moving else "")
    )


def junk_text(results: Mapping[str, Any], count: int) -> str:
    """Say how many of `count` particles are junk."""
    if not (junk := results["junk_particles"]):
        return "No junk was found."
    return f"{junk:,} of {count:,} particles ({junk / count:.1%}) are junk, and are left out of the maps and states."


def summary_lines(results: Mapping[str, Any], count: int) -> list[str]:
    """Return what a run of `count` particles found. Release 0.1.0 recorded neither junk nor states."""
    lines = [verdict_text(results)]
    if results.get("states"):
        lines.append(states_text(results))
    if "junk_particles" in results:
        lines.append(junk_text(results, count))
    if results["variability_found"]:
        lines.append(_CONVERGENCE[results["convergence"]])
    return lines
