"""Figures that several reports share."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray


def show_image(axes: Axes, image: NDArray[np.floating]) -> None:
    """Draw a `(C, H, W)` image with its own contrast: in colour if C is 3, else in gray."""
    shown = image.transpose(1, 2, 0) if len(image) == 3 else image.mean(0)
    low, high = np.percentile(shown, [0.2, 99.8])
    axes.imshow(np.clip((shown - low) / ((high - low) or 1), 0, 1), cmap="gray", interpolation="nearest")
    axes.set_axis_off()


def show_spectrum(axes: Axes, image: NDArray[np.floating], title: str) -> None:
    """Draw the log amplitude of a `(C, H, W)` image's spectrum."""
    gray = image.mean(0)
    amplitude = np.abs(np.fft.fftshift(np.fft.fft2(gray - gray.mean(), np.maximum(gray.shape, 128).tolist())))
    axes.imshow(np.log(amplitude + 0.1 * np.median(amplitude) + 1e-30), cmap="magma", extent=(-1, 1, 1, -1))
    axes.set(title=title, xlabel="kx / Nyquist", ylabel="ky / Nyquist", xticks=(-1, 0, 1), yticks=(-1, 0, 1))


def gallery(images: NDArray[np.floating], captions: Sequence[str], columns: int = 6) -> Figure:
    """Draw `(N, C, H, W)` images in rows."""
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(9, (9 / columns + 0.35) * rows))
    for number, (image, caption) in enumerate(zip(images, captions, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number)
        show_image(axes, image)
        axes.set_title(caption, fontsize=8)
    return figure


def training_curves(history: Sequence[dict[str, float]]) -> Figure:
    """Draw the losses in `Trainer`'s log against the epoch and, if it holds one, the validation accuracy."""
    panels = {"Loss": {"loss": "training", "eval_loss": "validation"}}
    if any("eval_accuracy" in entry for entry in history):
        panels["Accuracy"] = {"eval_accuracy": "validation"}
    figure = Figure(figsize=(4.5 * len(panels), 3))
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for key, label in curves.items():
            entries = [entry for entry in history if key in entry]
            if not entries:
                continue
            style = "C1o-" if label == "validation" else "C0-"
            axes.plot([x["epoch"] for x in entries], [x[key] for x in entries], style, label=label, markersize=3)
        axes.set(xlabel="Epoch", ylabel=title)
        axes.legend(frameon=False)
    return figure
