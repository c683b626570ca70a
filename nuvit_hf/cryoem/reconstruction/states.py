"""States: groups of particles with a gap between them, once the noise of their places has been allowed for."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit
from scipy.stats import norm

from nuvit_hf.cryoem.reconstruction.mixtures import Mixture, Values, fit_mixture
from nuvit_hf.train.rows import sample_rows

_FITTED, _COMPONENTS = 20_000, 12
_GAP = 2.5  # in sums of two components' standard deviations. The two halves of an even spread are 1.73 apart
_EVEN_SPREAD, _SURE = 1 / 4, 5.0  # a gap must beat standard deviations of this share of it, by this log likelihood
_BRIDGE = 0.2  # of the lower of two peaks: a thinner component between them is no bridge
_BROAD = 0.2  # of the way to the nearest state: a state with a larger standard deviation moves in itself
MOST_CLUSTERS, _FEWEST_MEMBERS = 20, 10
_SMALLEST_SPECIES = 0.002


class States(NamedTuple):
    """The `(N, S)` probabilities of S states, the largest first, and their `(S,)` numbers of clusters.

    A state that moves in itself has as many clusters as the noise lets one tell apart. Any other has one.
    """

    probabilities: Values
    clusters: NDArray[np.int64]

    @property
    def are_fixed(self) -> bool:
        """Whether no state moves in itself."""
        return bool((self.clusters == 1).all())

    def summary(self, weights: Values, units: int) -> list[dict[str, Any]]:
        """Return each state's population with its 95% interval, among weighted particles of so many independent units.

        The interval is from the observed information, so it is wider than a count's where states overlap.
        """
        shares = np.average(self.probabilities, 0, weights)
        information = units * weights.mean() * np.average((self.probabilities - shares) ** 2, 0, weights)
        logits = logit(shares.clip(0, 1))[:, None] + np.outer(information.clip(1e-6) ** -0.5, [-1.96, 1.96])
        return [
            {"population": float(share), "interval": ends.tolist(), "clusters": int(count)}
            for share, ends, count in zip(shares, expit(logits), self.clusters, strict=True)
        ]


def places_of(values: Values, controls: Values, factors: Values) -> tuple[Values, Values]:
    """Turn the arrays of `AxisFits` into `(N, K)` places, in units of typical noise, and `(N, K, K)` covariances."""
    inverse = np.linalg.inv(factors).mT
    covariances = (inverse * controls.var(0)) @ inverse.mT
    whitening = np.linalg.inv(np.linalg.cholesky(np.linalg.inv(np.linalg.inv(covariances).mean(0))))
    return (inverse @ values[..., None])[..., 0] @ whitening.T, whitening @ covariances @ whitening.T


def find_states(places: Values, covariances: Values, good: NDArray[np.bool_]) -> States:
    """Find the states among the `good` ones of `(N, K)` places, whose noise has these `(N, K, K)` covariances."""
    noise, rows = np.trace(covariances, axis1=1, axis2=2) / places.shape[1], sample_rows(np.flatnonzero(good), _FITTED)
    mixture = fit_mixture(places[rows], noise[rows], _COMPONENTS)
    memberships = mixture.memberships(places, noise)
    labels = _join(mixture, places[rows], covariances[rows], memberships[rows])
    members = (labels[:, None] == np.unique(labels)).astype(float)
    members = members[:, np.argsort(-mixture.shares @ members)]
    parts = [Mixture(*(values[own > 0] for values in mixture)) for own in members.T]
    probabilities = memberships @ members
    clusters = [
        _cluster_count(part, [x for x in parts if x is not part], places[rows], noise[rows], weights[rows])
        for part, weights in zip(parts, probabilities.T, strict=True)
    ]
    return States(probabilities, np.array(clusters))


def _join(mixture: Mixture, places: Values, covariances: Values, memberships: Values) -> NDArray[np.int64]:
    """Return the `(M,)` components' states, the densest first. A thin haze between two states does not join them."""
    heights = mixture.shares / np.sqrt(np.linalg.det(mixture.covariances + np.eye(places.shape[1])))
    order, labels = np.argsort(-heights), np.arange(len(heights))
    for place, own in enumerate(order[1:], 1):
        denser = sorted(order[:place], key=lambda other: np.linalg.norm(mixture.means[other] - mixture.means[own]))
        if mixture.shares[own] * len(places) < _FEWEST_MEMBERS:
            labels[own] = labels[denser[0]]
            continue
        near = [other for other in denser if not _has_gap(mixture, [own, other], places, covariances, memberships)]
        for other in near:
            peak = min(heights[labels == labels[x]].max() for x in (own, other))
            if heights[own] >= _BRIDGE * peak:
                labels[labels == labels[own]] = labels[other]
    return labels


