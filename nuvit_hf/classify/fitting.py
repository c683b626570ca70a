"""From labelled splits and a recipe to a fitted classifier, new or from a trained model's weights."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from transformers import set_seed

from nuvit_hf.classify.augmentation import Draws, at_any_angle
from nuvit_hf.classify.copies import pixel_keys
from nuvit_hf.classify.inference import Keep, all_logits, class_names, compute_logits, fixed_inputs
from nuvit_hf.classify.recipe import (
    ClassificationRecipe,
    classification_defaults,
    finer_reading,
    for_fine_tuning,
    spoke_candidates,
)
from nuvit_hf.classify.scoring import MOST_SCORES, Readout
from nuvit_hf.classify.sources import ACCELERATION, ImageSource
from nuvit_hf.cryoem.class_volumes import slice_classifier
from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.classification import RANKED, score_rankings
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.train.batches import Batch, BatchedArrays
from nuvit_hf.train.examples import PROBLEM_TYPES, Examples, Survey
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.loop import History, Reporting, Task, fit
from nuvit_hf.train.recipe import MODEL_SETTINGS, Settings, ignored, unused_settings
from nuvit_hf.train.rows import Arrays, Rows, sample_rows
from nuvit_hf.train.saved_models import load_any_model
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import Splits
from nuvit_hf.train.stages import sweep

_LARGEST_GROUP = 64
_LARGEST_WEIGHT = 20  # beyond this, a class of one or two examples would steer the whole run


class Pretrained:
    """A model to start from."""

    def __init__(self, name: str | Path) -> None:
        self.name, (self.model, self.processor) = name, load_any_model(name)
        if self.model.config.tokens.needs_poses or isinstance(self.model, NUViTForReconstruction):
            raise InputError(
                f"{name} holds the volumes of one molecule, which do not carry over. Train without --from."
            )

    def settings(self, chosen: Settings) -> Settings:
        """Return its model settings under those `chosen`."""
        config = self.model.config
        left_out = {*unused_settings(config.token_kind), "norm_group_size"}  # that follows the new batch size
        settings = {name: getattr(config, name) for name in MODEL_SETTINGS if name not in left_out}
        try:
            return settings | config.resized(chosen.get("image_size", config.image_size)) | chosen
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from error

    def fingerprint(self) -> str:
        """Identify the weights."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:16]

    @torch.no_grad()
    def classifier(self, config: NUViTConfig) -> NUViTForImageClassification:
        """Return a model with this encoder. Its head is new, except for classes that keep their names."""
        model = NUViTForImageClassification(config)
        ours, theirs = model.nuvit.state_dict(), self.model.base_model.state_dict()
        # A new search for the centre starts as a plain blur, and so needs no training to fit the other weights.
        theirs = {name: x for name, x in ours.items() if ".centring." in name} | theirs
        changed = {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}
        if changed or config.num_attention_heads != self.model.config.num_attention_heads:
            raise InputError(
                f"The recipe changes the architecture, so {self.name}'s weights do not fit. Leave that out."
            )
        model.nuvit.load_state_dict(theirs)
        is_alike = self.model.config.problem_type in (None, config.problem_type) and config.problem_type != "regression"
        if isinstance(self.model, NUViTForImageClassification) and is_alike:
            for old, name in enumerate(class_names(self.model.config)):
                if (new := config.label2id.get(name)) is not None:
                    for target, source in zip(
                        model.classifier.parameters(), self.model.classifier.parameters(), strict=True
                    ):
                        target[new] = source[old]
        return model


class Candidates(NamedTuple):
    """What trials may choose from.

    Attributes:
        recipes: By the names of their tokens. The first is the default.
        with_phase: The same for k-space or complex images that are read with their local phase, if that is open.
        finer: The same for pictures that are read in tiles or at a larger size, if resizing loses much of them.
        may_undersample: Whether training on simulated undersampling is open.
    """

    recipes: dict[str, ClassificationRecipe]
    with_phase: dict[str, ClassificationRecipe]
    finer: dict[str, ClassificationRecipe]
    may_undersample: bool


