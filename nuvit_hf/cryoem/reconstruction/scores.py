"""Score a reconstruction of simulated particles against their true states."""

from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_mutual_info_score, adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from nuvit_hf.cryoem.ceiling import read_true_volume
from nuvit_hf.cryoem.reconstruction.embedding import embed_particles, load_reconstruction
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.metrics.fsc import per_image_fsc_auc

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


def true_volumes(folder: Path, classes: Iterable[int]) -> Iterable[torch.Tensor]:
    """Yield the `(D, D, D)` map of each class."""
    return (read_true_volume(folder, str(x)) for x in classes)


def latent_scores(latents: NDArray[np.floating], labels: NDArray[np.integer], folder: Path) -> dict[str, float]:
    """Score `(N, L)` latents against `(N,)` classes and any hinge angles. Class 0, junk, is left out."""
    real = labels > 0
    scores = cluster_scores(latents[real], labels[real])
    if (folder / "particles.npz").is_file():
        truth = np.load(folder / "particles.npz")
        if "hinge_angle_degrees" in truth and np.array_equal(truth["class_number"], labels):
            scores |= ring_scores(latents[real], truth["hinge_angle_degrees"][real])
    return scores


def score_reconstruction(
    model: str | Path,
    data: str | Path,
    folder: Path,
    label_column: str | None,
    device: torch.device,
    **files: Unpack[ParticleFiles],
) -> dict[str, float]:
    """Return "fsc_auc" from the first particle of each class, its floor "consensus_fsc_auc", and `latent_scores`."""
    particles = read_particles(data, **files)
    labels = particles.column(label_column or "rlnClassNumber")
    if labels.dtype.kind not in "iu":
        raise InputError(f"{data}: the classes must be the numbers of the true volumes. Use --label-column.")
    saved = load_reconstruction(model, device)
    latents = embed_particles(saved, particles)
    classes, first = (values[int(labels.min() == 0) :] for values in np.unique(labels, return_index=True))
    consensus = saved.maps.consensus_map()
    if (shape := read_true_volume(folder, str(classes[0])).shape) != consensus.shape:
        raise InputError(f"The maps in {folder} have a box of {shape[0]}, but {model}'s have {len(consensus)}.")
    decoded = (saved.model.decode_volumes(torch.from_numpy(latents[[row]]))[0] for row in first)
    return {
        "count": len(labels),
        "fsc_auc": per_image_fsc_auc(decoded, true_volumes(folder, classes)),
        "consensus_fsc_auc": per_image_fsc_auc([consensus] * len(classes), true_volumes(folder, classes)),
        **latent_scores(latents, labels, folder),
    }
