"""Run a classifier over data."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.sources import ACCELERATION
from nuvit_hf.metrics.classification import RANKED
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import Source
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import sweep

Answers = NDArray[np.void]  # `(N, k)` best classes, best first, with the fields "label", a class number, and "score"
Keep = Callable[[torch.Tensor], NDArray[Any]]  # what to keep of a batch's `(B, classes)` logits

logger = logging.getLogger(__name__)


def all_logits(logits: torch.Tensor) -> NDArray[np.float32]:
    """Keep every logit. That takes memory for classes × examples, so commands keep `best_answers`."""
    return logits.numpy(force=True)


def scores_of(logits: torch.Tensor, config: NUViTConfig) -> torch.Tensor:
    """Return the probabilities of `(B, classes)` logits, or a regression model's outputs as they are."""
    if config.problem_type == "regression":
        return logits
    is_exclusive = config.problem_type != "multi_label_classification" and logits.shape[1] > 1
    return logits.softmax(1) if is_exclusive else logits.sigmoid()


def model_inputs(batch: Batch, device: torch.device) -> Batch:
    """Return what a model takes of a batch, on its device."""
    return {name: values.to(device) for name, values in batch.items() if name not in ("labels", ACCELERATION)}


def best_answers(config: NUViTConfig, count: int = RANKED) -> Keep:
    """Keep the `Answers` with up to `count` classes. A score is a probability, or a regression model's output."""

    def keep(logits: torch.Tensor) -> Answers:
        scores = scores_of(logits, config)
        best = logits.topk(min(count, logits.shape[1])).indices
        answers = np.empty(best.shape, [("label", np.int64), ("score", np.float32)])
        answers["label"], answers["score"] = best.numpy(force=True), scores.gather(1, best).numpy(force=True)
        return answers

    return keep


@torch.inference_mode()
def fixed_inputs(model: NUViTForImageClassification, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Compute once what training does not change: a classifier's volumes are fixed, so its particle features are."""
    if not model.config.tokens.needs_poses:
        yield from batches
        return
    volumes, tables = model.base_model.volumes, model.base_model.volumes.tables()
    for batch in batches:
        fits = volumes.fit_each(ParticleBatch(**batch), tables)
        yield {"particle_features": torch.cat([model.base_model.embeddings.tokenizer.features(fit) for _, fit in fits])}


def classify(
    model: NUViTForImageClassification,
    processor: NUViTImageProcessor,
    source: Source,
    rows: Rows,
    keep: Keep = all_logits,
    look: Callable[[Batch], object] = lambda batch: None,
) -> NDArray[Any]:
    """Return what is kept of the `(len(rows), num_labels)` logits. `look` is shown each batch as it is read."""
    source.check_fits(model.nuvit, processor)

    def read(chunks: list[Rows]) -> Iterator[Batch]:
        for batch in fixed_inputs(model, source.inputs(chunks, processor, model.device)):
            look(batch)
            yield batch

    return compute_logits(model, read, rows, source.chunk_size(processor), keep)


@torch.inference_mode()
def compute_logits(
    model: NUViTForImageClassification,
    read: Callable[[list[Rows]], Iterable[Batch]],
    rows: Rows,
    step: int,
    keep: Keep = all_logits,
) -> NDArray[Any]:
    """Return what is kept of the rows' logits. `read` gives the inputs for chunks of at most `step` rows."""

    def logits(batch: Batch) -> Arrays:
        return {"logits": keep(model(**model_inputs(batch, model.device)).logits.float())}

    return sweep(lambda chunks: map(logits, read(chunks)), rows, step, "Predicting")["logits"]


def class_names(config: NUViTConfig) -> tuple[str, ...]:
    """Return the classes in the order of the logits."""
    return tuple(str(config.id2label[number]) for number in range(config.num_labels))


class Sparsest:
    """Shown the batches as they are read, it keeps the highest `acceleration` of any k-space among them."""

    acceleration = 1.0

    def look(self, batch: Batch) -> None:
        if ACCELERATION in batch:
            self.acceleration = max(self.acceleration, round(float(batch[ACCELERATION].max()), 2))

    def warn_if_unrecorded(self, processor: NUViTImageProcessor) -> None:
        if self.acceleration > 1 and processor.max_acceleration is None:
            logger.warning(
                "Warning: some k-space is undersampled %.2g times, and this model does not record how sparse its "
                "training data were. Its answers may be far less accurate. Train it again to have that checked.",
                self.acceleration,
            )
