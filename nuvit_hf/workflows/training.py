"""`nuvit train`: labelled data in, a run folder out."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import EvalPrediction, set_seed

from nuvit_hf.data.batches import BatchedArrays, in_chunks, spool
from nuvit_hf.data.class_folders import RUN_RECORD
from nuvit_hf.data.columns import Columns
from nuvit_hf.data.examples import Arrays
from nuvit_hf.data.loading import load_splits
from nuvit_hf.data.splits import Splits, training_splits
from nuvit_hf.io.atomic import SCRATCH_PREFIX
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.classification import classification_report
from nuvit_hf.train.defaults import image_defaults
from nuvit_hf.train.hardware import best_device
from nuvit_hf.train.loop import CHECKPOINTS, fit
from nuvit_hf.train.recipe import Recipe, read_recipe
from nuvit_hf.train.run_folder import Record, claim, refuse_foreign, write_record
from nuvit_hf.workflows.inference import compute_logits

_SAMPLE = 1000  # examples that are looked at to choose the defaults and the normalisation
logger = logging.getLogger(__name__)


def train(
    data: str | Path,
    out: str | Path,
    recipe: str | Path | Mapping[str, Any] | None = None,
    *,
    label_column: str | None = None,
    group_by: str | None = None,
    seed: int | None = None,
) -> dict[str, dict[str, float]]:
    """Train a classifier into the run folder `out`. The same call again resumes it.

    Args:
        data: A Hub name, parquet files, or class folders.
        recipe: A YAML file or a mapping. What it leaves out comes from the table in `train/defaults.py`.
        label_column, group_by, seed: Override the recipe's.
    Returns:
        The scores on the "validation" split, and on the "test" split if the data has one.
    """
    out, origin = Path(out), str(recipe) if isinstance(recipe, str | Path) else "The recipe"
    refuse_foreign(out)
    options = {name: value for name, value in [("label_column", label_column), ("group_by", group_by)] if value}
    given = read_recipe({"seed": seed, "data": options}).over(read_recipe(recipe).model_dump(exclude_unset=True))
    splits = load_splits(data, Columns(given.data.label_column, given.data.group_by))
    splits = training_splits(splits, str(data), given.data.validation_fraction, given.seed)

    examples = splits["train"]
    sample = examples.sample(_SAMPLE)
    resolved = given.over(image_defaults(examples.source.survey(sample), len(examples), best_device(), given.model))
    config = resolved.config(
        origin,
        id2label=dict(enumerate(examples.classes)),
        label2id={name: number for number, name in enumerate(examples.classes)},
        problem_type="single_label_classification",
    )
    identity = {
        "task": "classification",
        "data": {name: {"count": len(split), "fingerprint": split.fingerprint()} for name, split in splits.items()},
        "recipe": resolved.model_dump(),
    }
    with claim(out, identity) as record:
        if "results" in record:
            logger.info("%s already holds this run, finished.", out)
        else:
            processor = NUViTImageProcessor.from_config(config, value_scale=resolved.data.value_scale)
            examples.source.calibrate(sample, processor)
            _run(splits, resolved, config, processor, out, record)
        shutil.rmtree(out / CHECKPOINTS, ignore_errors=True)
        return record["results"]


def _run(
    splits: Splits, recipe: Recipe, config: NUViTConfig, processor: NUViTImageProcessor, out: Path, record: Record
) -> None:
    set_seed(recipe.seed)
    model = NUViTForImageClassification(config)
    counts = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    logger.info("Data: %s examples in %d classes", counts, config.num_labels)
    logger.info("Model: %s parameters on %s", f"{model.num_parameters():,}", best_device())
    logger.info("Recipe:\n%s", recipe.as_yaml(compact=True))

    def decode(name: str) -> Arrays:
        examples = splits[name]
        arrays = spool(examples.source.inputs(examples.rows, processor), len(examples), out, f"Reading {name}")
        return arrays | {"labels": examples.labels}

    def score(prediction: EvalPrediction) -> dict[str, float]:
        return score_logits(prediction.predictions, prediction.label_ids)

    arrays = {name: decode(name) for name in splits}  # the test split too, so that a bad file stops the run now
    train_set = BatchedArrays(arrays["train"], recipe.augmentation, recipe.seed)
    history = fit(model, train_set, BatchedArrays(arrays["validation"]), recipe, out, score)

    scored = [name for name in ("validation", "test") if name in splits]
    logits = {
        name: compute_logits(model, in_chunks(arrays[name], recipe.training.batch_size), len(splits[name]))
        for name in scored
    }
    record["results"] = {name: score_logits(logits[name], splits[name].labels) for name in scored}
    record["history"] = history
    with TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=out) as scratch:
        model.save_pretrained(scratch)
        processor.save_pretrained(scratch)
        Path(scratch, "recipe.yaml").write_text(recipe.as_yaml(), encoding="utf-8")
        report = classification_report(
            out.resolve().name, record, splits["validation"], logits["validation"], processor
        )
        Path(scratch, "report.html").write_text(report, encoding="utf-8")
        for path in Path(scratch).iterdir():
            shutil.copymode(out / RUN_RECORD, path)  # safetensors leaves its file private
            path.replace(out / path.name)
    write_record(out, record)
