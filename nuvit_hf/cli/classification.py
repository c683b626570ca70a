"""`nuvit train`, `evaluate` and `predict`."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nuvit_hf import workflows
from nuvit_hf.cli.options import AsJson, Ctf, DataDir, Model, Passthrough, Poses, Recipe, Run, Seed
from nuvit_hf.io.spreadsheet import as_text

Data = Annotated[str, Argument(help="A Hub name, parquet files, a folder of class folders, or a .star or .cs file.")]
LabelColumn = Annotated[str | None, Option(help="The column that holds the classes.")]


def train(
    data: Data,
    out: Run,
    recipe: Recipe = None,
    from_model: Annotated[str | None, Option("--from", help="A model to fine-tune.")] = None,
    label_column: LabelColumn = None,
    group_by: Annotated[str | None, Option(help="A column whose groups each stay in one split, or 'none'.")] = None,
    seed: Seed = None,
    data_dir: DataDir = None,
    passthrough: Passthrough = None,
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
        data_dir=data_dir,
        passthrough=passthrough,
    )
    for split, scores in results.items():
        print(f"{split.capitalize()} accuracy: {scores['accuracy']:.2%}")
    print(f"Model: {out}\nReport: {out / 'report.html'}")


def evaluate(
    model: Model,
    data: Data,
    label_column: LabelColumn = None,
    true_volumes: Annotated[Path | None, Option(help="Simulated particles' true maps, to score against.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    passthrough: Passthrough = None,
) -> None:
    """Score a model on the test split of DATA, or on whatever of it the model was not trained on."""
    scores = workflows.evaluate(
        model, data, label_column=label_column, true_volumes=true_volumes, data_dir=data_dir, passthrough=passthrough
    )
    lines = (f"{name:<22} {value:{'.4f' if isinstance(value, float) else ''}}" for name, value in scores.items())
    print(json.dumps(scores) if as_json else "\n".join(lines))


def predict(
    model: Model,
    files: Annotated[list[Path], Argument(help="Images, folders of them, or particle files.")],
    top_k: Annotated[int, Option(help="How many classes to list for each.")] = 1,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    passthrough: Passthrough = None,
    poses: Poses = None,
    ctf: Ctf = None,
) -> None:
    """Print each file's class and its probability, as CSV."""
    answers = workflows.predict(
        model, files, top_k=top_k, data_dir=data_dir, passthrough=passthrough, poses=poses, ctf=ctf
    )
    if as_json:
        print(json.dumps(answers))
        return
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["file", "label", "score"])
    writer.writerows([as_text(row["file"]), as_text(row["label"]), f"{row['score']:.4f}"] for row in answers)
