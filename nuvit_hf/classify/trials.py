"""Short trials that choose what a recipe leaves open: the kind of token, and the changes that keep an image's class.

Each trains for a fixed number of steps and is judged on the validation split, so that runs repeat. A change is judged
without training on it: the trial's model is shown the validation images with that change, and must still tell every
pair of classes apart about as well. A mirror that turns a b into a d fails that, and so does a turn of upright photos.
"""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.augmentation import Augmentation, Draws, MRIAugmentation
from nuvit_hf.classify.fitting import Candidates, ClassifierFitting
from nuvit_hf.classify.inference import compute_logits
from nuvit_hf.classify.recipe import MANY_EPOCHS, ClassificationRecipe
from nuvit_hf.metrics.separation import Separations
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import content_key
from nuvit_hf.train.processes import on_main
from nuvit_hf.train.recipe import Settings
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.stages import stage

logger = logging.getLogger(__name__)

_SHARE = 0.06  # of the shortest candidate's examples, for each trial
_FEWEST_STEPS = 40
_COSTLY_SIDE, _FEWEST_COSTLY_STEPS = 128, 100  # trials on larger pictures, or on tiles, see fewer of them
_JUDGED = (300, 2000)  # the fewest and most validation examples; between them, a sixth of a trial's examples
_FEWEST_JUDGED = 5  # of a rare class, where the validation split has as many
_UNCHANGED, _MIRROR, _TURNS = "unchanged", "mirror", "quarter turns"
_UNDERSAMPLING = MRIAugmentation(acceleration=8, lowest_acceleration=3, coils=4, share=0.4)
_SMALL_CHANGES: Settings = {"tilt": 10, "zoom": 0.1, "contrast": 0.2}
_KEPT = 0.6  # of each pair's separation, under a change that is safe
_SURELY_TILED = 4  # without trials, pictures that are this oblong get tiles
_SETTLED = 0.9  # a winner with this balanced accuracy ends the trials
_PERFECT = 0.99
_CALM_FRACTION = 0.15
# Spoke tokens learn fast, but often level off first. So they must lead clearly.
_LEAD = 2.0  # the factor in the odds of a right answer
_SURE = 2.0  # standard errors


class Trial(NamedTuple):
    """A short run's `(N, classes)` logits for the validation examples with `(N,)` labels, under each change."""

    logits: dict[str, NDArray[np.float32]]
    labels: NDArray[np.int64]

    def separations(self, change: str = _UNCHANGED) -> Separations:
        return Separations.of(self.logits[change], self.labels)

    @property
    def is_right(self) -> NDArray[np.bool_]:
        return self.logits[_UNCHANGED].argmax(1) == self.labels

    @property
    def weights(self) -> NDArray[np.float64]:
        """`(N,)` weights with a sum of 1, by which all classes count alike."""
        counts = np.bincount(self.labels)
        return 1 / counts[self.labels] / np.count_nonzero(counts)

    @property
    def balanced_accuracy(self) -> float:
        return float(self.weights @ self.is_right)

    @property
    def judges_every_class(self) -> bool:
        """Whether no class has too few validation examples to show what a turn does to it."""
        return len(self.separations().members) == self.logits[_UNCHANGED].shape[1]

    def is_spoiled_by(self, change: str) -> bool:
        return self.separations().spoiled_in(self.separations(change), _KEPT)

    def surely_beats(self, other: "Trial") -> bool:
        """Tell whether it leads beyond chance, or tells apart a pair of classes that the other does not."""
        gains = self.weights * (self.is_right.astype(int) - other.is_right)
        is_sure = gains.sum() > _SURE * np.linalg.norm(gains)
        return bool(is_sure) or self.separations().spoiled_in(other.separations(), _KEPT, enough=1)

    def clearly_beats(self, other: "Trial") -> bool:
        """Tell whether it leads by far, beyond chance, and tells apart every pair of classes that the other does."""
        chance, gains = 1 / len(np.unique(self.labels)), self.weights * (self.is_right.astype(int) - other.is_right)
        ours, theirs = self.balanced_accuracy, other.balanced_accuracy
        leads = (ours - chance) * (1 - theirs) > _LEAD * (theirs - chance) * (1 - ours)
        is_sure = gains.sum() > _SURE * np.linalg.norm(gains)
        return bool(leads and is_sure) and not other.separations().spoiled_in(self.separations(), _KEPT, enough=1)


