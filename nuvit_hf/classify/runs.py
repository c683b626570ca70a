"""From a fitting to a finished run folder: trained once, or cross-validated and then trained on everything."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.copies import KNOWN_EXAMPLES, find_copies
from nuvit_hf.classify.fitting import ClassifierFitting
from nuvit_hf.classify.folds import PREDICTIONS, all_splits, assign_folds, fold_splits, predictions_table
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.classify.report import classification_report
from nuvit_hf.classify.scoring import Outputs, Readout, baseline, intervals, outputs_of, over_folds, score
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path
from nuvit_hf.io.run_records import TRAINED_ON, Record
from nuvit_hf.io.tables import write_csv
from nuvit_hf.report.score_notes import CROSS_VALIDATION
from nuvit_hf.train.best_weights import load_best
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.loop import Reporting, continued
from nuvit_hf.train.processes import go_on_alone, is_main, on_main
from nuvit_hf.train.run_folder import CHECKPOINTS, finishing
from nuvit_hf.train.splits import Splits, learnable_classes
from nuvit_hf.train.stages import stage

BEST = "best"  # the folder of the model that a stopped run leaves
_MOST_FOLD_LOGITS = 2 * 10**8
_WATCHED_OF_A_FOLD = 128  # examples that the log scores. The whole fold is scored once, at the end
Keys = dict[str, NDArray[np.uint64]]
logger = logging.getLogger(__name__)


class Run(NamedTuple):
    """A run's resolved recipe, its folder, its record so far, and where its log goes."""

    recipe: ClassificationRecipe
    out: Path
    record: Record
    reporting: Reporting

    def finish(
        self,
        fitting: ClassifierFitting,
        trained_on: Sequence[str],
        pixel_keys: Keys,
        unseen: tuple[Examples, Outputs],
        predictions: pd.DataFrame | None = None,
    ) -> Record:
        """Write the model as it is, and the report on some unseen examples. Return the record's results."""
        model, splits = fitting.model, fitting.splits
        report = classification_report(self.out.resolve().name, self.record, *unseen, model, fitting.processor)
        with finishing(self.out, self.record, self.recipe, model, fitting.trained_processor(self.recipe)) as folder:
            np.save(folder / TRAINED_ON, np.concatenate([splits[name].keys for name in trained_on]))
            if pixel_keys:
                validated = np.concatenate([splits["validation"].keys, pixel_keys["validation"]])
                trained = np.concatenate([pixel_keys[name] for name in trained_on])
                np.savez(folder / KNOWN_EXAMPLES, trained=trained, validated=validated)
            if predictions is not None:
                write_csv(folder / PREDICTIONS, predictions)
            (folder / "report.html").write_text(report, encoding="utf-8")
        return self.record["results"]

    @contextmanager
    def keeping_the_best(self, fitting: ClassifierFitting) -> Iterator[None]:
        """If Ctrl-C comes, leave the best weights so far as a model of their own."""
        try:
            yield
        except KeyboardInterrupt:
            if is_main() and load_best(fitting.model, self.out / CHECKPOINTS):
                shutil.rmtree(self.out / BEST, ignore_errors=True)
                readout = Readout.of_quantities(fitting.splits["train"])
                with readout.applied(fitting.model), atomic_path(self.out / BEST) as folder:
                    for part in (fitting.model, fitting.trained_processor(self.recipe)):
                        part.save_pretrained(folder, with_code=False)
                logger.warning("\nThe best model so far is in %s", self.out / BEST)
            raise


def train_once(run: Run, fitting: ClassifierFitting, scored: dict[str, NDArray[np.bool_]], pixel_keys: Keys) -> Record:
    """Train, finish the run folder and return the scores of the `scored` examples. Only the main process gets them."""
    (recipe, out, record, reporting), model, splits, trained_on = run, fitting.model, fitting.splits, ["train"]
    places = {name: np.flatnonzero(mask) for name, mask in scored.items()}

    def outputs_on(name: str) -> Outputs:
        return fitting.results(name, places[name], outputs_of(model.config, len(places[name])))

    logger.info("Model: %s trained parameters on %s", f"{model.num_parameters(only_trainable=True):,}", model.device)
    with run.keeping_the_best(fitting):
        history = fitting.fit(trained_on, recipe, out, scored["validation"], reporting)
        with (readout := fitting.readout(recipe, places["validation"])).applied(model):
            outputs = {"validation": outputs_on("validation")}
        if recipe.data.refit:
            logger.info("Training further, with the validation split added")
            trained_on, shorter = ["train", "validation"], {"epochs": recipe.training.epochs / 2, "patience": None}
            again = recipe.model_copy(update={"training": recipe.training.model_copy(update=shorter)})
            log = fitting.fit(trained_on, again, out / CHECKPOINTS / "refit", reporting=reporting.part("refit"))
            history = continued(history, [x for x in log if "eval_loss" not in x])  # those examples were trained on
    with readout.applied(model):
        outputs |= {"test": outputs_on("test")} if "test" in scored else {}
        if not go_on_alone():
            return {}
        held = {name: splits[name].select(places[name]) for name in outputs}
        record["results"] = {name: score(x, outputs[name]) for name, x in held.items()}
        record["intervals"] = {name: intervals(x, outputs[name]) for name, x in held.items()}
        record["baselines"] = {name: baseline(splits["train"], x) for name, x in held.items()}
        record["history"] = history
        return run.finish(fitting, trained_on, pixel_keys, (held["validation"], outputs["validation"]))


