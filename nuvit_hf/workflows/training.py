"""`nuvit train`: labelled data in, a run folder out."""

import logging
from functools import cache
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.copies import KNOWN_EXAMPLES, find_copies, splits_to_score, too_many_copies
from nuvit_hf.classify.fitting import ClassifierFitting, Pretrained, candidate_recipes
from nuvit_hf.classify.inference import Answers
from nuvit_hf.classify.loading import hub_name, load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe, needs_refit
from nuvit_hf.classify.report import classification_report
from nuvit_hf.classify.shortcuts import find_shortcuts
from nuvit_hf.classify.trials import choose_by_trials
from nuvit_hf.cryoem.image_checksums import require_same_images
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions
from nuvit_hf.io.run_records import TRAINED_ON, Record, write_record
from nuvit_hf.metrics.classification import FEWEST_GROUPS, score_intervals, score_rankings
from nuvit_hf.models.devices import Device
from nuvit_hf.report.score_notes import describe_trials, score_notes
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.hardware import enough_memory
from nuvit_hf.train.loop import History
from nuvit_hf.train.processes import go_on_alone, is_main, on_main, together
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, begun_recipe, claim, finishing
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
    seed: int | None = None,
    gradient_accumulation_steps: int | None = None,
    device: Device | None = None,
    **files: Unpack[FileOptions],
) -> dict[str, dict[str, float]]:
    """Train a classifier into the run folder `out`. The same call again resumes it.

    Args:
        data: A Hub name, with ":config" if it has several; parquet files, class folders, a table of files,
            OASIS-1, or a particle file.
        recipe: A YAML file or a mapping. What it leaves out comes from the tables in `train/defaults.py`,
            and from short trials if it says nothing of the tokens and the augmentation.
        from_model: A model to fine-tune. Its architecture replaces the default one.
        label_column, group_by, seed, gradient_accumulation_steps: Override the recipe's.
        device: Such as "cpu", "cuda", "cuda:1" or "mps". By default a GPU, if there is one.
        files: The options of `io.read_particles`, `io.kspace.read_kspace` and `io.diffraction.read_diffraction`,
            such as `diffraction=True`.
    Returns:
        The scores on the "validation" split, and on the "test" split if the data has one that is not all copies.
        Under a launcher, only the main process gets them.
    """
    out, columns = Path(out), {"label_column": label_column or None, "group_by": group_by or None}
    accumulation = {"gradient_accumulation_steps": gradient_accumulation_steps}
    given = read_recipe(recipe, ClassificationRecipe, seed=seed, data=columns, training=accumulation)
    with together(device) as chosen:
        begun = begun_recipe(out, "classification", given)
        known, start = begun or given, None if from_model is None else Pretrained(from_model)
        if known.model.get("diffraction") or (start and start.processor.diffraction):
            files["diffraction"] = True
        found = load_splits(data, ColumnChoice(known.data.label_column, known.data.group_by), out, **files)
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
            counts = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
            logger.info("Data: %s examples in %d classes", counts, len(splits["train"].classes))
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
            logger.info("Recipe:\n%s", resolved.as_yaml(compact=True).rstrip())
            record = record | {
                "hub_data": hub_name(data),
                "grouped_by": list(splits["train"].grouped_by),
                "copies": {name: int(x.sum()) for name, x in copies.items() if x.any()},
                "shortcuts": on_main(lambda: find_shortcuts(splits["train"], fitting.processor.takes_complex_images)),
            }
            for note in score_notes(record):
                logger.warning(note)
            scored = {name: ~x for name, x in copies.items() if not x.all()}
            return _run(fitting, resolved, out, record, scored, pixel_keys)


def _with_refit(given: ClassificationRecipe, found: Splits, splits: Splits, data: str | Path) -> ClassificationRecipe:
    """Decide on `data.refit`. `found` are the data's own splits, and `splits` those with one held out."""
    if "validation" in found and (given.data.refit or given.data.validation_fraction):
        name = "refit" if given.data.refit else "validation_fraction"
        raise InputError(f"{data} has a validation split of its own, which is kept as it is. Drop data.{name}.")
    is_ours = "validation" not in found and not given.data.validation_fraction
    return given.over({"data": {"refit": is_ours and needs_refit({name: len(x) for name, x in splits.items()})}})


def _intervals(examples: Examples, answers: Answers) -> Record:
    """Resample the groups if there are enough of them, and otherwise the examples."""
    count = None if examples.groups is None else len(np.unique(examples.groups))
    groups = np.arange(len(examples)) if examples.groups is None or (count or 0) < FEWEST_GROUPS else examples.groups
    return {"groups": count, "scores": score_intervals(answers["label"], examples.labels, examples.grade_names, groups)}


def _run(
    fitting: ClassifierFitting,
    recipe: ClassificationRecipe,
    out: Path,
    record: Record,
    scored: dict[str, NDArray[np.bool_]],
    pixel_keys: dict[str, NDArray[np.uint64]],
) -> Record:
    """Train, finish the run folder and return the scores of the `scored` examples. Only the main process gets them."""
    model, processor, splits, trained_on = fitting.model, fitting.processor, fitting.splits, ["train"]
    logger.info("Model: %s trained parameters on %s", f"{model.num_parameters(only_trainable=True):,}", model.device)
    history = fitting.fit(trained_on, recipe, out, scored["validation"])
    answers = {"validation": fitting.answers("validation")[scored["validation"]]}
    if recipe.data.refit:
        logger.info("Training further, with the validation split added")
        trained_on, shorter = ["train", "validation"], {"epochs": recipe.training.epochs / 2}
        again = recipe.model_copy(update={"training": recipe.training.model_copy(update=shorter)})
        history = _continued(history, fitting.fit(trained_on, again, out / CHECKPOINTS / "refit"))

    if "test" in scored:
        answers["test"] = fitting.answers("test")[scored["test"]]
    if not go_on_alone():
        return {}
    held = {name: splits[name].select(scored[name]) for name in answers}
    record["results"] = {
        name: score_rankings(answers[name]["label"], x.labels, x.grade_names) for name, x in held.items()
    }
    record["intervals"] = {name: _intervals(x, answers[name]) for name, x in held.items()}
    record["history"] = history
    report = classification_report(
        out.resolve().name, record, held["validation"], answers["validation"], model, processor
    )
    with finishing(out, record, recipe, model, fitting.trained_processor(recipe)) as folder:
        np.save(folder / TRAINED_ON, np.concatenate([splits[name].keys for name in trained_on]))
        if pixel_keys:
            validated = np.concatenate([splits["validation"].keys, pixel_keys["validation"]])
            np.savez(
                folder / KNOWN_EXAMPLES,
                trained=np.concatenate([pixel_keys[x] for x in trained_on]),
                validated=validated,
            )
        (folder / "report.html").write_text(report, encoding="utf-8")
    return record["results"]


def _continued(first: History, second: History) -> History:
    """Join the logs of a run and its refit, less the refit's scores on examples that it was trained on."""
    counters = ("epoch", "step", "seconds", "core_seconds")
    return first + [x | {name: x[name] + first[-1][name] for name in counters} for x in second if "eval_loss" not in x]
