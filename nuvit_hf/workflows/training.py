"""`nuvit train`: labelled data in, a run folder out."""

import logging
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Unpack

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.copies import find_copies, splits_to_score, too_many_copies
from nuvit_hf.classify.fitting import ClassifierFitting, Pretrained, candidate_recipes
from nuvit_hf.classify.loading import hub_name, load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe, needs_refit
from nuvit_hf.classify.runs import CrossValidation, Run, train_once
from nuvit_hf.classify.shortcuts import find_shortcuts
from nuvit_hf.classify.trials import choose_by_trials
from nuvit_hf.cryoem.image_checksums import require_same_images
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions
from nuvit_hf.io.run_records import write_record
from nuvit_hf.models.devices import Device
from nuvit_hf.report.score_notes import describe_recipe, describe_trials, score_notes
from nuvit_hf.train.examples import TaskName
from nuvit_hf.train.hardware import enough_memory
from nuvit_hf.train.loop import Reporting
from nuvit_hf.train.processes import is_main, on_main, together
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, begun_recipe, claim
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import Splits

logger = logging.getLogger(__name__)


@enough_memory("Lower model.image_size in a recipe, and train into a new --out.")
def train(
    data: str | Path,
    out: str | Path,
    recipe: SettingsSource = None,
    *,
    from_model: str | Path | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    task: TaskName | None = None,
    folds: int | None = None,
    epochs: float | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    settings: Sequence[str] = (),
    report_to: str | Sequence[str] | None = None,
    seed: int | None = None,
    gradient_accumulation_steps: int | None = None,
    device: Device | None = None,
    **files: Unpack[FileOptions],
) -> dict[str, dict[str, float]]:
    """Train a classifier or a regression into the run folder `out`. The same call again resumes it.

    Args:
        data: A Hub name, with ":config" if it has several; parquet files, class folders, a table of files,
            OASIS-1, or a particle file.
        recipe: A YAML file or a mapping. What it leaves out comes from the tables in `train/defaults.py`,
            and from short trials if it says nothing of the tokens and the augmentation.
        from_model: A model to fine-tune. Its architecture replaces the default one.
        task: "classification", "multi_label" or "regression". By default the labels decide.
        folds: Cross-validate on all of the data with this many folds, and then train on all of it.
        settings: Texts such as "training.weight_decay=0.1". They and the other options override the recipe.
        report_to: As for `Trainer`. TensorBoard's files go to the run's folder "tensorboard".
        device: Such as "cpu", "cuda", "cuda:1" or "mps". By default a GPU, if there is one.
        files: The options of `io.read_particles`, `io.kspace.read_kspace` and `io.diffraction.read_diffraction`,
            such as `diffraction=True`.
    Returns:
        The scores on the "validation" split, and on the "test" split if the data has one that is not all copies.
        With `folds`, their means under "cross_validation".
        Under a launcher, only the main process gets them.
    """
    out, name = Path(out), task and task.replace("-", "_")
    given = read_recipe(
        recipe,
        ClassificationRecipe,
        settings,
        seed=seed,
        model={"image_size": image_size},
        data={"label_column": label_column or None, "group_by": group_by or None, "task": name, "folds": folds},
        training={"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
        | {"gradient_accumulation_steps": gradient_accumulation_steps},
    )
    reporting = Reporting.to(report_to, out / "tensorboard")
    with together(device) as chosen:
        begun = begun_recipe(out, "classification", given)
        known, start = begun or given, None if from_model is None else Pretrained(from_model)
        if known.model.get("diffraction") or (start and start.processor.diffraction):
            files["diffraction"] = True
        known_task = known.data.task or ("classification" if begun else None)  # release 0.1.0 had no other
        columns = ColumnChoice(
            known.data.label_column, known.data.group_by, task=known_task, is_pooled=bool(known.data.folds)
        )
        found, validation = load_splits(data, columns, out, **files), None
        if known.data.folds:
            validation = CrossValidation.of(found["train"], known, data)
            splits = validation.splits(0)
        else:
            splits = splits_to_score(found, str(data), known.data.validation_fraction, known.seed)
        candidates = cache(
            lambda: candidate_recipes(_with_refit(given, found, splits, data), splits["train"], recipe, chosen, start)
        )
        resolved = begun or next(iter(candidates().recipes.values()))
        identity = {
            "task": "classification",
            "data": {name: {"count": len(x), "fingerprint": x.fingerprint()} for name, x in splits.items()},
            "start": start and start.fingerprint(),
        }
        with claim(out, identity, given, resolved, chosen) as record:
            require_same_images((x.source for x in splits.values()), out, record)
            if "results" in record:
                logger.info("%s already holds this run, finished.", out)
                return record["results"] if is_main() else {}
            _announce(splits, known.data.folds)
            # The test split is decoded too, so that a bad file stops the run now.
            fitting = ClassifierFitting(splits, resolved, out / CHECKPOINTS, chosen, start)
            pixel_keys = fitting.pixel_keys()
            copies = find_copies({name: x.keys for name, x in splits.items()}, pixel_keys)
            if copies["validation"].all():
                raise too_many_copies(data)
            if resolved.trials and "trials" not in record:
                decoded = fitting.decoded["train"].arrays
                resolved, trials = choose_by_trials(
                    candidates(),
                    given.leaves_augmentation_open,
                    fitting,
                    ~copies["validation"],
                    out / CHECKPOINTS / "trials",
                )
                record = record | {"recipe": resolved.model_dump(), "trials": trials}
                on_main(lambda: write_record(out, record))
                fitting = fitting.for_recipe(resolved, out / CHECKPOINTS)
                pixel_keys = pixel_keys if fitting.decoded["train"].arrays is decoded else fitting.pixel_keys()
            for line in describe_trials(record.get("trials", {})):
                logger.info(line)
            logger.info(describe_recipe(resolved.model_dump(), out / "recipe.yaml"))
            record = record | {
                "hub_data": hub_name(data),
                "grouped_by": list(splits["train"].grouped_by),
                "copies": {name: int(x.sum()) for name, x in copies.items() if x.any()},
                "shortcuts": on_main(lambda: find_shortcuts(splits["train"], fitting.processor.takes_complex_images)),
            }
            for note in score_notes(record):
                logger.warning(note)
            scored = {name: ~x for name, x in copies.items() if not x.all()}
            run = Run(resolved, out, record, reporting)
            return validation.run(run, fitting) if validation else train_once(run, fitting, scored, pixel_keys)


def _announce(splits: Splits, folds: int | None) -> None:
    train, counts = splits["train"], ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    counts = f"{folds} folds of {sum(map(len, splits.values())):,}" if folds else counts
    if train.targets is None:
        logger.info("Data: %s examples in %d classes", counts, len(train.classes))
    elif train.task == "multi_label":
        logger.info("Data: %s examples, each with any of %d labels", counts, len(train.classes))
    else:
        ends = train.targets.min(), train.targets.max()
        logger.info("Data: %s examples, with %s from %.4g to %.4g", counts, train.classes[0], *ends)
    if train.label_column:
        logger.info(
            "Task: %s, from the column %s. --task chooses another.", train.task.replace("_", "-"), train.label_column
        )


def _with_refit(given: ClassificationRecipe, found: Splits, splits: Splits, data: str | Path) -> ClassificationRecipe:
    """Decide on `data.refit`. `found` are the data's own splits, and `splits` those with one held out."""
    if given.data.folds:
        for name in ("data.refit", "data.validation_fraction", "training.patience"):
            if attrgetter(name)(given):
                raise InputError(
                    f"{name} does not go with --folds, whose held-out fold must stay unseen. Leave it out."
                )
        return given.over({"data": {"refit": False}})
    if "validation" in found and (given.data.refit or given.data.validation_fraction):
        name = "refit" if given.data.refit else "validation_fraction"
        raise InputError(f"{data} has a validation split of its own, which is kept as it is. Drop data.{name}.")
    is_ours = "validation" not in found and not given.data.validation_fraction
    return given.over({"data": {"refit": is_ours and needs_refit({name: len(x) for name, x in splits.items()})}})
