"""The ceiling for classifying simulated particles: a matched filter that is given their true volumes."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.source import as_particles
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import has_map_name, read_map
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.rows import Arrays, Rows

_TABLE_VALUES = 2**26

JUNK_CLASS = "0"  # matched as an empty box


def log_likelihoods(volumes: torch.Tensor, stream: ParticleStream, rows: Rows) -> NDArray[np.float32]:
    """Return the `(N, K)` log likelihoods, up to a constant per particle, of `(K, D, D, D)` volumes.

    The particles are read once for each group of volumes that fits in memory.
    """
    size = volumes.shape[-1]
    grid_size = even_size(2 * size)

    def match(projector: Projector, _: Rows, batch: ParticleBatch) -> Arrays:
        scores = []
        for part in batch.split(max(1, _TABLE_VALUES // (batch.spectra[0].numel() * projector.table.shape[2]))):
            slices = projector(part).flatten(1, 2)
            scores.append((part.spectra.flatten(1)[:, None] @ slices)[:, 0] - slices.square().sum(1) / 2)
        return {"scores": torch.cat(scores).numpy(force=True)}

    projectors = (
        Projector(x.to(stream.device), grid_size) for x in volumes.split(max(1, _TABLE_VALUES // grid_size**3))
    )
    return np.hstack([stream.sweep(partial(match, x), rows, size, "Matching")["scores"] for x in projectors])


def read_true_volume(folder: Path, class_name: str) -> torch.Tensor:
    """Return a class's `(D, D, D)` map from the truth folder of `nuvit simulate particles`."""
    for path in sorted(filter(has_map_name, folder.glob("volume_*"))):
        if path.name.partition(".")[0].removeprefix("volume_").lstrip("0") == class_name:
            return torch.from_numpy(read_map(path, cube=True).density)
    raise InputError(f"{folder} has no volume for the class {class_name}. Give the truth folder of these particles.")


def ceiling_logits(examples: Examples, folder: Path, device: torch.device) -> NDArray[np.float32]:
    """Return `(N, classes)` log likelihoods. The maps must be on the images' scale, as the simulator's are."""
    particles = as_particles(examples.source, "--true-volumes goes with particles. Leave it out.").particles
    particles.require("poses", "ctf")
    size, volumes = particles.common_box_size, []
    for name in examples.classes:
        if name == JUNK_CLASS:
            volumes.append(torch.zeros(size, size, size))
        else:
            volumes.append(crop_volume(read_true_volume(folder, name), size) / particles.common_box_size)
    stream = ParticleStream.calibrated(particles, examples.rows, size, device)
    return log_likelihoods(torch.stack(volumes), stream, examples.rows)


def ceiling_scores(examples: Examples, folder: Path, device: torch.device) -> dict[str, float]:
    """Score the class of greatest likelihood."""
    scores = score_logits(ceiling_logits(examples, folder, device), examples.labels)
    return {f"ceiling_{name}": value for name, value in scores.items() if name in ("accuracy", "top5_accuracy")}
