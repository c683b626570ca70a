"""`nuvit train`, `evaluate`, `predict`, `embed` and `explain`."""

import csv
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import (
    BARE_STACK,
    KSPACE_FILE,
    PARTICLE_FILE,
    PATTERN_FILE,
    Accumulation,
    AsJson,
    Device,
    GroupBy,
    LabelColumn,
    Model,
    Recipe,
    Run,
    Seed,
    Settings,
    file_options,
)
from nuvit_hf.io.errors import InputError

Data = Annotated[
    str, Argument(help="Class folders, a table of files, parquet files, a Hub NAME[:CONFIG], or particles.")
]


@file_options(PARTICLE_FILE, KSPACE_FILE, PATTERN_FILE)
def train(
    data: Data,
    out: Run,
    recipe: Recipe = None,
    from_model: Annotated[str | None, Option("--from", help="A model to fine-tune.")] = None,
    label_column: LabelColumn = None,
    group_by: GroupBy = None,
    task: Annotated[
        str | None, Option(help="classification, multi-label or regression.", show_default="from the labels")
    ] = None,
    folds: Annotated[int | None, Option(help="Cross-validate with this many folds, then train on all.")] = None,
    epochs: float | None = None,
    image_size: Annotated[int | None, Option(help="The side in pixels to which images are resized.")] = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    settings: Settings = None,
    report_to: Annotated[list[str] | None, Option(help="Trainer's logging service, such as tensorboard.")] = None,
    seed: Seed = None,
    gradient_accumulation_steps: Accumulation = None,
    device: Device = None,
    **files: Any,
) -> None:
    """Train a classifier or a regression, and write its report."""
    results = workflows.train(
        data,
        out,
        recipe,
        from_model=from_model,
        label_column=label_column,
        group_by=group_by,
        task=task,
        folds=folds,
        epochs=epochs,
        image_size=image_size,
        batch_size=batch_size,
        learning_rate=learning_rate,
        settings=settings or (),
        report_to=report_to,
        seed=seed,
        gradient_accumulation_steps=gradient_accumulation_steps,
        device=device,
        **files,
    )
    from nuvit_hf.io.run_records import read_record
    from nuvit_hf.report.score_notes import headlines, score_notes

    if results and (record := read_record(out)):
        print(*headlines(record), *score_notes(record), sep="\n")
    if (out / "predictions.csv").is_file():
        print(f"Out-of-fold predictions: {out / 'predictions.csv'}")
    print(f"Model: {out}\nReport: {out / 'report.html'}")


@file_options(PARTICLE_FILE, KSPACE_FILE, PATTERN_FILE)
def evaluate(
    model: Model,
    data: Data,
    label_column: LabelColumn = None,
    true_volumes: Annotated[Path | None, Option(help="Simulated particles' true maps, to score against.")] = None,
    device: Device = None,
    as_json: AsJson = False,
    **files: Any,
) -> None:
    """Score a model on the test split of DATA, or on whatever of it the model was not trained on."""
    scores = workflows.evaluate(
        model, data, label_column=label_column, true_volumes=true_volumes, device=device, **files
    )
    lines = (f"{name:<22} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in scores.items())
    print(json.dumps(scores) if as_json else "\n".join(lines))


@file_options(PARTICLE_FILE, BARE_STACK, KSPACE_FILE, PATTERN_FILE)
def predict(
    model: Model,
    paths: Annotated[list[Path], Argument(metavar="FILES", help="Files of any kind, folders or tables of them.")],
    top_k: Annotated[int | None, Option(help="How many classes to list for each.", show_default="1")] = None,
    device: Device = None,
    as_json: AsJson = False,
    **files: Any,
) -> None:
    """Print each file's class and its probability, as CSV. A bad file is named, and the others still get answers."""
    from nuvit_hf.io.tables import as_text  # pandas loads with it

    with passing_over_errors() as on_error:
        answers = workflows.predictions(model, paths, top_k=top_k, on_error=on_error, device=device, **files)
        writer, count = csv.writer(sys.stdout, lineterminator="\n"), 0
        for count, row in enumerate(answers, 1):
            if as_json:
                print("[" if count == 1 else ", ", json.dumps(row), sep="", end="")
                continue
            *names, score = row.values()
            writer.writerows([list(row)] * (count == 1))
            writer.writerow(
                [*(as_text(str(x)) for x in names), f"{score:.4f}" if abs(score) >= 0.01 else f"{score:.4g}"]
            )
        if as_json and count:
            print("]")


@file_options(PARTICLE_FILE, BARE_STACK, KSPACE_FILE, PATTERN_FILE)
def embed(
    model: Model,
    paths: Annotated[list[Path], Argument(metavar="FILES", help="Whatever predict takes, or a particle file.")],
    out: Annotated[Path, Option(help="A new .npy file, with a row for each. Features may go to a .csv file.")],
    device: Device = None,
    **files: Any,
) -> None:
    """Give particles their latents, or any files the model's features."""
    with passing_over_errors() as on_error:
        found = workflows.embed(model, paths, out, on_error=on_error, device=device, **files)
        kind = "features" if hasattr(found, "index") else "latents"
        print(f"Wrote {len(found):,} {kind} of size {found.shape[1]} to {out}")


@contextmanager
def passing_over_errors() -> Iterator[Callable[[InputError], None]]:
    """Yield a function that prints a file's error. If it was called, the command ends with status 1."""
    errors = []

    def on_error(error: InputError) -> None:
        errors.append(error)
        print(f"Error: {error}", file=sys.stderr)

    yield on_error
    if errors:
        raise Exit(1)


@file_options(PARTICLE_FILE, BARE_STACK, KSPACE_FILE, PATTERN_FILE)
def explain(
    model: Model,
    paths: Annotated[list[Path], Argument(metavar="FILES", help="Files of any kind, folders or tables of them.")],
    out: Annotated[Path, Option(help="A new folder for the pictures and their numbers.")],
    label: Annotated[str | None, Option(help="The class to explain.", show_default="the predicted one")] = None,
    device: Device = None,
    **files: Any,
) -> None:
    """Show which frequencies drove each file's prediction."""
    for row in workflows.explain(model, paths, out, label=label, device=device, **files):
        print(f"{row['picture']}: {row['label']} ({row['score']:.0%}), most of all at {row['peak']:.3g} {row['unit']}")
