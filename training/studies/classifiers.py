"""One run of a classification study."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from resnet import ResNetClassifier
from study import SCORED, Job, Row
from transformers import set_seed

from nuvit_hf.classify.augmentation import Augmentation
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.fitting import ClassifierFitting, classifier_config, resolve_recipe
from nuvit_hf.classify.inference import compute_logits
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.cryoem.ceiling import ceiling_scores
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.transform import sample_spectrum
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.recipe import Schedule
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.splits import Splits, training_splits

_WATCHED, _SCORED_OF_TRAIN, _BATCH = 16, 1000, 128
CPU = torch.device("cpu")
_OTHER_GRIDS = {"coarser": 0.75, "finer": 1.5}


def _splits(data: Path, diffraction: bool = False) -> Splits:
    if (data / "test" / "truth").is_dir():
        splits = {name: load_splits(data / name, ColumnChoice())["train"] for name in ("train", "test")}
        splits["test"] = replace(splits["test"], groups=None)  # each project numbers its particles from 0
    else:
        has_pictures = (data / "pictures").is_dir() and not diffraction
        splits = load_splits(data / "pictures" if has_pictures else data, ColumnChoice(), diffraction=diffraction)
    return training_splits(splits, str(data), None, seed=0)


def ceiling(data: Path) -> Row:
    """Score a matched filter that is given the true volumes."""
    scores = ceiling_scores(_splits(data)["test"], data / "test" / "truth", CPU)
    return {"uses_poses": True} | {name.replace("ceiling", "test"): value for name, value in scores.items()}


def train(job: Job) -> Row:
    """Train, resuming from the job's folder, and score the splits that its stage may see.

    Decoded inputs are shared between runs. Slice tokens' volumes and features are too, and count as compute.
    """
    settings = job.settings
    splits = _splits(job.data, settings.get("model", {}).get("diffraction", False))
    # Every key is set, since the defaults depend on the encoder.
    schedule = Schedule(**settings["training"], epochs=job.examples / len(splits["train"])).model_dump()
    given = ClassificationRecipe(**settings | {"augmentation": {}, "training": schedule, "trials": False})
    recipe = resolve_recipe(given, splits["train"], None, CPU)
    recipe.augmentation = Augmentation(**settings["augmentation"])  # the study's, for all but particles with poses
    config = classifier_config(recipe, splits["train"].classes)
    uses_poses, start = config.tokens.needs_poses, time.process_time()
    cache = job.cache / f"{config.image_size}_{'slices' if uses_poses else config.resampling}"
    with FileLock(f"{cache}.lock"):
        fitting = ClassifierFitting(splits, recipe, cache, CPU)
        if not (cost := cache / "seconds").exists():
            cost.write_text(str(time.process_time() - start if uses_poses else 0))
    if job.widths:
        set_seed(recipe.seed)
        fitting.model = ResNetClassifier(job.widths, config)
    history = fitting.fit(["train"], recipe, job.folder, _WATCHED)
    row = {
        "uses_poses": uses_poses,
        "parameters": fitting.model.num_parameters(only_trainable=True),
        "epochs": recipe.training.epochs,
        "preparation_seconds": float(cost.read_text()),
        "core_seconds": history[-1]["core_seconds"] + float(cost.read_text()),
    }
    for split in SCORED[job.stage]:
        scores = _score(fitting, split)
        row |= {f"{split}_{name}": scores.get(name, 1.0) for name in ("accuracy", "top5_accuracy")}
    if job.other_grids and config.tokens.reads_spectrum:
        for name, factor in _OTHER_GRIDS.items():
            row[f"{name}_grid_accuracy"] = _score(fitting, "test", factor)["accuracy"]
    return row


def _score(fitting: ClassifierFitting, name: str, grid_factor: float = 1) -> dict[str, float]:
    """Score a split, or a sample of the training split, on a grid with this many times the shells and angles."""
    split = fitting.decoded[name]
    rows = sample_rows(split.rows, _SCORED_OF_TRAIN) if name == "train" else split.rows

    def read(chunk: Rows) -> Batch:
        batch = split.take(chunk)
        if grid_factor == 1:
            return batch
        grid = fitting.model.config.grid
        shells, angles = (round(count * grid_factor) for count in (grid.num_shells, grid.num_angles))
        grid = grid._replace(num_shells=shells, num_angles=angles)
        return batch | {"pixel_values": sample_spectrum(batch["pixel_values"], grid, "auto")}

    return score_logits(compute_logits(fitting.model, partial(map, read), rows, _BATCH), split.arrays["labels"][rows])
