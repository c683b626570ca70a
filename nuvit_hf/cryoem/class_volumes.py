"""Start a classifier of particles with poses from the volumes along which its classes differ."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.backprojection import HalfMaps, denoise, filter_shells, half_agreement
from nuvit_hf.cryoem.consensus import Consensus, backproject_halves, backprojection_grid, shell_weights
from nuvit_hf.cryoem.projection import USUAL_ERRORS, Projector, VolumeStart, nuisance_volumes
from nuvit_hf.cryoem.source import as_particles
from nuvit_hf.cryoem.stream import ParticleStream, batch_size
from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.tokens_particles import NEEDS_POSES
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.processes import on_main
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import Tensors, stage, sweep

_MAX_CLASS_VOXELS = 2**28  # 2,400 classes at box 48


def class_difference(
    batches: Iterable[tuple[ParticleBatch, NDArray[np.integer]]], everything: HalfMaps
) -> torch.Tensor:
    """Return `(2, D, D, D)` half maps of a class's difference from the consensus, times the root of its share.

    Args:
        batches: Its particles less the consensus, with their half sets.
        everything: All classes together. Its weights stand in for the class's own, which are full of holes.
    """
    first = everything.halves[0]
    own = HalfMaps(first.box_size, first.grid_size, first.sums.device)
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
    radius = torch.arange(len(shell_weights), device=mask.device).clamp(
        min=1
    )  # a slice meets a share of a shell that falls with it
    gains = (shell_weights / radius * half_agreement(masked).mean(0)).sqrt()
    first, second = (filter_shells(half, gains)[:, mask > 0] for half in masked)
    cross = (first @ second.T).cpu().double()
    strengths, combinations = torch.linalg.eigh(cross + cross.T)
    count = int((strengths > -strengths[0].clamp(max=0)).sum().clamp(1, most))  # noise alone gives both signs alike
    best = combinations.flip(1)[:, :count].float().to(mask.device)
    return denoise(torch.einsum("fk,hfzyx->hkzyx", best, halves), mask)


def slice_classifier(
    config: NUViTConfig, examples: Examples, processor: NUViTImageProcessor, cache: Path, device: torch.device
) -> NUViTForImageClassification:
    """Return a new model whose volumes, at most `config.num_volumes`, are estimated from the examples and then fixed.

    Backprojection learns them from every pixel, where gradient descent would have only one label for each image.
    The work is kept in the folder `cache`, from which a repeated call resumes.
    """
    stream, size = as_particles(examples.source, NEEDS_POSES).stream(processor, device), config.image_size
    if config.num_labels * size**3 > _MAX_CLASS_VOXELS:
        raise InputError(
            f"{stream.particles.path} has {config.num_labels:,} classes, but slice tokens at a box of {size} take "
            f"at most {_MAX_CLASS_VOXELS // size**3:,}. Check --label-column, or lower model.image_size in a recipe."
        )
    saved = cache / "start.safetensors"
    compute = dict if on_main(saved.exists) else _estimate(stream, examples, config, cache)
    start = VolumeStart(**stage(saved, compute, device))
    config.update(start.settings())
    model = NUViTForImageClassification(config).to(device)
    start.fill(model.nuvit.volumes.requires_grad_(False))
    return model


def _estimate(stream: ParticleStream, examples: Examples, config: NUViTConfig, cache: Path) -> Callable[[], Tensors]:
    """Map the classes on all processes, and return the step that makes a `VolumeStart` of the maps on one."""
    size = config.image_size
    everything, _ = backproject_halves(stream, examples.rows, size, cache / "consensus")
    consensus, mask, *_ = Consensus.of(everything.maps()[:, 0])
    projector = Projector(consensus[None], backprojection_grid(size))
    order = np.argsort(examples.labels, kind="stable")
    members = np.split(examples.rows[order], np.bincount(examples.labels).cumsum()[:-1])

    def difference(label: Rows) -> Arrays:
        chunks = np.array_split(rows := members[label.item()], math.ceil(len(rows) / batch_size(size)))
        batches = zip(map(projector.subtract, stream.batches(chunks, size)), map(stream.half_sets, chunks), strict=True)
        return {"halves": class_difference(batches, everything)[None].numpy(force=True)}

    classes = sweep(partial(map, difference), np.arange(len(members)), 1, "Mapping classes", cache / "classes")

    def start() -> Tensors:
        halves = torch.tensor(classes["halves"], device=stream.device).transpose(0, 1)
        basis = principal_volumes(halves, mask, shell_weights(stream, examples.rows, size), config.num_volumes)
        nuisances = nuisance_volumes(consensus, stream.particles.width_angstrom / size, USUAL_ERRORS)
        return VolumeStart(nuisances, mask, torch.ones_like(mask), basis)._asdict()

    return start
