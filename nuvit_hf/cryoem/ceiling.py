"""The ceiling for classifying simulated particles: a matched filter that is given their true volumes."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from nuvit_hf.cryoem.consensus import read_batches
from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.cryoem.stream import ParticleStream, usable_box_size
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import read_map
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.examples import Examples

_TABLE_VALUES = 2**26

JUNK_CLASS = "0"  # matched as an empty box


def log_likelihoods(volumes: torch.Tensor, batches: Callable[[], Iterable[ParticleBatch]]) -> torch.Tensor:
    """Return the `(N, K)` log likelihoods, up to a constant per particle, of `(K, D, D, D)` volumes.

    `batches` is called once for each group of volumes that fits in memory.
    """
    grid_size, columns = even_size(2 * volumes.shape[-1]), []
    for group in volumes.split(max(1, _TABLE_VALUES // grid_size**3)):
        projector, rows = Projector(group, grid_size), []
        for batch in batches():
            slices = projector(batch).flatten(1, 2)
            rows.append((batch.spectra.flatten(1)[:, None] @ slices)[:, 0] - slices.square().sum(1) / 2)
        columns.append(torch.cat(rows))
    return torch.cat(columns, 1)


def read_true_volume(folder: Path, class_name: str) -> torch.Tensor:
    """Return a class's `(D, D, D)` map from the truth folder of `nuvit simulate particles`."""
    for path in sorted(folder.glob("volume_*.mrc")):
        if path.stem.removeprefix("volume_").lstrip("0") == class_name:
            return torch.from_numpy(read_map(path, cube=True).density)
    raise InputError(f"{folder} has no volume for the class {class_name}. Give the truth folder of these particles.")


def ceiling_logits(examples: Examples, folder: Path) -> torch.Tensor:
    """Return `(N, classes)` log likelihoods. The maps must be on the images' scale, as the simulator's are."""
    if not isinstance(examples.source, ParticleSource):
        raise InputError("--true-volumes goes with particles. Leave it out.")
    particles = examples.source.particles
    particles.require("poses", "ctf")
    size, volumes = usable_box_size(particles), []
    for name in examples.classes:
        if name == JUNK_CLASS:
            volumes.append(torch.zeros(size, size, size))
        else:
            volumes.append(crop_volume(read_true_volume(folder, name), size) / particles.common_box_size)
    stream = ParticleStream.calibrated(particles, examples.rows, size)
    return log_likelihoods(
        torch.stack(volumes), lambda: (batch for _, batch in read_batches(stream, examples.rows, size, "Matching"))
    )


def ceiling_scores(examples: Examples, folder: Path) -> dict[str, float]:
    """Score the class of greatest likelihood."""
    scores = score_logits(ceiling_logits(examples, folder).numpy(), examples.labels)
    return {f"ceiling_{name}": scores[name] for name in ("accuracy", "top5_accuracy")}
