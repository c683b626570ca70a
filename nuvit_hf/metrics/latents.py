"""Scores of a latent space against the true states of simulated particles."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

_SAMPLE = 2000  # ranking all pairs takes memory that grows with the square of the count


def ring_scores(
    latents: NDArray[np.floating], angle_degrees: NDArray[np.floating], neighbours: int = 10
) -> dict[str, float]:
    """Compare the first 2,000 of `(N, L)` latents with the ring of their `(N,)` true angles.

    "trustworthiness" is 1 if neighbours in the latent space are neighbours on the ring, and "continuity" if the
    reverse holds. "neighbour_angle" is the median true angle to the five nearest latents.
    """
    latents, angle = latents[:_SAMPLE], np.radians(angle_degrees[:_SAMPLE])
    ring = np.stack([np.cos(angle), np.sin(angle)], 1)
    nearest = NearestNeighbors(n_neighbors=5).fit(latents).kneighbors(return_distance=False)
    return {
        "trustworthiness": float(trustworthiness(ring, latents, n_neighbors=neighbours)),
        "continuity": float(trustworthiness(latents, ring, n_neighbors=neighbours)),
        "neighbour_angle": float(np.median(np.abs(np.angle(np.exp(1j * (angle[nearest] - angle[:, None])), deg=True)))),
    }


def cluster_scores(latents: NDArray[np.floating], labels: NDArray[np.integer]) -> dict[str, float]:
    """Cluster `(N, L)` latents by k-means into as many groups as `(N,)` labels has, and return "ari" and "ami"."""
    found = KMeans(len(np.unique(labels)), n_init=3, random_state=0).fit_predict(latents)
    return {"ari": float(adjusted_rand_score(labels, found)), "ami": float(adjusted_mutual_info_score(labels, found))}
