"""`nuvit predict`: a model's answers for files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nuvit_hf.classify.inference import Sparsest, best_answers, class_names, classify
from nuvit_hf.classify.loading import load_unlabelled, places_of
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions, for_model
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
    """Classify images, scans and k-space: files, and all in any folders or tables. Or every particle or frame.

    Returns:
        A row of "file", "label" and "score" for each of an image's `top_k` best classes, best first. The score is
        the class's probability, or a regression model's output. A diffraction pattern's row also has its "frame".
    """
    device = choose_device(device)
    if top_k < 1:
        raise InputError(f"--top-k is {top_k}, but must be at least 1.")
    classifier, processor = load_model(model, NUViTForImageClassification, device)
    paths = [Path(files)] if isinstance(files, str | Path) else [Path(file) for file in files]
    classes, keep, answers = class_names(classifier.config), best_answers(classifier.config, top_k), []
    sparsest = Sparsest()
    for source in load_unlabelled(paths, **for_model(options, processor.diffraction)):
        rows = np.arange(len(source))
        found = classify(classifier, processor, source, rows, keep, sparsest.look)
        for place, best in zip(places_of(source, rows), found, strict=True):
            answers += [place | {"label": classes[number], "score": score} for number, score in best.tolist()]
    sparsest.warn_if_unrecorded(processor)
    return answers
