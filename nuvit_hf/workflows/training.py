"""`nuvit train`: labelled data in, a run folder out."""

import logging
from pathlib import Path
from typing import Unpack

import numpy as np
from transformers import EvalPrediction, set_seed

from nuvit_hf.data.batches import BatchedArrays, in_chunks, spool
from nuvit_hf.data.column_choice import ColumnChoice
from nuvit_hf.data.examples import Arrays
from nuvit_hf.data.loading import load_splits
from nuvit_hf.data.particle_source import ParticleFiles
from nuvit_hf.data.splits import Splits, training_splits
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.report.classification import classification_report
from nuvit_hf.train.defaults import classification_defaults, for_fine_tuning
from nuvit_hf.train.hardware import best_device, keep_freed_memory
from nuvit_hf.train.loop import fit
from nuvit_hf.train.recipe import ClassificationRecipe, RecipeSource, read_recipe
from nuvit_hf.train.run_folder import TRAINED_ON, Record, claim, finishing, refuse_foreign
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
    **files: Unpack[ParticleFiles],
) -> dict[str, dict[str, float]]:
    """Train a classifier into the run folder `out`. The same call again resumes it.

    Args:
        data: A Hub name, parquet files, class folders, or a RELION or cryoSPARC particle file.
        recipe: A YAML file or a mapping. What it leaves out comes from the table in `train/defaults.py`.
        from_model: A model to fine-tune. Its architecture replaces the default one.
        label_column, group_by, seed: Override the recipe's.
        files: For particles, the options of `io.read_particles`.
    Returns:
        The scores on the "validation" split, and on the "test" split if the data has one.
    """
    out = Path(out)
    refuse_foreign(out)
    options = {name: value for name, value in [("label_column", label_column), ("group_by", group_by)] if value}
    given = read_recipe(recipe, ClassificationRecipe, seed=seed, data=options or None)
    splits = load_splits(data, ColumnChoice(given.data.label_column, given.data.group_by), **files)
    splits = training_splits(splits, str(data), given.data.validation_fraction, given.seed)

    examples = splits["train"]
    survey, start = examples.source.survey(examples.rows), None if from_model is None else Pretrained(from_model)
    chosen = start.settings(given.model) if start else given.model
    defaults = classification_defaults(survey, len(examples), best_device(), chosen)
    resolved = given.over(for_fine_tuning(defaults, chosen) if start else defaults)
    config = resolved.config(
        recipe,
        id2label=dict(enumerate(examples.classes)),
        label2id={name: number for number, name in enumerate(examples.classes)},
        problem_type="single_label_classification",
    )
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
        return record["results"]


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
    processor = NUViTImageProcessor.from_config(config, value_scale=recipe.data.value_scale or "as_stored")
    splits["train"].source.calibrate(splits["train"].rows, processor)
    set_seed(recipe.seed)
    if start:
        model = start.classifier(config)
    elif config.token_kind == "slices":
        model = slice_classifier(config, splits["train"], processor)
    else:
        model = NUViTForImageClassification(config)
    logger.info("Model: %s trained parameters on %s", f"{model.num_parameters(only_trainable=True):,}", best_device())

    def decode(name: str) -> Arrays:
        examples = splits[name]
        inputs = fixed_inputs(model, examples.source.inputs(examples.rows, processor))
        return spool(inputs, len(examples), out, f"Reading {name}") | {"labels": examples.labels}

    def score(prediction: EvalPrediction) -> dict[str, float]:
        return score_logits(prediction.predictions, prediction.label_ids)

    arrays = {name: decode(name) for name in splits}  # the test split too, so that a bad file stops the run now
    train_set = BatchedArrays(arrays["train"], augmentation=recipe.augmentation, seed=recipe.seed)
    history = fit(model, train_set, BatchedArrays(arrays["validation"]), recipe, out, score)

    scored = [name for name in ("validation", "test") if name in splits]
    logits = {
        name: compute_logits(model, in_chunks(arrays[name], recipe.training.batch_size), len(splits[name]))
        for name in scored
    }
    record["results"] = {name: score_logits(logits[name], splits[name].labels) for name in scored}
    record["history"] = history
    report = classification_report(out.resolve().name, record, splits["validation"], logits["validation"], processor)
    with finishing(out, record, recipe, model, processor) as folder:
        np.save(folder / TRAINED_ON, splits["train"].keys)
        (folder / "report.html").write_text(report, encoding="utf-8")