def _changed(batch: Batch, change: str, numbers: NDArray[np.float32]) -> Batch:
    """Apply a change to every image of a batch, with a row of `Draws` for each example."""
    images, numbers = batch["pixel_values"], np.repeat(numbers, np.asarray(batch.get("slice_counts", 1)), 0)
    if change == _MIRROR:
        images = images.flip(-1)
    elif change == _TURNS:
        quarters = 1 + (3 * Draws(*numbers.T).tilt).astype(int)
        images = torch.stack([image.rot90(int(n), (1, 2)) for image, n in zip(images, quarters, strict=True)])
    elif change != _UNCHANGED:
        images = Augmentation(**{change: _SMALL_CHANGES[change]}).apply(images, numbers)
    return batch | {"pixel_values": images}


class Trials:
    """Runs trials of `examples` each on the inputs of a `fitting`, and keeps their results in a folder.

    Args:
        usable: Which of the validation examples may judge them.
    """

    def __init__(self, fitting: ClassifierFitting, usable: NDArray[np.bool_], examples: float, folder: Path) -> None:
        self.fitting, self.examples, self.folder = fitting, examples, folder
        labels = fitting.splits["train"].labels
        sample = sample_rows(np.arange(len(labels)), math.ceil(examples))
        self.trained = np.union1d(sample, np.unique(labels, return_index=True)[1])  # no class is left out
        places, labels = np.flatnonzero(usable), fitting.splits["validation"].labels
        self.judged = sample_rows(places, int(np.clip(examples / 6, *_JUDGED)))
        rare = np.flatnonzero(np.bincount(labels[self.judged], minlength=labels.max() + 1) < _FEWEST_JUDGED)
        for label in rare[: _JUDGED[0]]:
            self.judged = np.union1d(self.judged, places[labels[places] == label][:_FEWEST_JUDGED])

    def shortened(self, recipe: ClassificationRecipe) -> ClassificationRecipe:
        """Return a recipe's trial. It takes smaller batches, to have more steps."""
        batch_size = recipe.training.batch_size
        settings: Settings = {"batch_size": max(batch_size // 2, min(batch_size, 16)), "patience": None}
        cost = recipe.data.tiles * max(1, recipe.model["image_size"] / _COSTLY_SIDE) ** 2
        fewest = min(self.examples, _FEWEST_COSTLY_STEPS * settings["batch_size"])
        settings["epochs"] = max(self.examples / cost, fewest) / len(self.trained)
        model = dict(recipe.model)
        if "norm_group_size" in model:
            model["norm_group_size"] = max(1, model["norm_group_size"] * settings["batch_size"] // batch_size)
        data, training = (
            recipe.data.model_copy(update={"task": "classification"}),
            recipe.training.model_copy(update=settings),
        )
        return recipe.model_copy(update={"model": model, "training": training, "data": data})

    def run(self, name: str, recipe: ClassificationRecipe, changes: list[str]) -> Trial:
        """Train a short run unless its result is saved, and show it the validation examples under these changes."""
        # Another device has other defaults, so a run that resumes there must not take up this trial.
        settings = (
            f"{recipe.model_dump(exclude={'training': {'gradient_accumulation_steps'}})} {self.examples} {changes}"
        )
        folder = self.folder / f"{content_key(settings.encode()):x}"
        saved, logits = folder / "logits.safetensors", {}
        if not on_main(saved.exists):
            logger.info("Trying %s", name)
            recipe = self.shortened(recipe)
            fitting = self.fitting.for_recipe(recipe, folder, {"train": self.trained, "validation": self.judged})
            fitting.fit(["train"], recipe, folder, watched=1)
            logits = {change: torch.from_numpy(self._logits(fitting, change)) for change in [_UNCHANGED, *changes]}
        found = stage(saved, lambda: logits, torch.device("cpu"))
        labels = self.fitting.splits["validation"].labels[self.judged]
        return Trial({change: values.numpy() for change, values in found.items()}, labels)

    @staticmethod
    def _logits(fitting: ClassifierFitting, change: str) -> NDArray[np.float32]:
        split = fitting.decoded["validation"]
        numbers = np.random.default_rng(0).random((len(split), len(Draws._fields)), np.float32)

        def read(places: Rows) -> Batch:
            return _changed(split.take(split.rows[places]), change, numbers[places])

        return compute_logits(fitting.model, partial(map, read), np.arange(len(split)), fitting.schedule.batch_size)


def _safe_augmentation(trial: Trial) -> Settings:
    """Return the augmentation of the changes that a trial shows to be safe.

    A trial cannot speak for classes that it does not yet tell apart. So all but quarter turns stop before the run ends,
    and if there are such classes, quarter turns are left out and too few images are mirrored to hide their side.
    """
    learned = trial.separations().learned_share
    safe = {change for change in trial.logits if change != _UNCHANGED and not trial.is_spoiled_by(change)}
    if learned < 0.5 or not safe - {_TURNS}:
        return {}
    chosen: Settings = {name: value for name, value in _SMALL_CHANGES.items() if name in safe}
    is_sure = learned == 1 and trial.judges_every_class
    if is_sure and {_MIRROR, _TURNS} <= safe:
        chosen["turn"] = True
    elif _MIRROR in safe:
        chosen["mirror"] = 0.5 if is_sure else 0.25
    return chosen | {"calm_fraction": _CALM_FRACTION}


def _augmented(recipe: ClassificationRecipe, changes: Settings) -> ClassificationRecipe:
    return recipe.model_copy(update={"augmentation": recipe.augmentation.model_copy(update=changes)})


def choose_by_trials(
    candidates: Candidates,
    chooses_augmentation: bool,
    fitting: ClassifierFitting,
    usable: NDArray[np.bool_],
    folder: Path,
) -> tuple[ClassificationRecipe, dict[str, Any]]:
    """Return the recipe to train, and a record of how it was chosen, which is empty if there were no trials.

    Args:
        fitting, usable, folder: Those of `Trials`.
    """
    recipes, (name, *others) = candidates.recipes | candidates.with_phase, candidates.recipes
    shortest = min(x.training.epochs for x in recipes.values()) * len(fitting.splits["train"])
    recipes |= candidates.finer
    trials, done = Trials(fitting, usable, _SHARE * shortest, folder), dict[str, Trial]()
    steps = math.ceil(trials.examples / trials.shortened(recipes[name]).training.batch_size)
    is_open = len(recipes) > 1 or chooses_augmentation or candidates.may_undersample
    if steps < _FEWEST_STEPS or not is_open:
        return next((x for x in candidates.finer.values() if x.data.tiles >= _SURELY_TILED), recipes[name]), {}

    def run(name: str) -> Trial:
        changes = [_MIRROR]
        if not recipes[name].config(None).tokens.turns_with_image:
            is_long = recipes[name].training.epochs >= MANY_EPOCHS  # a short run only loses time to these
            is_long &= recipes[name].data.task != "regression"  # zoom would change a size, and stay in its quartile
            changes += [_TURNS, *(_SMALL_CHANGES if is_long and chooses_augmentation else ())]
        done[name] = trials.run(name, recipes[name], changes)
        return done[name]

    first = run(name)
    if candidates.with_phase:
        # Magnitudes, or else a local phase, can be had from more kinds of file. So what needs more must be needed.
        families = [list(candidates.recipes), list(candidates.with_phase)]
        run(families[1][0])
        less, more = families[::-1] if recipes[name].model["full_turn"] else families
        is_needed = done[more[0]].surely_beats(done[less[0]]) or not done[less[0]].separations().learned_share
        name, *others = more if is_needed else less
        first = done[name]
    for finer in candidates.finer if first.balanced_accuracy < _PERFECT else ():
        if run(finer).surely_beats(first) or not first.separations().learned_share:
            name, others, first = finer, others if not done[finer].separations().learned_share else [], done[finer]
    is_upright = _TURNS in first.logits and first.is_spoiled_by(_TURNS)
    for other in others if first.judges_every_class and not is_upright else ():
        if run(other).clearly_beats(first) and done[other].balanced_accuracy > done[name].balanced_accuracy:
            name = other
            if done[name].balanced_accuracy >= _SETTLED:
                break
    recipe, trial = recipes[name], done[name]
    augmentation = _safe_augmentation(trial) if chooses_augmentation else {}
    unsafe = [change for change in trial.logits if change != _UNCHANGED and trial.is_spoiled_by(change)]
    if candidates.may_undersample:
        sparse = f"{name} with undersampling"
        done[sparse] = trials.run(sparse, _augmented(recipe, {"mri": _UNDERSAMPLING}), [])
        if trial.surely_beats(done[sparse]):
            unsafe.append("undersampling")
        else:
            augmentation["mri"] = _UNDERSAMPLING
    record = {
        "steps": steps,
        "balanced_accuracy": {tried: round(x.balanced_accuracy, 4) for tried, x in done.items()},
        "tokens": name,
        "unsafe": sorted(unsafe),
        "augmentation": {key: x.model_dump() if key == "mri" else x for key, x in augmentation.items()},
    }
    return _augmented(recipe, augmentation), record
