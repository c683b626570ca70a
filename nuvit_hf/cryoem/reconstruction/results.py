"""The latents, maps and facts about each particle that a finished reconstruction leaves in its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.consensus import Consensus
from nuvit_hf.cryoem.projection import Projector, grid_size_for
from nuvit_hf.cryoem.reconstruction.embedding import Embedding
from nuvit_hf.cryoem.reconstruction.outliers import outlier_scores
from nuvit_hf.cryoem.reconstruction.saved import JUNK, ParticleResults, Thumbnails
from nuvit_hf.cryoem.reconstruction.states import States
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import Particles
from nuvit_hf.io.maps import write_map
from nuvit_hf.io.particles.subsets import original_rows
from nuvit_hf.metrics.fsc import fsc, resolution
from nuvit_hf.models.particle_batch import half_disc, to_images
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.rows import Rows, sample_rows

_FEWEST_STEPS = 100
_SHARE_OF_GAIN, _NEGLIGIBLE_NATS = 0.1, 0.1

_THUMBNAILS, _WORST, _THUMBNAIL_BOX = 2000, 24, 48
_BLUR_SHELLS = 8.0
_GRAY_RANGE = (0.001, 0.9995)
_LABELS = {"rlnOpticsGroupName": "optics_group", "rlnClassNumber": "input_class", "alignments3D/class": "input_class"}


def convergence(history: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Judge `Trainer`'s log by the second half of its validation loss, in nats per particle from the consensus's.

    A shorter stretch would always look level, because the learning rate falls to zero.

    Returns:
        "convergence": "converged", "improving", "overfitting" or "too_short"; and "late_gain_nats" and
        "late_gain_allowed_nats", how far the loss fell in the second half and how far it may move.
    """
    steps, losses = np.array([(x["step"], x["eval_loss"]) for x in history if "eval_loss" in x]).T
    halfway = float(np.interp(steps[-1] / 2, steps, losses))
    gain, allowed = halfway - float(losses[-1]), max(_SHARE_OF_GAIN * -float(losses[-1]), _NEGLIGIBLE_NATS)
    if steps[-1] < _FEWEST_STEPS:
        verdict = "too_short"
    elif losses[-1] - min(halfway, *losses[steps >= steps[-1] / 2]) > allowed:
        verdict = "overfitting"
    else:
        verdict = "improving" if gain > allowed else "converged"
    return {"convergence": verdict, "late_gain_nats": gain, "late_gain_allowed_nats": allowed}


def describe_consensus(consensus: Consensus, field_of_view_angstrom: float) -> tuple[list[float], float]:
    """Return the masked FSC of its half maps, and their resolution in Å."""
    curve = fsc(*consensus.halves * consensus.mask)
    return curve.tolist(), resolution(curve, field_of_view_angstrom)


def write_results(
    folder: Path,
    embedding: Embedding,
    measures: Mapping[str, NDArray[np.floating]],
    states: States | None,
    consensus: Consensus,
    stream: ParticleStream,
) -> None:
    """Write the maps, and what the analysis needs of each particle. `measures` are those of `Imaging`."""
    size, width = len(consensus.mask), stream.particles.width_angstrom
    densities = {"consensus": consensus.shown(), "half1": consensus.halves[0], "half2": consensus.halves[1]}
    for stem, density in densities.items():
        write_map(folder / f"{stem}.mrc", (density * stream.map_scale(size)).numpy(force=True), width / size)
    write_map(folder / "mask.mrc", consensus.mask.numpy(force=True), width / size)
    table = _particle_table(stream.particles, embedding, measures, states)
    worst = np.argsort(-table["outlier_score"].to_numpy())[:_WORST]
    ParticleResults(embedding.latents.numpy(), table, _thumbnails(stream, consensus, worst)).save(folder)


def _particle_table(
    particles: Particles, embedding: Embedding, measures: Mapping[str, NDArray[np.floating]], states: States | None
) -> pd.DataFrame:
    good = measures["junk_probability"] <= JUNK
    probabilities = states.probabilities if states else np.ones((len(particles), 1))
    groups = np.ones(len(particles), int) if particles.optics_group is None else particles.optics_group
    labels = {"optics_group": groups} | ({} if particles.micrograph is None else {"micrograph": particles.micrograph})
    labels |= {name: particles.column(column) for column, name in _LABELS.items() if column in particles.source.columns}
    x, y, z = np.asarray(particles.rotations)[:, 2].T
    numbers = {
        "defocus_angstrom": (np.asarray(particles.defocus_u) + particles.defocus_v) / 2,
        "view_tilt_degrees": np.degrees(np.arccos(z.clip(-1, 1))),
        "view_rot_degrees": np.degrees(np.arctan2(y, x)),
        **{name: getattr(embedding, name).numpy() for name in ("contrast", "match", "residual")},
        "outlier_score": outlier_scores(embedding.match.numpy(), embedding.residual.numpy(), groups, good),
        **measures,
        "state_probability": probabilities.max(1) * (1 - measures["junk_probability"]),
    }
    return pd.DataFrame(
        {
            "index": original_rows(particles),
            "stack": pd.Categorical(particles.image_path),
            "image_number": particles.image_index + 1,
            **{name: pd.Categorical(values).rename_categories(str) for name, values in labels.items()},
            **{name: values.astype(np.float32) for name, values in numbers.items()},
            "state": (probabilities.argmax(1) + 1) * good,
        }
    )


def _thumbnails(stream: ParticleStream, consensus: Consensus, worst: Rows) -> Thumbnails:
    """Picture the worst particles and a sample of the others: centred, phase-flipped, blurred and light on dark."""
    size = min(_THUMBNAIL_BOX, len(consensus.mask))
    rows = np.append(worst, sample_rows(np.delete(stream.rows, worst), _THUMBNAILS))
    batch = stream.batch(rows, size)
    projector = Projector(crop_volume(consensus.density[None], size), grid_size_for(consensus.support, size))
    factors = batch.ctf.sign() * (-half_disc(size, stream.device).square().sum(1) / 2 / _BLUR_SHELLS**2).exp()
    images, expected = (
        to_images(torch.view_as_complex(spectra.contiguous()) * factors[: len(spectra)], size).numpy(force=True)
        for spectra in (batch.spectra, projector(batch.select(slice(len(worst))))[..., 0])
    )
    ends = np.quantile(images[len(worst) :], _GRAY_RANGE)
    return Thumbnails(rows, *(np.interp(x, ends, (0, 255)).round().astype(np.uint8) for x in (images, expected)))
