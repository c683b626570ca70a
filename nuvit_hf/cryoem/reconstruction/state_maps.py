"""After training: from the latents and the full-size particles to the maps of the states.

A state's map is the consensus plus a weighted sum of J *changes*. Each change is the backprojection of the particles,
less the consensus, weighted by one smooth function of their latents.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.cluster import kmeans_plusplus

from nuvit_hf.cryoem.backprojection import HalfMaps, filter_shells, wiener_gains
from nuvit_hf.cryoem.consensus import Consensus
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.projection import Projector, grid_size_for
from nuvit_hf.cryoem.reconstruction.embedding import Embedding
from nuvit_hf.cryoem.reconstruction.gains import HeldOutGains, local_reliability
from nuvit_hf.cryoem.reconstruction.recipe import MapOptions
from nuvit_hf.cryoem.reconstruction.screening import Screening
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_maps import kernel_weights
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.processes import add_up, process_count, rank
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.stages import Tensors, stage

_ACTIVE_VARIANCE = 0.05  # of the prior's. An axis below this carries no information, only traces of defocus and view
_LEAST_CORRELATION = 0.3
_SAMPLE = 20_000
_NEIGHBOURS = 6
_TEST_VALUES = 2**23


class LatentFeatures(NamedTuple):
    """J functions of a posterior mean, each of mean 0 and variance 1 over the particles, and uncorrelated.

    The fields are those of `StateMaps`.
    """

    centre: torch.Tensor
    axes: torch.Tensor
    anchors: torch.Tensor
    width: torch.Tensor
    mixing: torch.Tensor

    @classmethod
    def fit(
        cls, means: torch.Tensor, count: int, places: torch.Tensor, probabilities: torch.Tensor | None = None
    ) -> "LatentFeatures":
        """Find the axes of `(N, L)` means that carry signal, and at most `count` functions. All are on the host.

        Args:
            places: `(N, K)` along the axes of change that passed the test. With K = 0, every axis in use is kept.
            probabilities: `(N, S)` of fixed states. The functions then follow those, and otherwise are the smoothest.
        """
        centre, used = means.mean(0), _signal_axes(means, places)
        rows = torch.randperm(len(means), generator=torch.Generator().manual_seed(0))[:_SAMPLE]
        sample = (means[rows] - centre) @ used
        centres, _ = kmeans_plusplus(sample.numpy(), min(max(256, 4 * count), len(sample) // 4), random_state=0)
        anchors = torch.from_numpy(centres)
        spacing = torch.cdist(anchors, anchors).sort().values[:, min(_NEIGHBOURS, len(anchors) - 1)].median()
        width = spacing.clamp(1e-4, 0.5)
        weights, targets = kernel_weights(sample, anchors, width).double(), torch.eye(len(anchors)).double()
        if probabilities is not None:  # each anchor gets the mean probabilities of the particles near it
            targets = weights.T @ probabilities[rows].double() / weights.sum(0)[:, None].clamp(min=1e-12)
        variances, axes = torch.linalg.eigh((weights @ targets).T.cov())
        count = max(1, min(count, int((variances > 1e-4 * variances[-1]).sum())))
        mixing = targets @ axes.flip(1)[:, :count] / variances.flip(0)[:count].clamp(min=1e-12).sqrt()
        return cls(centre, used, anchors, width, (mixing - weights.mean(0) @ mixing).float())  # the weights sum to 1

    def __call__(self, means: torch.Tensor) -> torch.Tensor:
        """Map `(N, L)` posterior means to `(N, J)`."""
        return kernel_weights((means - self.centre) @ self.axes, self.anchors, self.width) @ self.mixing


def _signal_axes(means: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Return `(L, A)` principal axes of the latents that are in use, and that correlate with the places."""
    variances, axes = torch.linalg.eigh(torch.atleast_2d(means.T.cov()))
    used = axes.flip(1)[:, : max(1, int((variances > _ACTIVE_VARIANCE).sum()))]
    if not places.shape[1]:
        return used
    (own, scales), (theirs, _) = (torch.linalg.qr(x - x.mean(0)) for x in (means @ used, places.float()))
    directions, correlations, _ = torch.linalg.svd(own.T @ theirs)
    kept = directions[:, : max(1, int((correlations > _LEAST_CORRELATION).sum()))]
    used = used @ torch.linalg.qr(torch.linalg.pinv(scales) @ kept).Q
    used = used @ torch.linalg.eigh(torch.atleast_2d((means @ used).T.cov()))[1].flip(1)
    return used * used.gather(0, used.abs().argmax(0, keepdim=True)).sign()


