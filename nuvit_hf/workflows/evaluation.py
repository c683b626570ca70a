"""`nuvit evaluate`: a classifier's scores on labelled data."""

import logging
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.copies import KNOWN_EXAMPLES, pixel_keys
from nuvit_hf.classify.inference import Sparsest, class_names, classify
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.classify.scoring import outputs_of, score
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.cryoem.ceiling import ceiling_scores
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import FileOptions, for_model, separate
from nuvit_hf.io.run_records import TRAINED_ON, read_record
from nuvit_hf.models.devices import Device
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.mri_sampling import beyond_training, is_sparser
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import PROBLEM_TYPES, Examples
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.saved_models import load_config, load_model
from nuvit_hf.train.splits import Splits

logger = logging.getLogger(__name__)


@enough_memory("Close other programs that use it.")
def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    label_column: str | None = None,
    true_volumes: str | Path | None = None,
    device: Device | None = None,
    **files: Unpack[FileOptions],
) -> dict[str, Any]:
    """Score a model on the data's test split, matching classes by name.

    Failing a test split, it takes the validation split. Failing that, it takes "all" of the data or, if a run was
    trained on some of it, what is "unseen". Copies from another split, and subjects that the run was trained on, are
    left out.

    Args:
        label_column: By default, the one that the run was trained on.
        true_volumes: For simulated particles, the folder of their classes' maps. Adds "ceiling_accuracy" and
            "ceiling_top5_accuracy", the scores of a matched filter that is given those maps. A reconstruction
            needs it, and gets the scores of `score_reconstruction`.
        device: As for `train`.
        files: The options of `io.read_particles` and `io.kspace.read_kspace`.
    Returns:
        "split", "count" and the scores of the model's task, which docs/training.md lists. "left_out" counts any
        examples of a test or validation split that are not scored. Undersampled k-space adds its highest
        "acceleration".
    """
    device = choose_device(device)
    if load_config(model).architectures == [NUViTForReconstruction.__name__]:
        if true_volumes is None:
            raise InputError(f"{model} is a reconstruction, which is scored against true maps. Give --true-volumes.")
        from nuvit_hf.cryoem.reconstruction.scores import score_reconstruction

        return score_reconstruction(model, data, Path(true_volumes), label_column, device, **separate(files)[0])
    classifier, processor = load_model(model, NUViTForImageClassification, device)
    tasks = {kind: name for name, kind in PROBLEM_TYPES.items()}
    task = tasks.get(classifier.config.problem_type or "", "classification")
    if (task == "regression") != (classifier.num_labels == 1) and task != "multi_label":
        raise InputError(f"{model} gives neither classes nor one quantity, which is what evaluate scores. Use predict.")
    record = read_record(Path(model))
    recipe = ClassificationRecipe(**record["recipe"]) if record else ClassificationRecipe()
    columns = ColumnChoice(
        label_column,
        usual_label=recipe.data.label_column or (class_names(classifier.config)[0] if task == "regression" else None),
        usual_group=recipe.data.group_by,
        task=task,
    )
    splits = load_splits(data, columns, **for_model(files, processor.diffraction))
    name: str = next(name for name in ("test", "validation", "train") if name in splits)
    known, total = _known_keys(Path(model), name), len(splits[name])
    examples = _without(splits[name], _seen(splits, name, Path(model), known), model)
    examples = examples.relabel(class_names(classifier.config), str(model))
    ceiling = {} if true_volumes is None else ceiling_scores(examples, Path(true_volumes), device)
    keys: list[NDArray[np.uint64]] = []

    sparsest, seen = Sparsest(), processor.max_acceleration

    def look(batch: Batch) -> None:
        sparsest.look(batch)
        if len(known) and isinstance(splits[name].source, ImageSource):
            keys.append(pixel_keys(batch))

    lenient = processor.with_settings(max_acceleration=None)
    answers = classify(
        classifier, lenient, examples.source, examples.rows, outputs_of(classifier.config, len(examples)), look
    )
    if keys:  # a copy in another format shows only once it is decoded
        copies = np.isin(np.concatenate(keys), known)
        examples, answers = _without(examples, copies, model), answers[~copies]
    counts = {"count": len(examples)}
    if name == "train":
        name = "all" if len(examples) == total else "unseen"
    elif len(examples) < total:
        counts["left_out"] = total - len(examples)
        logger.warning(
            "Left out %d of the %s split's %d examples: copies from another split, or subjects seen in training.",
            counts["left_out"],
            name,
            total,
        )
    scores = score(examples, answers)
    sparsest.warn_if_unrecorded(processor)
    if is_sparser(sparsest.acceleration, seen):
        logger.warning("Warning: predict refuses such data. %s", beyond_training(sparsest.acceleration, seen or 1))
    sampling = {"acceleration": sparsest.acceleration} if sparsest.acceleration > 1 else {}
    return {"split": name, **counts, **scores, **ceiling, **sampling}


def _known_keys(model: Path, split: str) -> NDArray[np.uint64]:
    """Return the keys that rule an example of this split out, beyond those of the files that a run was trained on."""
    if not (model / KNOWN_EXAMPLES).is_file():
        return np.zeros(0, np.uint64)
    with np.load(model / KNOWN_EXAMPLES) as known:
        return np.concatenate([known["trained"], known["validated"]]) if split == "test" else known["trained"]


def _seen(splits: Splits, name: str, model: Path, known: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Mark a split's examples that are copies from an earlier split, or share a group with what was trained on.

    A run knows its own splits' keys. For any other model, the data's other splits are read.
    """
    examples, others = splits[name], [x for other, x in splits.items() if other != name]
    if not (model / TRAINED_ON).is_file():
        keys = [x.keys for x in others]
        return np.isin(examples.keys, np.concatenate(keys)) if keys else np.zeros(len(examples), bool)
    trained_on = np.load(model / TRAINED_ON)
    seen = np.isin(examples.keys, trained_on)
    if examples.groups is not None:
        # As in `train`, a stray copy does not rule out its group. A group that is mostly copies was trained on.
        names, members = np.unique(examples.groups, return_inverse=True)
        groups = [names[np.bincount(members, seen) > (0 if name == "train" else np.bincount(members) / 2)]]
        for other in others:
            if other.groups is not None and len(kin := other.select(np.isin(other.groups, examples.groups))):
                groups.append(np.asarray(kin.groups)[np.isin(kin.keys, trained_on)])
        seen |= np.isin(examples.groups, np.concatenate(groups))
    return seen | np.isin(examples.keys, known)


def _without(examples: Examples, seen: NDArray[np.bool_], model: str | Path) -> Examples:
    if seen.all():
        raise InputError(
            f"{model} was trained on every one of these examples, or on its subject, or they are copies from another "
            "split. Give data that it has not seen."
        )
    return examples.select(~seen)
