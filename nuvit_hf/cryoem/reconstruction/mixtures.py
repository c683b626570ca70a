"""Gaussian mixtures for points whose noise is known: extreme deconvolution (Bovy, Hogg and Roweis, 2011).

A component's covariance is the spread of its true values, so it is zero for particles that are all alike.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

Values = NDArray[np.float64]
_MOST_STEPS, _SETTLED = 40, 0.3  # a fit ends once a step gains less log likelihood than that
_LEAST_SPREAD = 1e-4
_FARTHEST = 0.003  # the share of the points, worst explained first, from which a rare component may start


class Mixture(NamedTuple):
    """M components in K dimensions: `(M,)` shares, `(M, K)` means and `(M, K, K)` covariances."""

    shares: Values
    means: Values
    covariances: Values

    def _terms(self, points: Values, noise: Values) -> tuple[Values, Values, Values, Values]:
        """Return the `(M, N)` log densities; and, on the components' `(M, K, K)` own axes, the `(M, K, N)` inverse
        variances and the offsets times those."""
        spreads, axes = np.linalg.eigh(self.covariances)
        offsets = axes.mT @ points.T - axes.mT @ self.means[..., None]
        precisions = 1 / (spreads[..., None] + noise)
        pulls = offsets * precisions
        logs = np.log(self.shares)[:, None] + (np.log(precisions.prod(1)) - (offsets * pulls).sum(1)) / 2
        return logs, axes, precisions, pulls

    def memberships(self, points: Values, noise: Values) -> Values:
        """Return the `(N, M)` probabilities for `(N, K)` points, whose noise has the `(N,)` variances on each axis."""
        return softmax(self._terms(points, noise)[0], 0).T

    def log_densities(self, points: Values, noise: Values) -> Values:
        """Return each point's `(N,)` log density, without the factors of 2π."""
        return np.logaddexp.reduce(self._terms(points, noise)[0], 0)

    def refined(self, points: Values, noise: Values) -> tuple["Mixture", float]:
        """Climb the likelihood from here, and return the mixture and its log likelihood.

        Each step is one of Fisher's scoring. Expectation-maximisation would take thousands to reach a spread of 0.
        """
        mixture, best = self, (self, -math.inf)
        for _ in range(_MOST_STEPS):
            logs, axes, precisions, pulls = mixture._terms(points, noise)
            weights = np.exp(logs - (highest := logs.max(0)))
            likelihood, before = float((np.log(weights.sum(0)) + highest).sum()), best[1]
            best = max(best, (mixture, likelihood), key=lambda fit: fit[1])
            if abs(likelihood - before) < _SETTLED:
                break
            weights = (weights / weights.sum(0) + 1e-12)[:, None]
            weighted, sums = weights * pulls, (weights * precisions).sum(2)
            slopes = weighted @ pulls.mT - sums[..., None] * np.eye(points.shape[1])
            change = axes @ (slopes / ((weights * precisions) @ precisions.mT)) @ axes.mT
            spreads, turned = np.linalg.eigh(mixture.covariances + change)
            covariances = (turned * spreads.clip(_LEAST_SPREAD * noise.mean())[:, None]) @ turned.mT
            means = mixture.means + (axes @ (weighted.sum(2) / sums)[..., None])[..., 0]
            mixture = Mixture(weights.mean((1, 2)), means, covariances)
        return best

    def _grown(self, points: Values, noise: Values) -> list["Mixture"]:
        """Return two starts with one more component: the widest split in two, and one for the farthest points."""
        spreads, axes = np.linalg.eigh(self.covariances)
        widest = int((self.shares * spreads[:, -1]).argmax())
        step = 0.85 * math.sqrt(spreads[widest, -1]) * axes[widest, :, -1]
        split = Mixture(*(np.concatenate([values, values[[widest]]]) for values in self))
        split.shares[[widest, -1]] /= 2
        split.means[[widest, -1]] += [-step, step]
        split.covariances[[widest, -1]] -= np.outer(step, step)
        far = points[self.log_densities(points, noise).argsort()[: max(3, int(_FARTHEST * len(points)))]]
        typical = far[np.linalg.norm(far[:, None] - far, axis=2).sum(1).argmin()]
        rare = _FARTHEST, typical, np.eye(len(typical)) * noise.mean()
        rest = self._replace(shares=self.shares * (1 - _FARTHEST))
        return [split, Mixture(*(np.concatenate([old, [new]]) for old, new in zip(rest, rare, strict=True)))]


def fit_mixture(points: Values, noise: Values, most: int) -> Mixture:
    """Fit `(N, K)` points with `(N,)` noise variances. Components are added, up to `most`, while the BIC improves."""
    count, size = points.shape
    start = Mixture(np.ones(1), points.mean(0)[None], np.atleast_2d(np.cov(points.T))[None])
    (mixture, likelihood), cost = start.refined(points, noise), (size + 1) * (size + 2) / 4 * math.log(count)
    while len(mixture.shares) < most:
        grown, gained = max((x.refined(points, noise) for x in mixture._grown(points, noise)), key=lambda fit: fit[1])
        if gained < likelihood + cost:
            break
        mixture, likelihood = grown, gained
    return mixture