def resolve_recipe(
    given: ClassificationRecipe,
    examples: Examples,
    origin: SettingsSource,
    device: torch.device,
    start: Pretrained | None = None,
) -> ClassificationRecipe:
    """Complete a recipe with the defaults for these training examples. `origin` is what it was read from."""
    return next(iter(candidate_recipes(given, examples, origin, device, start).recipes.values()))


def candidate_recipes(
    given: ClassificationRecipe,
    examples: Examples,
    origin: SettingsSource,
    device: torch.device,
    start: Pretrained | None = None,
) -> Candidates:
    """Return `resolve_recipe`, and any others that trials may prefer."""
    survey = examples.source.survey(examples.rows)
    survey = survey._replace(num_slices=min(survey.num_slices, given.data.num_slices))
    if given.data.centre_by_shifts is not None:
        survey = survey._replace(has_shifts=given.data.centre_by_shifts)
    if start and start.processor.tiles > 1:
        given = given.over({"data": {"tiles": start.processor.tiles}})
    if start and given.data.local_phase is None and start.processor.local_phase:
        given = given.over({"data": {"local_phase": True}})

    def family(given: ClassificationRecipe, ending: str = "") -> dict[str, ClassificationRecipe]:
        first = _completed(given, {}, survey, examples, origin, device, start)
        recipes = {first.model["token_kind"].replace("_", " ") + ending: first}
        if first.trials and given.leaves_tokens_open and not start:
            for name, model in spoke_candidates(survey, first.model["image_size"]).items():
                recipes[name + ending] = _completed(given, model, survey, examples, origin, device, start)
        return recipes

    recipes, with_phase, is_mri = family(given), {}, survey.kind == "scans"
    first = next(iter(recipes.values()))
    is_phase_open = first.trials and survey.has_phase and given.data.local_phase is None and not start
    if is_phase_open and "full_turn" not in given.model:
        with_phase = family(given.over({"data": {"local_phase": True}}), " with local phase")
    may_undersample = is_mri and "augmentation.mri" not in given.said() and not given.model.get("full_turn")
    is_size_open = first.trials and not (start or given.model or "data.tiles" in given.said())
    finer = {}
    if is_size_open and (reading := finer_reading(survey, first)):
        finer = dict([next(iter(family(given.over(reading[1]), f" {reading[0]}").items()))])
    return Candidates(recipes, with_phase, finer, may_undersample)


def _completed(
    given: ClassificationRecipe,
    model: Settings,
    survey: Survey,
    examples: Examples,
    origin: SettingsSource,
    device: torch.device,
    start: Pretrained | None,
) -> ClassificationRecipe:
    chosen = start.settings(given.model) if start else model | given.model
    if survey.is_particles and not survey.has_shifts and chosen.get("spoke_stem") in ("object", "both"):
        chosen = chosen | {"find_centre": True} | given.model  # also for a model that began on centred particles
    if given.data.tiles > 1:
        side = round(survey.side / given.data.tiles**0.5)
        survey = survey._replace(num_slices=given.data.tiles, side=side)
    if given.data.local_phase:
        survey = survey._replace(is_complex=True)
    if chosen.get("diffraction", survey.kind == "patterns") != (survey.kind == "patterns"):
        raise InputError("--diffraction does not fit this recipe or --from model. Use it for all of them, or for none.")
    epochs = given.training.epochs if "training.epochs" in given.said() else None
    defaults = classification_defaults(survey, len(examples), device, chosen, epochs)
    defaults["trials"] = given.leaves_tokens_open and given.leaves_augmentation_open and not survey.is_particles
    defaults["trials"] &= examples.task != "multi_label"  # they judge by one class for each example
    defaults["calibrate"], defaults["data"] = (
        examples.task != "regression",
        defaults.get("data", {}) | {"task": examples.task},
    )
    if examples.task != "classification":
        defaults["training"] |= {"label_smoothing": 0.0, "class_balance": 0.0}
        for name in {"training.label_smoothing", "training.class_balance"} & set(given.said()):
            if getattr(given.training, name.partition(".")[2]):
                raise ignored(origin, name, "it is for one class an example")
    recipe = given.over(for_fine_tuning(defaults, chosen) if start else defaults)
    if recipe.model.get("stem_kind") == "pyramid" or recipe.model.get("spoke_stem") in ("peaks", "both"):
        # Batch norm's groups divide half a batch, so that two processes, or two parts of it, learn what one does.
        images = math.ceil(recipe.training.batch_size / 2) * survey.num_slices
        recipe.model.setdefault("norm_group_size", _LARGEST_GROUP if images % _LARGEST_GROUP == 0 else images)
    config = classifier_config(recipe, examples.classes, origin)
    given.refuse_ignored(config, survey, origin)
    if recipe.augmentation.mri and ((config.full_turn and not recipe.data.local_phase) or survey.is_particles):
        raise InputError("augmentation.mri takes magnitude images, which this data does not hold. Leave it out.")
    return recipe


