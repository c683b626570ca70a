"""Run a classifier over data."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.examples import Source
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import sweep


@torch.inference_mode()
def fixed_inputs(model: NUViTForImageClassification, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Compute once what training does not change: a classifier's volumes are fixed, so its particle features are."""
    if not model.config.tokens.needs_poses:
        yield from batches
        return
    volumes, tables = model.nuvit.volumes, model.nuvit.volumes.tables()
    for batch in batches:
        fits = volumes.fit_each(ParticleBatch(**batch), tables)
        yield {"particle_features": torch.cat([model.nuvit.embeddings.tokenizer.features(fit) for _, fit in fits])}


def classify(
    model: NUViTForImageClassification, processor: NUViTImageProcessor, source: Source, rows: Rows
) -> NDArray[np.float32]:
    """Return `(len(rows), num_labels)` logits, reading the inputs as they are needed."""
    source.check_fits(model.nuvit, processor)

    def read(chunks: list[Rows]) -> Iterator[Batch]:
        return fixed_inputs(model, source.inputs(chunks, processor, model.device))

    return compute_logits(model, read, rows, source.chunk_size(processor))


@torch.inference_mode()
def compute_logits(
    model: NUViTForImageClassification, read: Callable[[list[Rows]], Iterable[Batch]], rows: Rows, step: int
) -> NDArray[np.float32]:
    """Return `(len(rows), num_labels)` logits. `read` gives the inputs for chunks of at most `step` rows."""

    def logits(batch: Batch) -> Arrays:
        inputs = {name: values.to(model.device) for name, values in batch.items() if name != "labels"}
        return {"logits": model(**inputs).logits.float().numpy(force=True)}

    return sweep(lambda chunks: map(logits, read(chunks)), rows, step, "Predicting")["logits"]


def class_names(config: NUViTConfig) -> tuple[str, ...]:
    """Return the classes in the order of the logits."""
    return tuple(str(config.id2label[number]) for number in range(config.num_labels))
