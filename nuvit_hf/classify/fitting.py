"""From labelled splits and a recipe to a fitted classifier, new or from a trained model's weights."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import EvalPrediction, set_seed

from nuvit_hf.classify.inference import class_names, compute_logits, fixed_inputs
from nuvit_hf.classify.recipe import ClassificationRecipe, classification_defaults, for_fine_tuning
from nuvit_hf.cryoem.class_volumes import slice_classifier
from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.batches import BatchedArrays, in_chunks
from nuvit_hf.train.examples import Arrays, Examples
from nuvit_hf.train.hardware import best_device, keep_freed_memory
from nuvit_hf.train.loop import History, fit
from nuvit_hf.train.recipe import MODEL_SETTINGS, Settings
from nuvit_hf.train.saved_models import load_any_model
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import Splits
from nuvit_hf.train.stages import spool

_COPIED_AT_ONCE = 64


class Pretrained:
    """A model to start from."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.model = name, load_any_model(name)[0].cpu()
        if self.model.config.token_kind == "slices" or self.model.config.map_layout:
            raise InputError(
                f"{name} holds the volumes of one molecule, which do not carry over. Train without --from."
            )

    def settings(self, chosen: Settings) -> Settings:
        """Return its model settings under those `chosen`."""
        config = self.model.config
        settings = {name: getattr(config, name) for name in MODEL_SETTINGS}
        return settings | config.resized(chosen.get("image_size", config.image_size)) | chosen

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
        changed = {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}
        if changed or config.num_attention_heads != self.model.config.num_attention_heads:
            raise InputError(
                f"The recipe changes the architecture, so {self.name}'s weights do not fit. Leave that out."
            )
        model.nuvit.load_state_dict(theirs)
        if isinstance(self.model, NUViTForImageClassification):
            for old, name in enumerate(class_names(self.model.config)):
                if (new := config.label2id.get(name)) is not None:
                    for target, source in zip(
                        model.classifier.parameters(), self.model.classifier.parameters(), strict=True
                    ):
                        target[new] = source[old]
        return model


def resolve_recipe(
    given: ClassificationRecipe, examples: Examples, origin: SettingsSource, start: Pretrained | None = None
) -> tuple[ClassificationRecipe, NUViTConfig]:
    """Complete a recipe with the defaults for these training examples. `origin` is what it was read from."""
    survey = examples.source.survey(examples.rows)
    survey = survey._replace(num_slices=min(survey.num_slices, given.data.num_slices))
    chosen = start.settings(given.model) if start else given.model
    defaults = classification_defaults(survey, len(examples), best_device(), chosen)
    recipe = given.over(for_fine_tuning(defaults, chosen) if start else defaults)
    config = recipe.config(
        origin,
        id2label=dict(enumerate(examples.classes)),
        label2id={name: number for number, name in enumerate(examples.classes)},
        problem_type="single_label_classification",
        symmetric_labels=list(examples.classes) if recipe.augmentation.average_flips else None,
    )
    if recipe.augmentation.mri and (config.full_turn or survey.kind.endswith("particles")):
        raise InputError("augmentation.mri takes magnitude images, which this data does not hold. Leave it out.")
    return recipe, config


class ClassifierFitting:
    """A new `model` and its `processor`, with every split's `arrays` decoded into the folder `cache`."""

    def __init__(
        self,
        splits: Splits,
        recipe: ClassificationRecipe,
        config: NUViTConfig,
        cache: Path,
        start: Pretrained | None = None,
    ) -> None:
        keep_freed_memory()
        self.splits, self.cache, self.batch_size = splits, cache, recipe.training.batch_size
        self.processor = NUViTImageProcessor.from_config(
            config,
            value_scale=recipe.data.value_scale or "as_stored",
            **recipe.data.model_dump(include={"num_slices", "slice_plane", "field_of_view_mm"}),
        )
        splits["train"].source.calibrate(splits["train"].rows, self.processor)
        set_seed(recipe.seed)
        if start:
            self.model = start.classifier(config)
        elif config.token_kind == "slices":
            self.model = slice_classifier(config, splits["train"], self.processor, cache / "volumes")
        else:
            self.model = NUViTForImageClassification(config)
        self.arrays = {name: self._decode(name, examples) for name, examples in splits.items()}

    def _decode(self, name: str, examples: Examples) -> Arrays:
        def read(start: int) -> Iterator[Arrays]:
            return fixed_inputs(self.model, examples.source.inputs(examples.rows[start:], self.processor))

        return spool(read, len(examples), self.cache / name, f"Reading {name}") | {"labels": examples.labels}

    def _joined(self, names: Sequence[str]) -> Arrays:
        counts = [len(self.splits[name]) for name in names]

        def read(start: int) -> Iterator[Arrays]:
            starts = (start - np.cumsum([0, *counts[:-1]])).clip(min=0)
            return chain(*(in_chunks(self.arrays[x], _COPIED_AT_ONCE, n) for x, n in zip(names, starts, strict=True)))

        return spool(read, sum(counts), self.cache / "_and_".join(names), "Joining the splits")

    def fit(
        self, names: Sequence[str], recipe: ClassificationRecipe, folder: Path, watched: int | None = None
    ) -> History:
        """Train on these splits, with checkpoints in `folder`. The log scores the first `watched` of validation."""

        def augment(images: torch.Tensor, draws: torch.Tensor, epoch: int) -> torch.Tensor:
            black = -self.processor.image_mean[0] / self.processor.image_std[0]
            return recipe.augmentation.at(epoch / recipe.training.epochs).apply(images, draws, black)

        def score(prediction: EvalPrediction) -> dict[str, float]:
            return score_logits(prediction.predictions, prediction.label_ids, self.splits["train"].classes)

        arrays = self.arrays[names[0]] if len(names) == 1 else self._joined(names)
        validation = BatchedArrays(self.arrays["validation"], np.arange(len(self.splits["validation"]))[:watched])
        train_set = BatchedArrays(arrays, augment=augment, seed=recipe.seed)
        history, classes = fit(self.model, train_set, validation, recipe, folder, score), self.splits["train"].classes
        self.model.config.symmetric_labels = list(classes) if recipe.augmentation.average_flips else None
        return history

    def logits(self, name: str) -> NDArray[np.float32]:
        """Return a split's `(N, classes)` logits."""
        return compute_logits(self.model, in_chunks(self.arrays[name], self.batch_size), len(self.splits[name]))
