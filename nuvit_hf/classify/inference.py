"""Run a classifier over data."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.cryoem.pose_checks import require_same_frame
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.tokens_particles import SliceTokens
from nuvit_hf.train.examples import Arrays, Rows, Source


@torch.inference_mode()
def fixed_inputs(model: NUViTForImageClassification, chunks: Iterable[Arrays]) -> Iterator[Arrays]:
    """Compute once what training does not change: a classifier's volumes are fixed, so its slice features are."""
    tokenizer = model.nuvit.embeddings.tokenizer
    if not isinstance(tokenizer, SliceTokens):
        yield from chunks
        return
    for _, fit in tokenizer.volumes.fit_all(map(ParticleBatch.from_arrays, chunks)):
        yield {"slice_features": tokenizer.features(fit).cpu().numpy()}


def classify(
    model: NUViTForImageClassification, processor: NUViTImageProcessor, source: Source, rows: Rows
) -> NDArray[np.float32]:
    """Return `(len(rows), num_labels)` logits, reading the inputs as they are needed."""
    if model.config.token_kind == "slices" and isinstance(source, ParticleSource):
        require_same_frame(source.stream(processor), model.nuvit.volumes)
    return compute_logits(model, fixed_inputs(model, source.inputs(rows, processor)), len(rows))


@torch.inference_mode()
def compute_logits(model: NUViTForImageClassification, chunks: Iterable[Arrays], count: int) -> NDArray[np.float32]:
    """Return `(count, num_labels)` logits for inputs that come a chunk of rows at a time."""
    logits = []
    with tqdm(total=count, desc="Predicting", unit="", delay=2, leave=False) as progress:
        for chunk in chunks:
            inputs = {name: torch.tensor(array, device=model.device) for name, array in chunk.items()}
            logits.append(model(**inputs).logits.float().cpu().numpy())
            progress.update(len(logits[-1]))
    return np.concatenate(logits)


def class_names(config: NUViTConfig) -> tuple[str, ...]:
    """Return the classes in the order of the logits."""
    return tuple(str(config.id2label[number]) for number in range(config.num_labels))
