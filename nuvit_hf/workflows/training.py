"""`nuvit train`: labelled data in, a run folder out."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import EvalPrediction, set_seed

from nuvit_hf.data.batches import BatchedArrays, in_chunks
from nuvit_hf.data.column_choice import ColumnChoice
from nuvit_hf.data.examples import Arrays, Examples
from nuvit_hf.data.loading import FileOptions, load_splits
from nuvit_hf.data.splits import Splits, training_splits
from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.classification import FEWEST_GROUPS, score_intervals, score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.classification import classification_report
from nuvit_hf.train.defaults import classification_defaults, for_fine_tuning
from nuvit_hf.train.hardware import best_device, keep_freed_memory
from nuvit_hf.train.loop import History, fit
from nuvit_hf.train.processes import is_main
from nuvit_hf.train.recipe import ClassificationRecipe, RecipeSource, read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, TRAINED_ON, Record, claim, finishing, refuse_foreign
from nuvit_hf.train.spooling import spool
from nuvit_hf.workflows.fine_tuning import Pretrained
from nuvit_hf.workflows.inference import compute_logits, fixed_inputs
from nuvit_hf.workflows.slice_classifier import slice_classifier

logger = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    recipe: RecipeSource = None,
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

    examples = splits["train"]
    survey, start = examples.source.survey(examples.rows), None if from_model is None else Pretrained(from_model)
    survey = survey._replace(num_slices=min(survey.num_slices, given.data.num_slices))
    chosen = start.settings(given.model) if start else given.model
    defaults = classification_defaults(survey, len(examples), best_device(), chosen)
    # Groups as large as folds can force a far larger validation split than is needed.
    is_wasteful = is_held_out and not given.data.validation_fraction and len(splits["validation"]) > len(examples) / 4
    defaults["data"] = defaults.get("data", {}) | {"refit": is_wasteful and "test" in splits and len(examples) > 100}
    resolved = given.over(for_fine_tuning(defaults, chosen) if start else defaults)
    config = resolved.config(
        recipe,
        id2label=dict(enumerate(examples.classes)),
        label2id={name: number for number, name in enumerate(examples.classes)},
        problem_type="single_label_classification",
    )
    if resolved.augmentation.mri and (config.full_turn or survey.kind.endswith("particles")):
        raise InputError(f"augmentation.mri takes magnitude images, which {data} does not hold. Leave it out.")
    identity = {
        "task": "classification",
        "data": {name: {"count": len(split), "fingerprint": split.fingerprint()} for name, split in splits.items()},
        "start": start and start.fingerprint(),
        "recipe": resolved.model_dump(),
    }
    with claim(out, identity) as record:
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
    keep_freed_memory()
    processor = NUViTImageProcessor.from_config(
        config,
        value_scale=recipe.data.value_scale or "as_stored",
        **recipe.data.model_dump(include={"num_slices", "slice_plane", "field_of_view_mm"}),
    )
    splits["train"].source.calibrate(splits["train"].rows, processor)
    set_seed(recipe.seed)
    if start:
        model = start.classifier(config)
    elif config.token_kind == "slices":
        model = slice_classifier(config, splits["train"], processor)
    else:
        model = NUViTForImageClassification(config)
    logger.info("Model: %s trained parameters on %s", f"{model.num_parameters(only_trainable=True):,}", best_device())

    def decode(name: str, examples: Examples) -> Arrays:
        def read(start: int) -> Iterator[Arrays]:
            return fixed_inputs(model, examples.source.inputs(examples.rows[start:], processor))

        return spool(read, len(examples), out / CHECKPOINTS / name, f"Reading {name}") | {"labels": examples.labels}

    def train_on(inputs: Arrays, recipe: ClassificationRecipe, folder: Path) -> History:
        def augment(images: torch.Tensor, draws: torch.Tensor, epoch: int) -> torch.Tensor:
            black = -processor.image_mean[0] / processor.image_std[0]
            return recipe.augmentation.at(epoch / recipe.training.epochs).apply(images, draws, black)

        def score(prediction: EvalPrediction) -> dict[str, float]:
            return score_logits(prediction.predictions, prediction.label_ids, splits["train"].classes)

        train_set = BatchedArrays(inputs, augment=augment, seed=recipe.seed)
        return fit(model, train_set, BatchedArrays(arrays["validation"]), recipe, folder, score)

    def logits_of(name: str) -> NDArray[np.float32]:
        return compute_logits(model, in_chunks(arrays[name], recipe.training.batch_size), len(splits[name]))

    # The test split too, so that a bad file stops the run now.
    arrays = {name: decode(name, examples) for name, examples in splits.items()}
    trained_on, history = splits["train"], train_on(arrays["train"], recipe, out)
    logits = {"validation": logits_of("validation")}
    if recipe.data.refit:
        logger.info("Training further, with the validation split added")
        trained_on = trained_on.joined(splits["validation"])
        shorter = {"epochs": recipe.training.epochs / 2}
        again = recipe.model_copy(update={"training": recipe.training.model_copy(update=shorter)})
        history = _continued(history, train_on(decode("both", trained_on), again, out / CHECKPOINTS / "refit"))
    if not is_main():
        return

    if "test" in splits:
        logits["test"] = logits_of("test")
    record["results"] = {name: score_logits(x, splits[name].labels, splits[name].classes) for name, x in logits.items()}
    record["intervals"] = {name: _intervals(splits[name], x) for name, x in logits.items()}
    record["history"] = history
    report = classification_report(out.resolve().name, record, splits["validation"], logits["validation"], processor)
    with finishing(out, record, recipe, model, processor) as folder:
        np.save(folder / TRAINED_ON, trained_on.keys)
        (folder / "report.html").write_text(report, encoding="utf-8")


def _continued(first: History, second: History) -> History:
    """Join the logs of a run and its refit, less the refit's scores on examples that it was trained on."""
    counters = ("epoch", "step", "seconds", "core_seconds")
    return first + [x | {name: x[name] + first[-1][name] for name in counters} for x in second if "eval_loss" not in x]
