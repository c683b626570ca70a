"""The report of a classification run."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nuvit_hf.classify.attribution import attribute
from nuvit_hf.classify.attribution_plots import classes_figure
from nuvit_hf.classify.score_plots import confusion_figure, probability_figure, regression_figure, short
from nuvit_hf.classify.scoring import Outputs
from nuvit_hf.metrics.resampling import FEWEST_GROUPS
from nuvit_hf.models.grids import Grid
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.page import Section, plot_style, provenance, render_page
from nuvit_hf.report.plots import gallery, show_image, show_spectrum, training_curves
from nuvit_hf.report.score_notes import SCORE_NAMES, describe_trials, headlines, score_notes, score_text, split_title
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.rows import sample_rows

_MISTAKES = 12
_EXPLAINED_CLASSES, _EXPLAINED_EACH, _EXPLAINED_SLICES = 100, 12, 96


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


def _scores(record: dict[str, Any]) -> Section:
    counts = ", ".join(f"{split['count']:,} {name}" for name, split in record["data"].items())
    text = f"{counts} examples. In brackets are 95% bootstrap intervals."
    if folds := record.get("folds"):
        text = (
            f"{sum(x['count'] for x in record['data'].values()):,} examples in {len(folds)} folds. In brackets are 95% "
            "intervals of the mean over the folds. The answers below are from models that had not seen them, and the "
            "saved model was trained on all."
        )
    text = " ".join([*headlines(record), text, *score_notes(record)])
    if record["recipe"]["data"]["refit"]:
        text += " Everything here about the validation split dates from before the model was trained on it too."
    for name, intervals in record["intervals"].items():
        if (groups := intervals.get("groups") or 0) >= FEWEST_GROUPS:
            text += f" Those of the {name} split are over its {groups:,} subjects or groups."
        elif groups:
            text += (
                f" The {name} split has only {groups} group(s), so its intervals are over examples, and too narrow if "
                "several come from one subject."
            )
    splits = record["results"]
    rows = [
        [name, *(score_text(record, split, x) if x in scores else "" for split, scores in splits.items())]
        for x, name in SCORE_NAMES.items()
        if any(x in scores for scores in splits.values())
    ]
    return Section("Scores", text, [["", *map(split_title, splits)], *rows])


def _mistakes(examples: Examples, outputs: Outputs, processor: NUViTImageProcessor) -> Section:
    title, classes, scores = "Worst mistakes", np.array(examples.classes), outputs["scores"]
    if examples.targets is None:
        sizes = outputs["confidence"] * (outputs["ranked"][:, 0] != examples.labels)
    else:
        sizes = np.abs(scores - examples.targets).max(1)
        sizes *= (sizes > 0.5) | (examples.task == "regression")
    if not len(worst := np.argsort(-sizes, kind="stable")[: min(_MISTAKES, np.count_nonzero(sizes))]):
        return Section(title, "The model made no mistake on the validation examples.")
    if examples.targets is None:
        answers = [classes[x[worst]].tolist() for x in (examples.labels, outputs["ranked"][:, 0])]
    elif examples.task == "regression":
        answers = [[f"{value:.4g}" for value in x[worst, 0]] for x in (examples.targets, scores)]
    else:
        answers = [["; ".join(classes[row > 0.5]) or "none" for row in x[worst]] for x in (examples.targets, scores)]
    names = examples.source.references(examples.rows[worst], examples.groups is not None)
    last, form = ("error", "{:.4g}") if examples.task == "regression" else ("confidence", "{:.0%}")
    rows = [[n, *cells] for n, cells in enumerate(zip(names, *answers, map(form.format, sizes[worst]), strict=True), 1)]
    return Section(
        title,
        "The validation examples on which the model was most surely wrong. Wrong labels often turn up here.",
        [["#", "example", "truth", "answer", last], *rows],
        gallery(
            examples.source.pictures(examples.rows[worst], processor),
            [f"{n}. {short(str(x))}\n→ {short(str(y))}" for n, _, x, y, _ in rows],
        ),
    )


def _answers(examples: Examples, outputs: Outputs, is_calibrated: bool) -> list[Section]:
    if examples.task == "regression":
        return [Section("Predictions", "On the validation examples.", figure=regression_figure(examples, outputs))]
    text = "On the validation examples. Where the calibration follows the diagonal, a probability means what it says."
    text += " The probabilities were scaled to suit these examples, by one temperature." * is_calibrated
    sections = [Section("Probabilities", text, figure=probability_figure(examples, outputs))]
    if examples.targets is None:
        confusion = confusion_figure(examples.labels, outputs["ranked"][:, 0], examples.classes)
        sections.insert(0, Section("Confusion matrix", "On the validation examples.", figure=confusion))
    return sections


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
        name = short(examples.classes[label])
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
    outputs: Outputs,
    model: NUViTForImageClassification,
    processor: NUViTImageProcessor,
) -> str:
    """Return the HTML for a finished run's record and its answers on the validation split."""
    sections = [
        _scores(record),
        Section("Training curves", figure=training_curves(record["history"])),
        *_answers(validation, outputs, record["recipe"].get("calibrate", False)),
        _mistakes(validation, outputs, processor),
    ]
    if not processor.tokens.needs_poses and validation.targets is None:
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