def _has_gap(mixture: Mixture, pair: list[int], places: Values, covariances: Values, memberships: Values) -> bool:
    """Tell whether two components are far apart for their widths, and surely so despite the noise."""
    line = np.subtract(*mixture.means[pair])
    line /= (distance := np.linalg.norm(line)) + 1e-12
    if distance <= _GAP * (widths := np.sqrt(line @ mixture.covariances[pair] @ line)).sum():
        return False
    near = (weights := memberships[:, pair].sum(1)) > 0.01
    along, noise, weights = places[near] @ line, line @ covariances[near] @ line, weights[near]

    if distance > 3 * _GAP * math.sqrt(np.median(noise)):  # beyond any doubt that the noise could raise
        return True

    def cost(first: float, second: float, odds: float, *widths: float) -> float:
        deviations = np.sqrt(noise + (np.array(widths)[:, None] * (first - second)) ** 2)
        logs = norm.logpdf(along, [[first], [second]], deviations) - np.logaddexp(0, [[-odds], [odds]])
        return -float(weights @ np.logaddexp(*logs))

    start = [*mixture.means[pair] @ line, math.log(np.divide(*mixture.shares[pair]))]
    apart = cost(*start, *widths / distance)
    return minimize(lambda x: cost(*x, _EVEN_SPREAD, _EVEN_SPREAD), start, tol=0.1).fun > apart + _SURE


def _cluster_count(state: Mixture, others: list[Mixture], places: Values, noise: Values, weights: Values) -> int:
    """Return how many places within a state can be told apart: e to the information in a particle."""
    state = state._replace(shares=state.shares / state.shares.sum())
    offsets = state.means - state.shares @ state.means
    spread = np.linalg.eigvalsh(
        np.tensordot(state.shares, state.covariances + offsets[..., None] * offsets[:, None], 1)
    )
    distances = (np.linalg.norm(x.means - state.shares @ state.means, axis=1).min() for x in others)
    if math.sqrt(spread[-1]) < _BROAD * min(distances, default=0):
        return 1
    logs = -places.shape[1] * (1 + np.log(noise)) / 2 - state.log_densities(places, noise)
    count = min(round(math.exp(np.average(logs, weights=weights))), MOST_CLUSTERS)
    return 1 if others and count < 3 else max(count, 2)


def species_states(latents: NDArray[np.floating], good: NDArray[np.bool_]) -> States:
    """Find the states of a mixture of many molecules, which are too many for a few axes, in its `(N, L)` latents."""
    from sklearn.cluster import HDBSCAN
    from sklearn.metrics import pairwise_distances_argmin

    sample = latents[sample_rows(np.flatnonzero(good), _FITTED)]
    labels = HDBSCAN(max(_FEWEST_MEMBERS, int(_SMALLEST_SPECIES * len(sample))), copy=True).fit_predict(sample)
    if labels.max() < 1:
        return States(np.ones((len(latents), 1)), np.array([MOST_CLUSTERS]))
    labels = labels[labels >= 0][pairwise_distances_argmin(latents, sample[labels >= 0])]
    order = np.argsort(-np.bincount(labels))
    return States((labels[:, None] == order).astype(np.float32), np.ones(len(order), np.int64))
