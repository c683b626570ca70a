"""After training: from the latents and the full-size particles to the maps of the states."""

from pathlib import Path

import torch

from nuvit_hf.analysis.backprojection import HalfMaps, filter_shells, wiener_gains
from nuvit_hf.analysis.latent_features import LatentFeatures, active_axes
from nuvit_hf.analysis.masks import resize_mask
from nuvit_hf.analysis.model_volumes import Projector, grid_size_for
from nuvit_hf.analysis.variability import HeldOutTest, Verdict, local_reliability
from nuvit_hf.data.examples import Rows
from nuvit_hf.data.particle_stream import ParticleStream
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.resampling import crop_volume
from nuvit_hf.models.state_maps import StateMaps
from nuvit_hf.models.volumes import ERRORS
from nuvit_hf.train.recipe import MapOptions
from nuvit_hf.workflows.consensus import Consensus, read_batches, resumable_batches
from nuvit_hf.workflows.embedding import Embedding

_TEST_VALUES = 2**23


@torch.no_grad()
def make_state_maps(
    model: NUViTForReconstruction,
    stream: ParticleStream,
    splits: dict[str, Rows],
    embedding: Embedding,
    consensus: Consensus,
    options: MapOptions,
    saved: Path,
) -> tuple[StateMaps, Verdict]:
    """Give the model its `StateMaps`, holding only the changes that pass the test on the validation particles.

    Args:
        embedding: The posterior means and contrasts of all of the stream's particles.
        saved: A file for the backprojection so far.
    """
    band, size = model.config.image_size, max(model.config.image_size, min(options.box_size, len(consensus.mask)))
    centre, axes = active_axes(embedding.latents[splits["train"]])
    features = LatentFeatures.fit((embedding.latents[splits["train"]] - centre) @ axes, options.num_changes)
    mask = resize_mask(consensus.variable, size)
    grid_size = grid_size_for(consensus.support, size)
    projector = Projector(crop_volume(consensus.density[None], size), grid_size)

    def residual(rows: Rows, batch: ParticleBatch) -> ParticleBatch:
        return projector.subtract(batch._replace(ctf=batch.ctf * embedding.contrast[rows, None]))

    sums = HalfMaps(size, grid_size, features.mixing.shape[1])
    for rows, batch in resumable_batches(sums, stream, splits["train"], "Mapping states", saved):
        sums.add(residual(rows, batch), stream.half_sets(rows), features((embedding.latents[rows] - centre) @ axes))
    halves = sums.maps().mul_(mask)
    del sums
    for pair in halves.unbind(1):
        pair.copy_(filter_shells(pair, wiener_gains(pair)))
    changes = halves.mean(0).mul_(mask * local_reliability(halves))
    del halves

    tables = model.volumes.tables()

    def infer(batch: ParticleBatch, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        batch, shown = batch.to(model.device), ~hidden.to(model.device)
        seen = ParticleBatch(batch.spectra * shown[..., None], batch.ctf * shown, batch.rotations)
        fit = model.volumes(seen, tables)
        means, errors = model.latents(seen, fit).cpu(), fit.best_errors(fit.gram[:, 0, ERRORS]).cpu()
        return features((means - centre) @ axes), errors

    nuisances = Projector(model.volumes.unmask(model.volumes.fixed).cpu(), model.volumes.grid_size)
    test = HeldOutTest(Projector(changes, grid_size), nuisances, infer)
    for rows, batch in read_batches(stream, splits["validation"], size, "Testing states"):
        step = max(1, _TEST_VALUES // (batch.spectra[0].numel() * len(changes)))
        for parts in zip(batch.cropped(band).split(step), residual(rows, batch).split(step), strict=True):
            test.add(*parts)
    verdict = test.verdict()

    kept = verdict.gains.any(1).nonzero()[:, 0].tolist()
    values = torch.empty(len(kept), int((mask > 0).sum()))
    for place, number in enumerate(kept):
        values[place] = filter_shells(changes[number], verdict.gains[number])[mask > 0]
    scale = stream.map_scale(len(consensus.mask))
    maps = model.set_state_maps(
        {
            "centre": centre,
            "axes": axes,
            "anchors": features.anchors,
            "width": features.width,
            "mixing": features.mixing[:, kept],
            "consensus": consensus.shown()[consensus.mask > 0] * scale,
            "consensus_support": consensus.mask > 0,
            "changes": values * scale,
            "change_support": mask > 0,
        }
    )
    return maps, verdict
