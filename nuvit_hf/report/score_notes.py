"""What has to be said wherever a classifier's scores are shown."""

from collections.abc import Mapping
from typing import Any

CROSS_VALIDATION = "cross_validation"  # the name of its scores, in place of a split's
SCORE_NAMES = {
    "accuracy": "Accuracy",
    "top5_accuracy": "Top-5 accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "F1, mean over the classes",
    "micro_f1": "F1, over all labels",
    "kappa": "Cohen's kappa",
    "quadratic_kappa": "Quadratic kappa",
    "roc_auc": "Area under the ROC curve",
    "average_precision": "Average precision",
    "mae": "Mean absolute error",
    "rmse": "Root mean square error",
    "r2": "R²",
}
_HEADLINES = {
    "classification": {"accuracy": "accuracy", "quadratic_kappa": "quadratic kappa"},
    "multi_label": {"macro_f1": "mean F1", "accuracy": "whole list right"},
    "regression": {"mae": "mean absolute error", "r2": "R²"},
}
_USUAL_ANSWERS = {"classification": "commonest class", "multi_label": "commonest list", "regression": "median"}


def split_title(split: str) -> str:
    """Return a split's name for the start of a line."""
    return split.replace("_", "-").capitalize()


def score_text(record: Mapping[str, Any], split: str, metric: str) -> str:
    """Return a score with its interval, if it has one."""
    interval = record.get("intervals", {}).get(split, {}).get("scores", {}).get(metric)
    value = _number(metric, record["results"][split][metric])
    return f"{value} ({' to '.join(_number(metric, x) for x in interval)})" if interval else value


def _number(metric: str, value: float) -> str:
    return (
        f"{value:.2%}"
        if metric.endswith("accuracy")
        else f"{value:.4g}"
        if metric in ("mae", "rmse")
        else f"{value:.3f}"
    )


def headlines(record: Mapping[str, Any]) -> list[str]:
    """Return a sentence or two for each split: its main scores with their 95% intervals, and what guessing scores."""
    task, lines = record["recipe"]["data"].get("task") or "classification", []
    for split, scores in record["results"].items():
        shown = (f"{name}: {score_text(record, split, x)}" for x, name in _HEADLINES[task].items() if x in scores)
        guesses = record.get("baselines", {}).get(split, {}).items()
        usual = (f" Always answering the {_USUAL_ANSWERS[task]} gives {_number(*guess)}." for guess in guesses)
        lines.append(f"{split_title(split)} {', '.join(shown)}.{''.join(usual)}")
    return lines


def describe_recipe(recipe: Mapping[str, Any], path: object) -> str:
    """Return two lines on the main settings of a recipe, all of which will be written to `path`."""
    model, training, tiles = recipe["model"], recipe["training"], recipe["data"].get("tiles", 1)
    return (
        f"Recipe: {model['token_kind'].replace('_', ' ')} at {model['image_size']} pixels"
        f"{f', in {tiles} tiles' * (tiles > 1)}; "
        f"{training['epochs']:g} epochs in batches of {training['batch_size']}, at a learning rate of "
        f"{training['learning_rate']:g}.\nAll of it will be in {path}."
    )


def score_notes(record: Mapping[str, Any]) -> list[str]:
    """Return sentences on how a run's examples were grouped, which were not scored, and what gives the class away."""
    notes = []
    if grouped_by := record.get("grouped_by"):
        notes.append(f"Grouped by {' and '.join(grouped_by)}: no group is in two splits.")
    for split, count in record.get("copies", {}).items():
        total = sum(x["count"] for name, x in record["data"].items() if split in (name, CROSS_VALIDATION))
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