def classifier_config(
    recipe: ClassificationRecipe, classes: Sequence[str], origin: SettingsSource = None
) -> NUViTConfig:
    """Return the config of a recipe's model for these classes."""
    return recipe.config(
        origin,
        id2label=dict(enumerate(classes)),
        label2id={name: number for number, name in enumerate(classes)},
        problem_type=PROBLEM_TYPES[recipe.data.task or "classification"],
        symmetric_labels=list(classes) if recipe.augmentation.average_flips else None,
    )


def classification_task(
    recipe: ClassificationRecipe, labels: NDArray[Any], classes: Sequence[str], black: float, device: torch.device
) -> Task:
    """Return the task of learning these `(N,)` training labels from augmented images, in which no signal is `black`.

    For one class an example, the loss is smoothed cross-entropy, weighted for the labels' imbalance so that the mean
    weight is 1. torch's own class weights would weight the smoothing too, which makes a rare class the answer to
    everything. Other tasks have `(N, classes)` labels: zeros and ones, or a quantity in standard deviations.
    """
    schedule, config, is_exclusive = recipe.training, recipe.config(None), labels.ndim == 1
    counts = torch.from_numpy(np.bincount(labels) if is_exclusive else np.ones(1)).float()
    weights = (counts.max() / counts).pow(schedule.class_balance).clamp(max=_LARGEST_WEIGHT)
    weights = (weights * (counts.sum() / (weights @ counts))).to(device)

    def loss(outputs: Any, batch: Batch) -> torch.Tensor:
        logits, truth = outputs.logits.float(), batch["labels"]
        if not is_exclusive:
            return (mse_loss if recipe.data.task == "regression" else binary_cross_entropy_with_logits)(logits, truth)
        each = cross_entropy(logits, truth, reduction="none", label_smoothing=schedule.label_smoothing)
        return (each * weights[truth.clamp(max=len(weights) - 1)]).mean()

    def draw(_: np.random.Generator, epoch: int, count: int) -> NDArray[np.float32]:
        return np.random.default_rng([recipe.seed, epoch]).random((count, len(Draws._fields)), np.float32)

    def augment(batch: Batch, draws: NDArray[np.float32], epoch: int) -> Batch:
        if "pixel_values" not in batch:
            return batch
        augmentation = recipe.augmentation.at(epoch / schedule.epochs)
        images = augmentation.apply(batch["pixel_values"], draws, black)
        return batch | {
            "pixel_values": at_any_angle(images, draws, config) if config.tokens.turns_with_image else images
        }

    def rank(logits: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return logits.topk(min(RANKED, logits.shape[1])).indices

    if not is_exclusive:
        return Task(loss, draw, augment)
    return Task(loss, draw, augment, lambda found: score_rankings(found.predictions, found.label_ids, classes), rank)


class ClassifierFitting:
    """A new `model` on a device, its `processor`, and every split's `decoded` inputs, kept in the folder `cache`."""

    def __init__(
        self,
        splits: Splits,
        recipe: ClassificationRecipe,
        cache: Path,
        device: torch.device,
        start: Pretrained | None = None,
    ) -> None:
        train, config = splits["train"], classifier_config(recipe, splits["train"].classes)
        self.splits, self.schedule, self.start = splits, recipe.training, start
        plain = NUViTImageProcessor.from_config(
            config,
            value_scale=recipe.data.value_scale or "as_stored",
            **recipe.data.model_dump(include={"num_slices", "slice_plane", "field_of_view_mm", "tiles"}),
            centre_by_shifts=bool(recipe.data.centre_by_shifts),
            flip_phases=bool(recipe.data.flip_phases),
            local_phase=bool(recipe.data.local_phase),
        )
        self.processor = plain.with_settings(**train.source.calibrate(train.rows, plain, device))
        if config.tokens.needs_poses:
            set_seed(recipe.seed)
            self.model = slice_classifier(config, train, self.processor, cache / "volumes", device)
        else:
            self.model = self._new_model(config, recipe.seed).to(device)
        self.decoded: dict[str, BatchedArrays] = {}
        self._accelerations: dict[str, float] = {}
        # Trials may choose another size, or the phase.
        folder = f"decoded_{config.image_size}{'_phase' * plain.local_phase}{'_tiles' * (plain.tiles > 1)}"
        folder = folder if recipe.trials else "decoded"
        for name in splits:
            if name not in self.decoded:
                self._decode([x for x in splits if splits[x].source is splits[name].source], cache / folder / name)

    def _new_model(self, config: NUViTConfig, seed: int) -> NUViTForImageClassification:
        set_seed(seed)
        return self.start.classifier(config) if self.start else NUViTForImageClassification(config)

    def for_recipe(
        self, recipe: ClassificationRecipe, cache: Path, places: Mapping[str, Rows] | None = None
    ) -> "ClassifierFitting":
        """Return a fitting of a new model of images, on all splits or on the examples at these `places` of some.

        It shares the decoded inputs, unless it takes others.
        """
        places = places or {name: np.arange(len(split)) for name, split in self.splits.items()}
        splits = {name: self.splits[name].select(own) for name, own in places.items()}
        if recipe.data.task == "classification":  # a regression's trials learn its quartiles
            count = 1 + max(int(x.labels.max()) for x in self.splits.values())
            splits = {name: x.as_strata(count) for name, x in splits.items()}
        config, device = classifier_config(recipe, splits["train"].classes), self.model.device
        if (
            config.image_size != self.model.config.image_size
            or bool(recipe.data.local_phase) != self.processor.local_phase
            or recipe.data.tiles != self.processor.tiles
        ):
            return ClassifierFitting(splits, recipe, cache, device, self.start)
        other = copy(self)
        other.splits, other.schedule, other.processor = splits, recipe.training, self.processor.for_config(config)
        other.decoded = {
            name: BatchedArrays(self.decoded[name].arrays, self.decoded[name].rows[own]) for name, own in places.items()
        }
        other.model = self._new_model(config, recipe.seed).to(device)
        return other

    def _decode(self, names: list[str], folder: Path) -> None:
        """Decode splits of one source into the same arrays, so that a refit can take them together."""
        source, parts = self.splits[names[0]].source, [self.splits[name] for name in names]

        def read(chunks: list[Rows]) -> Iterator[Arrays]:
            inputs = fixed_inputs(self.model, source.inputs(chunks, self.processor, self.model.device))
            return ({name: values.numpy(force=True) for name, values in batch.items()} for batch in inputs)

        rows = np.concatenate([part.rows for part in parts])
        arrays = sweep(read, rows, source.chunk_size(self.processor), f"Reading {', '.join(names)}", folder)
        arrays["labels"] = np.concatenate([part.labels for part in parts])
        places = np.split(np.arange(len(rows)), np.cumsum([len(part) for part in parts[:-1]], dtype=int))
        if (accelerations := arrays.pop(ACCELERATION, None)) is not None:
            self._accelerations |= {
                name: float(accelerations[own].max()) for name, own in zip(names, places, strict=True)
            }
        self.decoded |= {name: BatchedArrays(arrays, own) for name, own in zip(names, places, strict=True)}

    def trained_processor(self, recipe: ClassificationRecipe) -> NUViTImageProcessor:
        """Return the processor to save, which knows the sparsest k-space of the training data and its augmentation."""
        simulated = recipe.augmentation.mri.sparsest(self.model.config.image_size) if recipe.augmentation.mri else 1.0
        return self.processor.with_settings(
            max_acceleration=round(max(self._accelerations.get("train", 1), simulated), 2)
        )

    def pixel_keys(self) -> dict[str, NDArray[np.uint64]]:
        """Return each split's keys, from its decoded images. Particles have none."""

        def keys(split: BatchedArrays, step: int) -> NDArray[np.uint64]:
            return sweep(
                lambda chunks: ({"keys": pixel_keys(split.take(x))} for x in chunks), split.rows, step, "Comparing"
            )["keys"]

        if not isinstance(source := self.splits["train"].source, ImageSource):
            return {}
        return {name: keys(split, source.chunk_size(self.processor)) for name, split in self.decoded.items()}

    def fit(
        self,
        names: Sequence[str],
        recipe: ClassificationRecipe,
        folder: Path,
        watched: int | NDArray[np.bool_] | None = None,
        reporting: Reporting | None = None,
    ) -> History:
        """Train on these splits of one source, with checkpoints in `folder`.

        The log scores the `watched` examples of the validation split: the first so many, or those under a mask.
        """
        arrays, rows = self._with_targets(names), np.concatenate([self.decoded[name].rows for name in names])
        black = -self.processor.image_mean[0] / self.processor.image_std[0]
        task = classification_task(
            recipe, arrays["labels"][rows], self.splits["train"].grade_names, black, self.model.device
        )
        places = watched if isinstance(watched, np.ndarray) else slice(watched)
        validation = BatchedArrays(self._with_targets(["validation"]), self.decoded["validation"].rows[places])
        return fit(self.model, task, BatchedArrays(arrays, rows), validation, recipe, folder, reporting or Reporting())

    def _with_targets(self, names: Sequence[str]) -> Arrays:
        """Return the arrays of these splits of one source, with the labels that the task learns."""
        arrays, readout = self.decoded[names[0]].arrays, Readout.of_quantities(self.splits["train"])
        if self.splits["train"].targets is None:
            return arrays
        labels = np.zeros((len(arrays["labels"]), len(self.splits["train"].classes)), np.float32)
        for name in names:
            labels[self.decoded[name].rows] = (np.asarray(self.splits[name].targets) - readout.offset) / readout.scale
        return arrays | {"labels": labels}

    def results(self, name: str, places: Rows, keep: Keep = all_logits) -> NDArray[Any]:
        """Return what is kept of the model's logits for these places of a split."""
        split, model = self.decoded[name], self.model
        step = math.ceil(self.schedule.batch_size / self.schedule.gradient_accumulation_steps)
        return compute_logits(model, lambda x: read_ahead(split.take, x, model.device), split.rows[places], step, keep)

    def readout(self, recipe: ClassificationRecipe, usable: Rows) -> Readout:
        """Return the trained model's `Readout`. It is calibrated at these places of the validation split."""
        train = self.splits["train"]
        if train.task == "regression" or not recipe.calibrate:
            return Readout.of_quantities(train)
        places = sample_rows(usable, MOST_SCORES // len(train.classes))
        return Readout.calibrating(self.results("validation", places), self.splits["validation"].select(places))
