"""The report of a classification run."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nuvit_hf.classify.attribution import attribute
from nuvit_hf.classify.attribution_plots import classes_figure
from nuvit_hf.classify.inference import Answers
from nuvit_hf.metrics.classification import FEWEST_GROUPS
from nuvit_hf.models.grids import Grid
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.page import Section, plot_style, provenance, render_page
from nuvit_hf.report.plots import gallery, show_image, show_spectrum, training_curves
from nuvit_hf.report.score_notes import describe_trials, score_notes
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.rows import sample_rows

_MISTAKES = 12
_NAMED_CLASSES = 30
_MATRIX_SIDE = 500
_EXPLAINED_CLASSES, _EXPLAINED_EACH, _EXPLAINED_SLICES = 100, 12, 96


def _short(name: str) -> str:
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
        names = [_short(name) for name in classes]
        axes.set_xticks(range(side), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(side), names)
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            size = min(9, 130 / side)
            axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", color=colour, size=size)
    return figure


def grid_figure(image: NDArray[np.float32], grid: Grid) -> Figure:
    """Draw a `(C, size, size)` image, its spectrum, and the grid's points over that spectrum."""
    figure = Figure(figsize=(9, 3.2))
    left, *spectra = figure.subplots(1, 3)
    show_image(left, image)
    left.set_title("Image")
    for axes, title in zip(spectra, ("Log amplitude", "The grid"), strict=True):
        show_spectrum(axes, image, title)
    points = grid.points()[:: math.ceil(grid.num_shells / 32), :: math.ceil(grid.num_angles / 64)] / math.pi
    spectra[1].scatter(points[..., 1], points[..., 0], s=1.2, color="cyan", linewidths=0)
    return figure


def _scores(record: dict[str, Any], class_count: int) -> Section:
    counts = ", ".join(f"{split['count']:,} {name}" for name, split in record["data"].items())
    text = f"{counts} examples in {class_count} classes. In brackets are 95% bootstrap intervals."
    text = " ".join([text, *score_notes(record)])
    if record["recipe"]["data"]["refit"]:
        text += " Everything here about the validation split dates from before the model was trained on it too."
    for name, intervals in record["intervals"].items():
        if (groups := intervals["groups"] or 0) >= FEWEST_GROUPS:
            text += f" Those of the {name} split are over its {groups:,} subjects or groups."
        elif groups:
            text += (
                f" The {name} split has only {groups} group(s), so its intervals are over examples, and too narrow if "
                "several come from one subject."
            )

    def cell(split: str, metric: str) -> str:
        low, high = record["intervals"][split]["scores"][metric]
        return f"{record['results'][split][metric]:.4f} ({low:.3f} to {high:.3f})"

    splits, metrics = record["results"], record["results"]["validation"]
    return Section("Scores", text, [["", *splits], *([x, *(cell(split, x) for split in splits)] for x in metrics)])


def _mistakes(examples: Examples, found: Answers, processor: NUViTImageProcessor) -> Section:
    title, answers, confidence = "Worst mistakes", found["label"][:, 0], found["score"][:, 0]
    wrong = np.flatnonzero(answers != examples.labels)
    worst = wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
    if not len(worst):
        return Section(title, "The model made no mistake on the validation split.")
    rows: list[list[Any]] = [
        [n, name, examples.classes[true], examples.classes[answer], f"{sure:.0%}"]
        for n, (name, true, answer, sure) in enumerate(
            zip(
                examples.source.references(examples.rows[worst], examples.groups is not None),
                examples.labels[worst],
                answers[worst],
                confidence[worst],
                strict=True,
            ),
            1,
        )
    ]
    captions = [f"{n}. {_short(true)}\n→ {_short(answer)}" for n, _, true, answer, _ in rows]
    return Section(
        title,
        "The wrong answers on the validation split that the model was surest of. Wrong labels often turn up here.",
        [["#", "example", "true class", "answer", "confidence"], *rows],
        gallery(examples.source.pictures(examples.rows[worst], processor), captions),
    )


def _frequencies(examples: Examples, model: NUViTForImageClassification, processor: NUViTImageProcessor) -> Section:
    """Explain a few examples of each class. The fewer the classes and the slices, the more examples there are."""
    labels = np.argsort(-np.bincount(examples.labels), kind="stable")[:_EXPLAINED_CLASSES]
    view, found = examples.source.field_of_view(int(examples.rows[0]), processor), {}
    for label in np.intersect1d(labels, examples.labels).tolist():
        rows, own, slices = sample_rows(examples.rows[examples.labels == label], _EXPLAINED_EACH), [], 0
        for batch in examples.source.inputs(list(rows[:, None]), processor, model.device):
            own.append(attribute(model, batch["pixel_values"], label, view, steps=8))
            if (slices := slices + len(batch["pixel_values"])) * len(labels) >= _EXPLAINED_SLICES:
                break
        name = _short(examples.classes[label])
        found[f"{name} ({label})" if name in found else name] = own[0]._replace(
            polar=np.mean([x.polar for x in own], 0)
        )
    text = (
        "The mean over a few validation examples of each class. Red speaks for the class, and blue against it. "
        "nuvit explain shows the same for any one file."
    )
    return Section("Which frequencies each class is told by", text, figure=classes_figure(found))


@plot_style()
def classification_report(
    name: str,
    record: dict[str, Any],
    validation: Examples,
    answers: Answers,
    model: NUViTForImageClassification,
    processor: NUViTImageProcessor,
) -> str:
    """Return the HTML for a finished run's record and its answers on the validation split."""
    confusion = confusion_figure(validation.labels, answers["label"][:, 0], validation.classes)
    sections = [
        _scores(record, len(validation.classes)),
        Section("Training curves", figure=training_curves(record["history"])),
        Section("Confusion matrix", "On the validation split.", figure=confusion),
        _mistakes(validation, answers, processor),
    ]
    if not processor.tokens.needs_poses:
        sections.append(_frequencies(validation, model, processor))
    if lines := describe_trials(record.get("trials", {})):
        sections.append(Section("How the recipe was chosen", " ".join(lines)))
    if processor.tokens.reads_spectrum:
        grid = processor.grid
        text = f"The model reads the spectrum at {grid.num_shells} × {grid.num_angles} points of a {grid.kind} grid."
        if grid.span < 2 * math.pi:
            text += " A real image's spectrum is symmetric, so half of it is enough."
        if grid.in_disc:
            text += " It sees the disc within the image, and gives the same answer however that is turned."
        sample = validation.source.pictures(validation.rows[:1], processor)[0]
        sections.append(Section("What the model sees", text, figure=grid_figure(sample, grid)))
    return render_page(f"NUViT run: {name}", sections + provenance(record))
