"""`nuvit train`: labelled data in, a run folder out."""

import logging
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.fitting import ClassifierFitting, Pretrained, resolve_recipe
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe, needs_refit
from nuvit_hf.classify.report import classification_report
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions
from nuvit_hf.io.run_records import TRAINED_ON, Record
from nuvit_hf.metrics.classification import FEWEST_GROUPS, score_intervals, score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.hardware import best_device
from nuvit_hf.train.loop import History
from nuvit_hf.train.processes import is_main
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, claim, finishing, refuse_foreign
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import Splits, training_splits

logger = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    recipe: SettingsSource = None,
    *,
    from_model: str | Path | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    seed: int | None = None,
    **files: Unpack[FileOptions],
) -> dict[str, dict[str, float]]:
    """Train a classifier into the run folder `out`. The same call again resumes it.

    Args:
        data: A Hub name, parquet files, class folders, a table of files, OASIS-1, or a particle file.
        recipe: A YAML file or a mapping. What it leaves out comes from the table in `train/defaults.py`.
        from_model: A model to fine-tune. Its architecture replaces the default one.
        label_column, group_by, seed: Override the recipe's.
        files: The options of `io.read_particles` and `io.kspace.read_kspace`.
    Returns:
        The scores on the "validation" split, and on the "test" split if the data has one. Under a launcher, only
        the main process gets them.
    """
    out = Path(out)
    refuse_foreign(out)
    options = {name: value for name, value in [("label_column", label_column), ("group_by", group_by)] if value}
    given = read_recipe(recipe, ClassificationRecipe, seed=seed, data=options or None)
    splits = load_splits(data, ColumnChoice(given.data.label_column, given.data.group_by), **files)
    is_held_out = "validation" not in splits
    splits = training_splits(splits, str(data), given.data.validation_fraction, given.seed)
    if given.data.refit and not is_held_out:
        raise InputError(f"{data} has a validation split of its own, which is never trained on. Drop data.refit.")

    start = None if from_model is None else Pretrained(from_model)
    refit = (
        is_held_out and not given.data.validation_fraction and needs_refit({name: len(x) for name, x in splits.items()})
    )
    resolved, config = resolve_recipe(given.over({"data": {"refit": refit}}), splits["train"], recipe, start)
    identity = {
        "task": "classification",
        "data": {name: {"count": len(split), "fingerprint": split.fingerprint()} for name, split in splits.items()},
        "start": start and start.fingerprint(),
    }
    with claim(out, identity, resolved) as record:
        if "results" in record:
            logger.info("%s already holds this run, finished.", out)
        else:
            record["hub_data"] = None if Path(data).exists() else data
            _run(splits, resolved, config, start, out, record)
        return record.get("results", {})


def _intervals(examples: Examples, logits: NDArray[np.float32]) -> Record:
    """Resample the groups if there are enough of them, and otherwise the examples."""
    count = None if examples.groups is None else len(np.unique(examples.groups))
    groups = np.arange(len(examples)) if examples.groups is None or (count or 0) < FEWEST_GROUPS else examples.groups
    return {"groups": count, "scores": score_intervals(logits, examples.labels, examples.classes, groups)}


def _run(
    splits: Splits,
    recipe: ClassificationRecipe,
    config: NUViTConfig,
    start: Pretrained | None,
    out: Path,
    record: Record,
) -> None:
    counts = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    logger.info("Data: %s examples in %d classes", counts, config.num_labels)
    logger.info("Recipe:\n%s", recipe.as_yaml(compact=True).rstrip())
    # The test split is decoded too, so that a bad file stops the run now.
    fitting = ClassifierFitting(splits, recipe, config, out / CHECKPOINTS, start)
    model, processor, trained_on = fitting.model, fitting.processor, ["train"]
    logger.info("Model: %s trained parameters on %s", f"{model.num_parameters(only_trainable=True):,}", best_device())
    history, logits = fitting.fit(trained_on, recipe, out), {"validation": fitting.logits("validation")}
    if recipe.data.refit:
        logger.info("Training further, with the validation split added")
        trained_on, shorter = ["train", "validation"], {"epochs": recipe.training.epochs / 2}
        again = recipe.model_copy(update={"training": recipe.training.model_copy(update=shorter)})
        history = _continued(history, fitting.fit(trained_on, again, out / CHECKPOINTS / "refit"))
    if not is_main():
        return

    if "test" in splits:
        logits["test"] = fitting.logits("test")
    record["results"] = {name: score_logits(x, splits[name].labels, splits[name].classes) for name, x in logits.items()}
    record["intervals"] = {name: _intervals(splits[name], x) for name, x in logits.items()}
    record["history"] = history
    report = classification_report(out.resolve().name, record, splits["validation"], logits["validation"], processor)
    with finishing(out, record, recipe, model, processor) as folder:
        np.save(folder / TRAINED_ON, np.concatenate([splits[name].keys for name in trained_on]))
        (folder / "report.html").write_text(report, encoding="utf-8")


def _continued(first: History, second: History) -> History:
    """Join the logs of a run and its refit, less the refit's scores on examples that it was trained on."""
    counters = ("epoch", "step", "seconds", "core_seconds")
    return first + [x | {name: x[name] + first[-1][name] for name in counters} for x in second if "eval_loss" not in x]
