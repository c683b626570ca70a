"""`nuvit train`, `evaluate`, `predict` and `explain`."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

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
    file_options,
)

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
    seed: Seed = None,
    gradient_accumulation_steps: Accumulation = None,
    device: Device = None,
    **files: Any,
) -> None:
    """Train a classifier and write its report."""
    results = workflows.train(
        data,
        out,
        recipe,
        from_model=from_model,
        label_column=label_column,
        group_by=group_by,
        seed=seed,
        gradient_accumulation_steps=gradient_accumulation_steps,
        device=device,
        **files,
    )
    for split, scores in results.items():
        graded = f", quadratic kappa: {scores['quadratic_kappa']:.3f}" if "quadratic_kappa" in scores else ""
        print(f"{split.capitalize()} accuracy: {scores['accuracy']:.2%}{graded}")
    from nuvit_hf.io.run_records import read_record
    from nuvit_hf.report.score_notes import score_notes

    for note in score_notes(read_record(out) or {}) if results else ():
        print(note)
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
    top_k: Annotated[int, Option(help="How many classes to list for each.")] = 1,
    device: Device = None,
    as_json: AsJson = False,
    **files: Any,
) -> None:
    """Print each file's class and its probability, as CSV."""
    answers = workflows.predict(model, paths, top_k=top_k, device=device, **files)
    if as_json:
        print(json.dumps(answers))
        return
    from nuvit_hf.io.tables import as_text  # pandas loads with it

    writer = csv.writer(sys.stdout, lineterminator="\n")
    places = [name for name in answers[0] if name not in ("label", "score")]
    writer.writerow([*places, "label", "score"])
    writer.writerows([*(as_text(str(row[x])) for x in (*places, "label")), f"{row['score']:.4f}"] for row in answers)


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
