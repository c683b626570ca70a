"""Start a classifier of particles with poses from the volumes along which its classes differ."""

import numpy as np
import torch
from tqdm.auto import tqdm

from nuvit_hf.analysis.class_volumes import class_differences, principal_volumes
from nuvit_hf.analysis.model_volumes import Projector, VolumeStart, nuisance_volumes
from nuvit_hf.data.examples import Examples
from nuvit_hf.data.particle_source import ParticleSource
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.slice_tokens import NEEDS_POSES
from nuvit_hf.workflows.consensus import Consensus, backproject_halves, backprojection_grid, shell_weights

_MAX_CLASS_VOXELS = 2**28  # 2,400 classes at box 48


def slice_classifier(
    config: NUViTConfig, examples: Examples, processor: NUViTImageProcessor
) -> NUViTForImageClassification:
    """Return a new model whose volumes, at most `config.num_volumes`, are estimated from the examples and then fixed.

    Backprojection learns them from every pixel, where gradient descent would have only one label for each image.
    """
    if not isinstance(examples.source, ParticleSource):
        raise InputError(NEEDS_POSES)
    stream, size = examples.source.stream(processor), config.image_size
    if config.num_labels * size**3 > _MAX_CLASS_VOXELS:
        raise InputError(
            f"{stream.particles.path} has {config.num_labels:,} classes, but slice tokens at a box of {size} take "
            f"at most {_MAX_CLASS_VOXELS // size**3:,}. Check --label-column, or lower model.image_size in a recipe."
        )
    everything = backproject_halves(stream, examples.rows, size)
    consensus, mask, *_ = Consensus.of(everything.maps()[:, 0])
    projector = Projector(consensus[None], backprojection_grid(size))

    order = np.argsort(examples.labels, kind="stable")
    members = np.split(examples.rows[order], np.bincount(examples.labels).cumsum()[:-1])
    classes = (
        ((projector.subtract(batch), stream.half_sets(chunk)) for chunk, batch in stream.batches(rows, size))
        for rows in tqdm(members, desc="Mapping classes", unit="", delay=1, leave=False)
    )
    differences = class_differences(classes, everything)
    basis = principal_volumes(differences, mask, shell_weights(stream, examples.rows, size), config.num_volumes)

    pixel_size = (stream.calibration.field_of_view_angstrom or np.nan) / size
    start = VolumeStart(nuisance_volumes(consensus, pixel_size), mask, torch.ones_like(mask), basis)
    config.update(start.settings())
    model = NUViTForImageClassification(config)
    start.fill(model.nuvit.volumes.requires_grad_(False))
    return model
