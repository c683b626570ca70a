"""`nuvit evaluate`: a classifier's scores on labelled data."""

from pathlib import Path
from typing import Any

from nuvit_hf.data.columns import Columns
from nuvit_hf.data.examples import Examples
from nuvit_hf.data.loading import load_splits
from nuvit_hf.data.splits import Splits, training_splits
from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.train.recipe import Recipe
from nuvit_hf.train.run_folder import Record, read_record
from nuvit_hf.workflows.inference import class_names, compute_logits, load_classifier


def evaluate(model: str | Path, data: str | Path, *, label_column: str | None = None) -> dict[str, Any]:
    """Score a model on the data's test split, matching classes by name.

    Failing a test split, it takes the validation split: the data's own or, if the run was trained on this data, the
    one that it held out. Other data without splits is scored whole.

    Args:
        label_column: By default, the one that the run was trained on.
    Returns:
        "split", "count", "accuracy", "top5_accuracy", "balanced_accuracy", "macro_f1" and "kappa".
    """
    classifier, processor = load_classifier(model)
    if classifier.config.problem_type not in (None, "single_label_classification") or classifier.num_labels < 2:
        raise InputError(f"{model} does not pick one class of several, which is what evaluate scores. Use predict.")
    record = read_record(Path(model))
    recipe = Recipe(**record["recipe"]) if record else Recipe()
    columns = Columns(label_column, usual_label=recipe.data.label_column, usual_group=recipe.data.group_by)
    splits = load_splits(data, columns)
    name, examples = _unseen_split(splits, str(data), record, recipe)
    examples = examples.relabel(class_names(classifier.config), str(model))
    logits = compute_logits(classifier, examples.source.inputs(examples.rows, processor), len(examples))
    return {"split": name, "count": len(examples), **score_logits(logits, examples.labels)}


def _unseen_split(splits: Splits, data: str, record: Record | None, recipe: Recipe) -> tuple[str, Examples]:
    for name in ("test", "validation"):
        if name in splits:
            return name, splits[name]
    if record and len(splits["train"]) == sum(record["data"][name]["count"] for name in ("train", "validation")):
        held_out = training_splits(splits, data, recipe.data.validation_fraction, recipe.seed)["validation"]
        if held_out.fingerprint() == record["data"]["validation"]["fingerprint"]:
            return "validation", held_out
    return "all", splits["train"]
