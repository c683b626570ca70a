"""`nuvit predict`: a model's answers for files."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

from nuvit_hf.classify.inference import best_answers, class_names
from nuvit_hf.classify.loading import as_paths, load_unlabelled, places_of
from nuvit_hf.classify.streaming import stream
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions, for_model
from nuvit_hf.models.devices import Device
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.examples import PROBLEM_TYPES
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.saved_models import load_model

Files = str | Path | Iterable[str | Path]
OnError = Callable[[InputError], object] | None


def predict(
    model: str | Path,
    files: Files,
    *,
    top_k: int | None = None,
    on_error: OnError = None,
    device: Device | None = None,
    **options: Unpack[FileOptions],
) -> list[dict[str, Any]]:
    """Classify images, scans and k-space: files, and all in any folders or tables. Or every particle or frame.

    Args:
        top_k: How many classes to list for each. By default one or, for a multi-label model, all above a half.
        on_error: Is given the error of each file that cannot be read, which is then skipped. By default it is raised.
    Returns:
        A row of "file", "label" and "score" for each of those classes, best first. The score is the class's
        probability, or a regression model's output. A diffraction pattern's row also has its "frame". An image with
        none of a multi-label model's labels gets one row, with a blank label and the score of the likeliest.
    """
    return list(predictions(model, files, top_k=top_k, on_error=on_error, device=device, **options))


def predictions(
    model: str | Path,
    files: Files,
    *,
    top_k: int | None = None,
    on_error: OnError = None,
    device: Device | None = None,
    **options: Unpack[FileOptions],
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `predict` as they are computed."""
    device = choose_device(device)
    if top_k is not None and top_k < 1:
        raise InputError(f"--top-k is {top_k}, but must be at least 1.")
    with enough_memory("Close other programs that use it."):
        classifier, processor = load_model(model, NUViTForImageClassification, device)
        classes, lists = (
            class_names(classifier.config),
            top_k is None and classifier.config.problem_type == PROBLEM_TYPES["multi_label"],
        )
        keep = best_answers(classifier.config, len(classes) if lists else top_k or 1)
        for source in load_unlabelled(as_paths(files), **for_model(options, processor.diffraction)):
            for rows, found in stream(
                classifier, processor, source, lambda x: keep(classifier(**x).logits.float()), on_error
            ):
                for place, best in zip(places_of(source, rows), found.tolist(), strict=True):
                    answers = [place | {"label": classes[x], "score": p} for x, p in best if p > 0.5 or not lists]
                    yield from answers or [place | {"label": "", "score": best[0][1]}]