class StateMapping:
    """Maps the changes from the training particles, and scales them on the others. The work is kept in `folder`.

    `embedding` holds the posterior means and contrasts of all of the stream's particles.
    """

    def __init__(
        self,
        model: NUViTForReconstruction,
        stream: ParticleStream,
        embedding: Embedding,
        consensus: Consensus,
        options: MapOptions,
        folder: Path,
    ) -> None:
        self.model, self.stream, self.embedding, self.consensus = model, stream, embedding, consensus
        self.options, self.folder = options, folder
        self.size = max(model.config.image_size, min(options.box_size, len(consensus.mask)))
        self.mask, self.grid_size = (
            resize_mask(consensus.variable, self.size),
            grid_size_for(consensus.support, self.size),
        )
        self.projector = Projector(crop_volume(consensus.density[None], self.size), self.grid_size)

    @torch.no_grad()
    def run(self, train: Rows, validation: Rows, screening: Screening) -> Tensors:
        """Return the buffers of the model's `StateMaps`. A molecule that does not vary gets no changes."""
        states = screening.states if screening.states and screening.states.are_fixed else None

        def fit() -> Tensors:
            places = torch.from_numpy(screening.places[train])
            targets = torch.from_numpy(states.probabilities[train]) if states else None
            latents = self.embedding.latents[train]
            return LatentFeatures.fit(latents, self.options.num_changes, places, targets)._asdict()

        features = LatentFeatures(**stage(self.folder / "features.safetensors", fit, self.stream.device))
        changes, gains = self.mask.new_zeros(0), torch.zeros(0, 1)
        if screening.results["variability_found"]:
            changes = self._changes(train, features)
            gains = self._held_out(validation, features, changes).gains(are_known=states is not None)

        kept, inside = gains.any(1).nonzero()[:, 0].tolist(), self.mask > 0
        values = changes.new_zeros(len(kept), int(inside.sum()))
        for place in range(rank(), len(kept), process_count()):
            values[place] = filter_shells(changes[kept[place]], gains[kept[place]])[inside]
        add_up([values])
        scale, shown = self.stream.map_scale(len(self.consensus.mask)), self.consensus.mask > 0
        return {
            **features._replace(mixing=features.mixing[:, kept])._asdict(),
            "consensus": self.consensus.shown()[shown] * scale,
            "consensus_support": shown,
            "changes": values * scale,
            "change_support": inside,
        }

    def _residual(self, rows: Rows, batch: ParticleBatch) -> ParticleBatch:
        contrast = self.embedding.contrast[rows, None].to(self.stream.device)
        return self.projector.subtract(batch._replace(ctf=batch.ctf * contrast))

    def _changes(self, rows: Rows, features: LatentFeatures) -> torch.Tensor:
        """Return the `(J, D, D, D)` changes, each filtered by the agreement of its half maps."""
        stream, count = self.stream, features.mixing.shape[1]
        sums = HalfMaps(self.size, self.grid_size, stream.device, count)

        def insert(chunk: Rows, batch: ParticleBatch) -> Arrays:
            weights = features(self.embedding.latents[chunk].to(stream.device))
            sums.add(self._residual(chunk, batch), stream.half_sets(chunk), weights)
            return {}

        by_half = rows[np.argsort(stream.half_sets(rows), kind="stable")]  # so that a whole batch goes into one grid
        stream.sweep(insert, by_half, self.size, "Mapping states", self.folder / "sums", sums.totals)

        changes, products = (self.mask.new_zeros(length, *self.mask.shape) for length in (count, 2))
        own = range(rank(), count, process_count())
        for number, *halves in zip(own, *(half.each_map(own) for half in sums.halves), strict=True):
            pair = torch.stack(halves) * self.mask
            first, second = filter_shells(pair, wiener_gains(pair))
            changes[number] = (first + second) / 2
            products += torch.stack([first * second, changes[number].square()])
        add_up([changes, products])
        return changes.mul_(self.mask * local_reliability(products))

    def _held_out(self, rows: Rows, features: LatentFeatures, changes: torch.Tensor) -> HeldOutGains:
        model, tables = self.model, self.model.volumes.tables()

        def infer(batch: ParticleBatch, hidden: torch.Tensor) -> torch.Tensor:
            seen = ParticleBatch(batch.spectra * ~hidden[..., None], batch.ctf * ~hidden, batch.rotations)
            return features(model.latents(seen, model.volumes(seen, tables)))

        sums = HeldOutGains(Projector(changes, self.grid_size), infer)

        def add(chunk: Rows, batch: ParticleBatch) -> Arrays:
            step = max(1, _TEST_VALUES // (batch.spectra[0].numel() * len(changes)))
            cropped, residual = batch.cropped(model.config.image_size), self._residual(chunk, batch)
            for part in (slice(start, start + step) for start in range(0, len(chunk), step)):
                sums.add(chunk[part], cropped.select(part), residual.select(part))
            return {}

        self.stream.sweep(add, rows, self.size, "Scaling states", self.folder / "gains", [sums.matches, sums.energies])
        return sums
