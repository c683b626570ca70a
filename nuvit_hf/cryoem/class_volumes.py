"""Start a classifier of particles with poses from the volumes along which its classes differ."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from nuvit_hf.cryoem.backprojection import HalfMaps, denoise, filter_shells, half_agreement
from nuvit_hf.cryoem.consensus import Consensus, backproject_halves, backprojection_grid, shell_weights
from nuvit_hf.cryoem.projection import Projector, VolumeStart, nuisance_volumes
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.tokens_particles import NEEDS_POSES
from nuvit_hf.train.examples import Arrays, Examples
from nuvit_hf.train.processes import is_main, wait_for
from nuvit_hf.train.stages import save_tensors, spool

_MAX_CLASS_VOXELS = 2**28  # 2,400 classes at box 48


def class_difference(batches: Iterable[tuple[ParticleBatch, torch.Tensor]], everything: HalfMaps) -> torch.Tensor:
    """Return `(2, D, D, D)` half maps of a class's difference from the consensus, times the root of its share.

    Args:
        batches: Its particles less the consensus, with their half sets.
        everything: All classes together. Its weights stand in for the class's own, which are full of holes.
    """
    own = HalfMaps(everything.halves[0].box_size, everything.halves[0].grid_size)
    for batch, half_set in batches:
        own.add(batch, half_set)
    for half, whole in zip(own.halves, everything.halves, strict=True):
        half.weights = whole.weights * (half.weights.sum() / whole.weights.sum().clamp(min=1e-30)).sqrt()
    return own.maps()[:, 0]


def principal_volumes(halves: torch.Tensor, mask: torch.Tensor, shell_weights: torch.Tensor, most: int) -> torch.Tensor:
    """Find the combinations of F maps on which two half sets agree best.

    Args:
        halves: `(2, F, D, D, D)` each class's `class_difference`.
        shell_weights: `(D // 2,)` how much a difference in each shell shows in a particle: the mean whitened CTF².
    Returns:
        `(K, D, D, D)` denoised volumes, for the K ≤ `most` that stand above the noise.
    """
    masked = halves * mask
    radius = torch.arange(len(shell_weights)).clamp(min=1)  # a slice meets a share of a shell that falls with it
    gains = (shell_weights / radius * half_agreement(masked).mean(0)).sqrt()
    first, second = (filter_shells(half, gains)[:, mask > 0] for half in masked)
    cross = (first @ second.T).double()
    strengths, combinations = torch.linalg.eigh(cross + cross.T)
    count = int((strengths > -strengths[0].clamp(max=0)).sum().clamp(1, most))  # noise alone gives both signs alike
    best = combinations.flip(1)[:, :count].float()
    return denoise(torch.einsum("fk,hfzyx->hkzyx", best, halves), mask)


def slice_classifier(
    config: NUViTConfig, examples: Examples, processor: NUViTImageProcessor, cache: Path
) -> NUViTForImageClassification:
    """Return a new model whose volumes, at most `config.num_volumes`, are estimated from the examples and then fixed.

    Backprojection learns them from every pixel, where gradient descent would have only one label for each image.
    The work is kept in the folder `cache`, from which a repeated call resumes.
    """
    if not isinstance(examples.source, ParticleSource):
        raise InputError(NEEDS_POSES)
    stream, size = examples.source.stream(processor), config.image_size
    if config.num_labels * size**3 > _MAX_CLASS_VOXELS:
        raise InputError(
            f"{stream.particles.path} has {config.num_labels:,} classes, but slice tokens at a box of {size} take "
            f"at most {_MAX_CLASS_VOXELS // size**3:,}. Check --label-column, or lower model.image_size in a recipe."
        )
    saved = cache / "start.safetensors"
    if is_main() and not saved.exists():
        found = _estimate(stream, examples, config, cache)
        save_tensors({name: values.contiguous() for name, values in found._asdict().items()}, saved)
    wait_for(saved)
    start = VolumeStart(**load_file(saved))
    config.update(start.settings())
    model = NUViTForImageClassification(config)
    start.fill(model.nuvit.volumes.requires_grad_(False))
    return model


def _estimate(stream: ParticleStream, examples: Examples, config: NUViTConfig, cache: Path) -> VolumeStart:
    size = config.image_size
    everything = backproject_halves(stream, examples.rows, size, cache / "sums.safetensors")
    consensus, mask, *_ = Consensus.of(everything.maps()[:, 0])
    projector = Projector(consensus[None], backprojection_grid(size))
    order = np.argsort(examples.labels, kind="stable")
    members = np.split(examples.rows[order], np.bincount(examples.labels).cumsum()[:-1])

    def differences(first: int) -> Iterator[Arrays]:
        for rows in members[first:]:
            batches = ((projector.subtract(x), stream.half_sets(chunk)) for chunk, x in stream.batches(rows, size))
            yield {"halves": class_difference(batches, everything)[None].numpy()}

    halves = torch.tensor(spool(differences, len(members), cache, "Mapping classes")["halves"]).transpose(0, 1)
    basis = principal_volumes(halves, mask, shell_weights(stream, examples.rows, size), config.num_volumes)
    pixel_size = (stream.calibration.field_of_view_angstrom or np.nan) / size
    return VolumeStart(nuisance_volumes(consensus, pixel_size), mask, torch.ones_like(mask), basis)
