"""The shape of the cloud of latents: its principal axes, its clusters, and paths through it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin
from sklearn.neighbors import NearestNeighbors

from nuvit_hf.cryoem.analysis.umap import umap_layout
from nuvit_hf.io.errors import InputError

Latents = NDArray[np.float32]
Positions = NDArray[np.int64]
_CLUSTERED, _NODES, _SMOOTHING = 50_000, 1500, 15
_HOP_POWER = 3  # many short hops then cost less than one long one, so paths keep to where the particles are
_LONGEST_HOP = 3  # in median hops. A gap counts as no longer than this when the frames are spaced
_UMAP_BLUR = 0.1  # of the latents' spread. UMAP would curl up a thread as thin as prototypes make
_ENDS = (0.03, 0.97)


class LatentSpace(NamedTuple):
    """What is found in `(N, L)` latents. Positions count their rows.

    Attributes:
        pca, explained: `(N, L)` principal components, and their `(L,)` shares of the variance.
        umap: `(N, 2)`.
        clusters, centres: `(N,)` numbers from 1, or 0 for junk, and the `(K,)` positions of central particles.
        trajectories: By name, the positions of the particles at each frame.
    """

    pca: Latents
    explained: NDArray[np.floating]
    umap: Latents
    clusters: NDArray[np.int64]
    centres: Positions
    trajectories: dict[str, Positions]

    @classmethod
    def of(
        cls,
        latents: Latents,
        good: NDArray[np.bool_],
        states: Positions,
        counts: Sequence[int],
        frames: int,
        through: Sequence[int] = (),
    ) -> "LatentSpace":
        """Analyse the latents. Only the `good` ones, an `(N,)` mask, set the axes and carry the trajectories.

        Args:
            states, counts: The `(N,)` states, from 1, or 0 for junk; and how many clusters each state gets.
            through: The clusters that the trajectory "clusters" visits. By default, all.
        """
        axes = PCA().fit(latents[good].astype(np.float64))
        pca, labels, centres = axes.transform(latents).astype(np.float32), np.zeros_like(states), np.zeros(0, np.int64)
        for state, count in enumerate(counts, 1):
            if len(members := np.flatnonzero(states == state)):
                own, central = cluster(pca[members], count)
                labels[members], centres = own + len(centres), np.append(centres, members[central])
        if max(through, default=0) > len(centres):
            raise InputError(f"--through {max(through)}: the latents make only {len(centres)} clusters. Choose one.")
        numbers, kept = through or range(1, len(centres) + 1), np.flatnonzero(good)
        paths = Paths(pca[kept], labels[kept])
        stops = {f"pc{axis + 1}": paths.ends(axis) for axis in range(min(2, pca.shape[1]))}
        if len(numbers) > 1:
            stops = {"clusters": pca[centres[np.subtract(numbers, 1)]]} | stops
        trajectories = {name: kept[paths.through(points, frames)] for name, points in stops.items()}
        blur = np.random.default_rng(0).normal(0, _UMAP_BLUR * pca[good].std(), pca.shape).astype(np.float32)
        return cls(pca, axes.explained_variance_ratio_, umap_layout(pca + blur), labels, centres, trajectories)


def _sample(latents: Latents, count: int) -> Latents:
    return latents[np.random.default_rng(0).permutation(len(latents))[:count]]


def cluster(latents: Latents, count: int) -> tuple[NDArray[np.int64], Positions]:
    """Split `(N, L)` latents by k-means into at most `count` clusters. Neighbours get consecutive numbers.

    Returns:
        Each latent's `(N,)` cluster, from 1, and the position of the latent nearest to each cluster's centre.
    """
    sample = _sample(latents, _CLUSTERED)
    means = KMeans(min(count, len(np.unique(sample, axis=0))), n_init=4, random_state=0).fit(sample).cluster_centers_
    used, labels = np.unique(pairwise_distances_argmin(latents, means), return_inverse=True)
    order = _short_tour(means := means[used])
    return order.argsort()[labels] + 1, pairwise_distances_argmin(means[order], latents)


def _short_tour(points: Latents) -> Positions:
    """Order `(K, L)` points by always going to the nearest one left, from the start that makes this shortest."""
    distances, starts = cdist(points, points), np.arange(len(points))
    tours, left = [starts], ~np.eye(len(points), dtype=bool)
    while left.any():
        tours.append(np.where(left, distances[tours[-1]], np.inf).argmin(1))
        left[starts, tours[-1]] = False
    steps = np.array(tours)
    return steps[:, distances[steps[:-1], steps[1:]].sum(0).argmin()]


class Paths:
    """Routes through the populated part of `(N, L)` latents, in which each of their `(N,)` clusters has a place."""

    def __init__(self, latents: Latents, clusters: Positions) -> None:
        each = [_sample(latents[clusters == number], _SMOOTHING) for number in np.unique(clusters)]
        self.latents, sample = latents, np.vstack([_sample(latents, _NODES), *each])
        # Each node is the median of its neighbours, which draws it from the noise towards the ridge of the cloud.
        index = NearestNeighbors(n_neighbors=min(_SMOOTHING, len(sample) // 10 + 1)).fit(sample)
        self.nodes = np.unique(np.median(sample[index.kneighbors(sample)[1]], 1), axis=0)
        self.costs = csr_array(cdist(self.nodes, self.nodes) ** _HOP_POWER)

    def ends(self, axis: int) -> Latents:
        """Return `(2, L)` typical points at the low and the high end of an axis."""
        ends = []
        for value in np.quantile(self.nodes[:, axis], _ENDS):
            near = self.nodes[np.abs(self.nodes[:, axis] - value).argsort()[: len(self.nodes) // 30 + 1]]
            ends.append(near[cdist(near, near).sum(1).argmin()])
        return np.stack(ends)

    def through(self, stops: Latents, frames: int) -> Positions:
        """Return the positions of `frames` latents, evenly spaced on a route through `(S, L)` stops.

        The route jumps over an empty gap, and puts no frame in it.
        """
        nearest = pairwise_distances_argmin(stops, self.nodes)
        route = [nearest[0]]
        for last, goal in pairwise(nearest):
            towards_goal = dijkstra(self.costs, indices=goal, return_predecessors=True)[1]
            while last != goal:
                route.append(last := towards_goal[last])
        points = np.vstack([stops[0], self.nodes[route[1:-1]], stops[-1]])
        hops = np.linalg.norm(np.diff(points, axis=0), axis=1)
        longest = _LONGEST_HOP * np.median(hops)
        along = np.append(0, hops.clip(max=longest).cumsum())
        hop, share = np.divmod(np.interp(np.linspace(0, along[-1], frames), along, np.arange(len(along))), 1)
        start, end = hop.astype(int), (hop.astype(int) + 1).clip(max=len(hops))
        share = np.where(np.append(hops, 0)[start] > longest, share.round(), share)[:, None]
        wanted = (1 - share) * points[start] + share * points[end]
        return pairwise_distances_argmin(wanted.astype(np.float32), self.latents)
