"""What has to be said wherever a classifier's scores are shown."""

from collections.abc import Mapping
from typing import Any


def score_notes(record: Mapping[str, Any]) -> list[str]:
    """Return sentences on how a run's examples were grouped, which were not scored, and what gives the class away."""
    notes = []
    if grouped_by := record.get("grouped_by"):
        notes.append(f"Grouped by {' and '.join(grouped_by)}: no group is in two splits.")
    for split, count in record.get("copies", {}).items():
        total = record["data"][split]["count"]
        outcome = f"there is no {split} score" if count == total else "they are left out of its score"
        notes.append(
            f"{count:,} of the {split} split's {total:,} examples are copies from another split, so {outcome}."
        )
    for name, accuracy in record.get("shortcuts", {}).items():
        notes.append(
            f"Warning: {name} alone predicts the class (balanced accuracy {accuracy:.0%}), so the scores may not come "
            "from what the images show. Save all classes in the same way."
        )
    return notes


def describe_trials(trials: Mapping[str, Any]) -> list[str]:
    """Return sentences on what a run's short trials found, and what they chose."""
    if not trials:
        return []
    scores = ", ".join(f"{name} {accuracy:.1%}" for name, accuracy in trials["balanced_accuracy"].items())
    lines = [f"Trials of {trials['steps']:,} steps, by balanced validation accuracy: {scores}."]
    if trials["unsafe"]:
        lines.append(f"Changes that make some classes harder to tell apart: {', '.join(trials['unsafe'])}.")
    changes = ", ".join({"mri": "undersampling"}.get(x, x) for x in trials["augmentation"] if x != "calm_fraction")
    return [
        *lines,
        f"Chosen: {trials['tokens']}, with {f'augmentation by {changes}' if changes else 'no further augmentation'}.",
    ]
