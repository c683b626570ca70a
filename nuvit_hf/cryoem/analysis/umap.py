"""UMAP (McInnes, Healy and Melville, 2018), with each epoch as a few array operations so that nothing is compiled."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from tqdm.auto import tqdm

_SAMPLE, _CHUNK = 10_000, 50_000
_NEIGHBOURS, _PLACING_NEIGHBOURS = 15, 5
_EPOCHS, _NEGATIVES, _LONGEST_STEP = 200, 5, 4.0
_A, _B = 1.577, 0.895  # points d apart have the similarity 1 / (1 + a d^2b). These fit a minimum distance of 0.1
_START_RADIUS, _SAME_ISLAND = 5.0, 2.0
_MOST_AXES_FOR_A_TREE = 7


def umap_layout(latents: NDArray[np.float32]) -> NDArray[np.float32]:
    """Map `(N, L)` latents to `(N, 2)`. A sample is laid out, and the rest are placed among their neighbours in it."""
    rng = np.random.default_rng(0)
    sample, rest = np.split(rng.permutation(len(latents)), [_SAMPLE])
    algorithm = "kd_tree" if latents.shape[1] <= _MOST_AXES_FOR_A_TREE else "brute"
    index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(sample)) - 1, algorithm=algorithm).fit(latents[sample])
    places = np.empty(len(latents), np.complex64)
    places[sample] = fitted = _optimise(_fuzzy_graph(*index.kneighbors()), _start(latents[sample], rng), rng)
    for start in tqdm(range(0, len(rest), _CHUNK), desc="Placing on the UMAP", unit="", delay=2, leave=False):
        rows = rest[start : start + _CHUNK]
        distances, neighbours = index.kneighbors(latents[rows], _PLACING_NEIGHBOURS)
        near = fitted[neighbours]
        weights = (np.abs(near - near[:, :1]) < _SAME_ISLAND) / (distances**2 + 1e-12)
        places[rows] = np.average(near, 1, weights)
    return places.view(np.float32).reshape(-1, 2)


def _fuzzy_graph(distances: NDArray[np.floating], neighbours: NDArray[np.integer]) -> sparse.coo_array:
    """Weight the `(n, k)` edges so that each point's sum to log₂(k + 1), then join their two directions."""
    count, k = distances.shape
    excess, log_scale = distances - distances[:, :1], np.zeros((count, 1))
    for step in 8 * 0.5 ** np.arange(20):
        weights = np.exp(-excess / np.exp(log_scale))
        log_scale += np.where(weights.sum(1, keepdims=True) > np.log2(k + 1), -step, step)
    graph = sparse.csr_array((weights.ravel(), neighbours.ravel(), k * np.arange(count + 1)), (count, count))
    return (graph + graph.T - graph * graph.T).tocoo()


def _start(latents: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.complex64]:
    """Start from the principal axes, which keeps the islands in their places relative to each other."""
    plane = PCA(2, svd_solver="full").fit_transform(np.pad(latents, ((0, 0), (0, 1))))
    plane = _START_RADIUS * plane / (2 * plane[:, 0].std() + 1e-12) + rng.normal(0, 0.01, plane.shape)
    return (plane[:, 0] + 1j * plane[:, 1]).astype(np.complex64)


def _optimise(
    graph: sparse.coo_array, places: NDArray[np.complex64], rng: np.random.Generator
) -> NDArray[np.complex64]:
    """Draw edges by their weights, pull their ends together, and push one end from random points."""
    for rate in tqdm(np.linspace(1, 0, _EPOCHS, endpoint=False).tolist(), desc="UMAP", unit="", delay=2, leave=False):
        drawn = rng.random(graph.nnz) < graph.data
        heads, tails = graph.row[drawn], graph.col[drawn]
        offsets = places[heads] - places[np.vstack([tails, rng.integers(len(places), size=(_NEGATIVES, len(heads)))])]
        lengths = np.abs(offsets) + 1e-6
        closeness = 1 / (1 + _A * lengths ** (2 * _B))
        forces = 2 * _B * closeness * lengths / (1e-3 + lengths**2)
        forces[0] = -2 * _B * (1 - closeness[0]) / lengths[0]
        steps = offsets * (rate * forces.clip(-_LONGEST_STEP, _LONGEST_STEP) / lengths)
        np.add.at(places, heads, steps.sum(0))
        np.add.at(places, tails, -steps[0])
    return places
