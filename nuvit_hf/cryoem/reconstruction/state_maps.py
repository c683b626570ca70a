"""After training: from the latents and the full-size particles to the maps of the states."""

from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.cluster import kmeans_plusplus

from nuvit_hf.cryoem.backprojection import HalfMaps, filter_shells, wiener_gains
from nuvit_hf.cryoem.consensus import Consensus, read_batches, resumable_batches
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.projection import Projector, grid_size_for
from nuvit_hf.cryoem.reconstruction.embedding import Embedding
from nuvit_hf.cryoem.reconstruction.recipe import MapOptions
from nuvit_hf.cryoem.reconstruction.variability import HeldOutTest, Verdict, local_reliability
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_maps import StateMaps, kernel_weights
from nuvit_hf.models.particle_volumes import ERRORS
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.examples import Rows

_ACTIVE_VARIANCE = 0.05  # of the prior's. An axis below this carries no information, only traces of defocus and view
_SAMPLE = 20_000
_NEIGHBOURS = 6

_TEST_VALUES = 2**23


def active_axes(means: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(L,)` centre of `(N, L)` posterior means and the `(L, A)` principal axes that are in use, A ≥ 1."""
    variances, axes = torch.linalg.eigh(torch.atleast_2d(means.T.cov()))
    return means.mean(0), axes.flip(1)[:, : max(1, int((variances > _ACTIVE_VARIANCE).sum()))].contiguous()


class LatentFeatures(NamedTuple):
    """J functions of a latent, each of mean 0 and variance 1 over the particles, and uncorrelated."""

    anchors: torch.Tensor
    width: torch.Tensor
    mixing: torch.Tensor

    @classmethod
    def fit(cls, latents: torch.Tensor, count: int) -> "LatentFeatures":
        """Find at most `count` of the smoothest such functions of `(N, L)` latents."""
        sample = latents[torch.randperm(len(latents), generator=torch.Generator().manual_seed(0))[:_SAMPLE]]
        centres, _ = kmeans_plusplus(sample.numpy(), min(max(256, 4 * count), len(sample) // 4), random_state=0)
        anchors = torch.from_numpy(centres)
        spacing = torch.cdist(anchors, anchors).sort().values[:, min(_NEIGHBOURS, len(anchors) - 1)].median()
        width = spacing.clamp(1e-4, 0.5)
        weights = kernel_weights(sample, anchors, width).double()
        variances, axes = torch.linalg.eigh(weights.T.cov())
        count = max(1, min(count, int((variances > 1e-4 * variances[-1]).sum())))
        mixing = axes.flip(1)[:, :count] / variances.flip(0)[:count].clamp(min=1e-12).sqrt()
        return cls(anchors, width, (mixing - weights.mean(0) @ mixing).float())  # the weights sum to 1

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        """Map `(N, L)` latents to `(N, J)`."""
        return kernel_weights(latents, self.anchors, self.width) @ self.mixing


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
