"""The latents, maps and report that a finished reconstruction leaves in its folder."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans

from nuvit_hf.data.particle_stream import ParticleStream
from nuvit_hf.io.maps import read_map, write_map
from nuvit_hf.metrics.fsc import fsc, last_shell_above
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.report.reconstruction import Findings, reconstruction_report
from nuvit_hf.train.run_folder import Record
from nuvit_hf.workflows.consensus import Consensus
from nuvit_hf.workflows.embedding import Embedding
from nuvit_hf.workflows.latents import write_volumes
from nuvit_hf.workflows.run_particles import INDICES, describe_file

_STATES = 10


def _representatives(latents: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the latents nearest to the centres of k-means clusters, in order along the first axis."""
    sample = latents[:: max(1, len(latents) // 20_000)]
    nearest = sample[KMeans(_STATES, random_state=0).fit_transform(sample).argmin(0)]
    return nearest[np.argsort(nearest[:, 0])]


def write_results(
    folder: Path,
    name: str,
    record: Record,
    model: NUViTForReconstruction,
    embedding: Embedding,
    consensus: Consensus,
    stream: ParticleStream,
) -> None:
    """Write into `folder`, and add the consensus's resolution to the record's results."""
    size, width = len(consensus.mask), stream.calibration.field_of_view_angstrom or np.nan
    latents, curve = embedding.latents.numpy(), fsc(*consensus.halves * consensus.mask)
    record["results"]["latent_axes"] = latents.shape[1]
    record["results"]["consensus_resolution_angstrom"] = width / max(last_shell_above(curve, 0.143), 1)
    record["particle_file"] = describe_file(stream.particles)
    np.save(folder / INDICES, stream.particles.rows)
    np.save(folder / "z.npy", latents)
    np.save(folder / "contrast.npy", embedding.contrast.numpy())
    densities = {"consensus": consensus.shown(), "half_map_1": consensus.halves[0], "half_map_2": consensus.halves[1]}
    for stem, density in densities.items():
        write_map(folder / f"{stem}.mrc", (density * stream.map_scale(size)).numpy(), width / size)
    write_map(folder / "mask.mrc", consensus.mask.numpy(), width / size)

    states, views = latents[:0], []
    if record["results"]["variability_found"]:
        states = _representatives(latents)
        for path in write_volumes(model, states, folder / "states", width / size):
            state = read_map(path).density
            views.append([state.sum(axis) for axis in range(3)])
        np.save(folder / "states" / "z.npy", states)
    shown, mask = densities["consensus"].numpy(), consensus.mask.numpy()
    findings = Findings(latents, states, np.array(views), shown, mask, curve.numpy(), width)
    (folder / "report.html").write_text(reconstruction_report(name, record, findings), encoding="utf-8")
