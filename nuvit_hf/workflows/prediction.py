"""`nuvit predict`: a model's answers for files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nuvit_hf.classify.inference import best_answers, class_names, classify
from nuvit_hf.classify.loading import load_unlabelled
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions
from nuvit_hf.models.devices import Device
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.saved_models import load_model


@enough_memory("Close other programs that use it.")
def predict(
    model: str | Path,
    files: str | Path | Iterable[str | Path],
    *,
    top_k: int = 1,
    device: Device | None = None,
    **options: Unpack[FileOptions],
) -> list[dict[str, Any]]:
    """Classify images, scans and k-space: files, and all in any folders or tables. Or every particle of a file.

    Returns:
        A row of "file", "label" and "score" for each of an image's `top_k` best classes, best first. The score is
        the class's probability, or a regression model's output.
    """
    device = choose_device(device)
    if top_k < 1:
        raise InputError(f"--top-k is {top_k}, but must be at least 1.")
    sources = load_unlabelled(
        [Path(files)] if isinstance(files, str | Path) else [Path(file) for file in files], **options
    )
    classifier, processor = load_model(model, NUViTForImageClassification, device)
    classes, keep, answers = class_names(classifier.config), best_answers(classifier.config, top_k), []
    for source in sources:
        rows = np.arange(len(source))
        for name, best in zip(source.names(rows), classify(classifier, processor, source, rows, keep), strict=True):
            answers += [{"file": name, "label": classes[number], "score": score} for number, score in best.tolist()]
    return answers
