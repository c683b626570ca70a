"""`nuvit explain`: which frequencies drove a model's answers."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from nuvit_hf.classify.attribution import attribute
from nuvit_hf.classify.attribution_plots import attribution_figure
from nuvit_hf.classify.inference import best_answers, class_names, classify
from nuvit_hf.classify.loading import as_paths, load_unlabelled, places_of
from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.items import FileOptions, for_model
from nuvit_hf.io.tables import write_csv
from nuvit_hf.models.devices import Device
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.page import plot_style
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.saved_models import load_model

MAX_EXPLAINED = 2000  # each gets a picture of its own


@plot_style()
@enough_memory("Close other programs that use it.")
def explain(
    model: str | Path,
    files: str | Path | Iterable[str | Path],
    out: str | Path,
    *,
    label: str | None = None,
    device: Device | None = None,
    **options: Unpack[FileOptions],
) -> list[dict[str, Any]]:
    """Write a picture and a `.npz` of `Attribution`'s fields for each of `predict`'s items, and all `profiles.csv`.

    Args:
        label: The class to explain. By default, each item's predicted one.
    Returns:
        `predict`'s rows for those classes, with the "picture", and the "peak" shell that speaks most for the class, in
        its "unit".
    """
    refuse_existing(out := Path(out))
    classifier, processor = load_model(model, NUViTForImageClassification, choose_device(device))
    if processor.tokens.needs_poses:
        raise InputError(f"{model} matches particles to volumes by their poses, which explain does not cover.")
    if label not in (None, *(classes := class_names(classifier.config))):
        raise InputError(f"{model} has no class {label}. Give --label one of: {abbreviate(classes)}.")
    sources = load_unlabelled(as_paths(files), **for_model(options, processor.diffraction))
    if (total := sum(map(len, sources))) > MAX_EXPLAINED:
        raise InputError(f"These are {total:,} items, over the limit of {MAX_EXPLAINED:,}. List fewer in a table.")
    answers, profiles, keep = list[dict[str, Any]](), [], best_answers(classifier.config, len(classes))
    with atomic_path(out) as folder, tqdm(total=total, desc="Explaining", unit="", delay=1) as progress:
        folder.mkdir()
        for source in sources:
            rows = np.arange(len(source))
            ranked = classify(classifier, processor, source, rows, keep)
            for row, batch in enumerate(source.inputs(list(rows[:, None]), processor, classifier.device)):
                number, score = next(x for x in ranked[row].tolist() if label in (None, classes[x[0]]))
                found = attribute(classifier, batch["pixel_values"], number, source.field_of_view(row, processor))
                shown, place = Path(source.names([row])[0]).name, places_of(source, rows[row : row + 1])[0]
                name = f"{len(answers) + 1:04d}-" + re.sub(r"\W+", "-", shown)[:80]
                figure = attribution_figure(found, f"{shown}: {classes[number]} ({score:.0%})")
                figure.savefig(folder / f"{name}.png", pil_kwargs={"compress_level": 1})
                np.savez(folder / f"{name}.npz", **found._asdict())
                answer = place | {"label": classes[number], "score": score, "unit": found.unit}
                profiles.append(pd.DataFrame(answer | {"radius": found.radii, "contribution": found.profile}))
                peak = float(found.radii[found.profile.argmax()])
                answers.append(answer | {"peak": peak, "picture": str(out / f"{name}.png")})
                progress.update()
        write_csv(folder / "profiles.csv", pd.concat(profiles))
    return answers
