"""Figures of a model's answers beside the truth."""

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from nuvit_hf.classify.scoring import Outputs, presence
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.rows import sample_rows

_NAMED_CLASSES, _MATRIX_SIDE, _CURVES, _DRAWN = 30, 500, 10, 5000


def short(name: str) -> str:
    """Cut a class's name to fit a figure."""
    return name if len(name) <= 18 else name[:17] + "…"


def confusion_figure(truth: NDArray[np.int64], answers: NDArray[np.int64], classes: tuple[str, ...]) -> Figure:
    """Draw how often each true class (a row) got each answer (a column). Very many classes share cells."""
    side, extent = min(len(classes), _MATRIX_SIDE), (-0.5, len(classes) - 0.5)
    counts = np.histogram2d(truth, answers, side, [extent, extent])[0]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = Figure(figsize=(6.5, 5.5))
    axes = figure.subplots()
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(*extent, *extent[::-1]))
    figure.colorbar(picture, label="Share of the true class", shrink=0.8)
    axes.set(xlabel="Predicted class", ylabel="True class")
    if side <= _NAMED_CLASSES:
        names = [short(name) for name in classes]
        axes.set_xticks(range(side), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(side), names)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            size = min(9, 130 / side)
            axes.text(
                int(column), int(row), f"{counts[row, column]:.0f}", ha="center", va="center", color=colour, size=size
            )
    return figure


def probability_figure(examples: Examples, outputs: Outputs) -> Figure:
    """Draw the ROC curves of the commonest classes, and how often answers of each probability are right."""
    figure, scores = Figure(figsize=(9, 4)), outputs["scores"]
    roc, calibration = figure.subplots(1, 2)
    if scores.size:
        truth = presence(examples)
        for label in np.sort(np.argsort(-truth.sum(0), kind="stable")[:_CURVES]):
            if 0 < truth[:, label].sum() < len(truth):
                roc.plot(*roc_curve(truth[:, label], scores[:, label])[:2], label=f" {short(examples.classes[label])}")
    if roc.lines:
        roc.legend(frameon=False, loc="lower right", fontsize=8)
    roc.set(title="ROC, each class against the rest", xlabel="False positive rate", ylabel="True positive rate")
    if examples.targets is None:
        are_right, stated = outputs["ranked"][:, 0] == examples.labels, outputs["confidence"]
    else:
        are_right, stated = examples.targets.ravel() > 0, scores.ravel()
    bins = int(np.clip(len(stated) // 40, 2, 10))
    strategy = "quantile" if examples.targets is None else "uniform"
    calibration.plot(*calibration_curve(are_right, stated, pos_label=True, n_bins=bins, strategy=strategy)[::-1], "o-")
    calibration.set(title="Calibration", xlabel="Stated probability", ylabel="Share that is right")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], ":", color="gray", linewidth=1)
    return figure


def regression_figure(examples: Examples, outputs: Outputs) -> Figure:
    """Draw the predictions against the truth, and the errors."""
    true, predicted, name = np.asarray(examples.targets)[:, 0], outputs["scores"][:, 0], short(examples.classes[0])
    figure, drawn = Figure(figsize=(9, 4)), sample_rows(np.arange(len(true)), _DRAWN)
    pairs, errors = figure.subplots(1, 2)
    pairs.scatter(true[drawn], predicted[drawn], 8, alpha=0.5, linewidths=0)
    pairs.axline((true.mean(), true.mean()), slope=1, linestyle=":", color="gray", linewidth=1)
    pairs.set(xlabel=f"True {name}", ylabel=f"Predicted {name}")
    errors.hist(predicted - true, 30)
    errors.set(xlabel=f"Error in {name}", ylabel="Examples")
    return figure