class CrossValidation(NamedTuple):
    """All the examples, and each one's `(N,)` fold, from 0."""

    examples: Examples
    folds: NDArray[np.int64]

    @classmethod
    def of(cls, examples: Examples, recipe: ClassificationRecipe, data: object) -> "CrossValidation":
        """Assign the recipe's number of folds."""
        examples = examples.relabel(learnable_classes(examples, data), "the data")
        if len(examples) * len(examples.classes) > _MOST_FOLD_LOGITS:
            raise InputError(f"{data} has over {_MOST_FOLD_LOGITS:,} examples × classes. Train without --folds.")
        return cls(examples, assign_folds(examples, recipe.data.folds or 0, recipe.seed, data))

    def splits(self, fold: int) -> Splits:
        """Return the splits that hold out a fold."""
        return fold_splits(self.examples, self.folds == fold)

    def run(self, run: Run, first: ClassifierFitting) -> Record:
        """Train on each fold's others, starting with the `first` fitting, and then on all. Finish the run folder."""
        (examples, folds), (recipe, out, record, reporting) = self, run
        count, device = int(folds.max()) + 1, first.model.device
        logits, is_scored = np.zeros((len(examples), len(examples.classes)), np.float32), np.zeros(len(examples), bool)
        for fold in range(count):
            found = self._held_out(run, fold, first)
            logits[folds == fold], is_scored[folds == fold] = found["logits"].numpy(), ~found["copies"].numpy()

        logger.info("Training on all the folds")
        folder = out / CHECKPOINTS / "all"
        fitting = ClassifierFitting(all_splits(examples), recipe, folder, device, first.start)
        history, pixel_keys = fitting.fit(["train"], recipe, folder, 1, reporting.part("all")), fitting.pixel_keys()
        if not go_on_alone():
            return {}
        readout, unseen = Readout.of_quantities(examples), examples.select(is_scored)
        if recipe.calibrate and examples.task != "regression":
            readout = Readout.calibrating(logits[is_scored], unseen)
            logits *= readout.scale
        outputs = outputs_of(fitting.model.config, len(logits))(torch.from_numpy(logits))
        members = [own for fold in range(count) if (own := is_scored & (folds == fold)).any()]
        record["folds"] = [score(examples.select(own), outputs[own]) for own in members]
        means, ends = over_folds(record["folds"])
        record["results"], record["intervals"] = {CROSS_VALIDATION: means}, {CROSS_VALIDATION: {"scores": ends}}
        record["baselines"] = {CROSS_VALIDATION: baseline(examples, unseen)}
        record["copies"] = {} if is_scored.all() else {CROSS_VALIDATION: int((~is_scored).sum())}
        record["history"] = [entry for entry in history if "eval_loss" not in entry]
        with readout.applied(fitting.model):
            table = predictions_table(examples, folds, outputs)
            return run.finish(fitting, ["train"], pixel_keys, (unseen, outputs[is_scored]), table)

    def _held_out(self, run: Run, fold: int, first: ClassifierFitting) -> dict[str, torch.Tensor]:
        """Return a fold's "logits" from a model of the others, and which of it are "copies" of those."""
        folder, found = run.out / CHECKPOINTS / f"fold_{fold + 1}", {}
        if not on_main((saved := folder.with_suffix(".safetensors")).exists):
            logger.info("Fold %d of %d", fold + 1, self.folds.max() + 1)
            fitting = (
                ClassifierFitting(self.splits(fold), run.recipe, folder, first.model.device, first.start)
                if fold
                else first
            )
            watched = _WATCHED_OF_A_FOLD if run.recipe.training.patience is None else None
            fitting.fit(["train"], run.recipe, folder, watched, run.reporting.part(folder.name))
            with Readout.of_quantities(fitting.splits["train"]).applied(fitting.model):
                logits = fitting.results("validation", np.arange(len(fitting.splits["validation"])))
            copies = find_copies({name: x.keys for name, x in fitting.splits.items()}, fitting.pixel_keys())
            found = {"logits": torch.from_numpy(logits), "copies": torch.from_numpy(copies["validation"])}
        found = stage(saved, lambda: found, torch.device("cpu"))
        on_main(lambda: shutil.rmtree(folder, ignore_errors=True))
        return found
