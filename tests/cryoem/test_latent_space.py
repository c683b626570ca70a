import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from nuvit_hf.cryoem.analysis import umap
from nuvit_hf.cryoem.analysis.latent_space import LatentSpace, Paths, cluster
from nuvit_hf.cryoem.reconstruction.outliers import outlier_scores
from nuvit_hf.cryoem.reconstruction.results import convergence


def horseshoe(count):
    """Three quarters of a ring that is bent through four dimensions, and its angles."""
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 1.5 * np.pi, count)
    points = np.stack([np.cos(angle), np.sin(angle), 0.7 * np.cos(2 * angle), 0.7 * np.sin(2 * angle)], 1)
    return (points + rng.normal(0, 0.08, points.shape)).astype(np.float32), angle


def test_a_trajectory_follows_the_cloud_evenly_and_clusters_are_numbered_along_it():
    latents, angle = horseshoe(1500)
    visited = angle[Paths(latents, np.ones(1500)).through(latents[[angle.argmin(), angle.argmax()]], 10)]
    np.testing.assert_allclose(visited, np.linspace(0, 1.5 * np.pi, 10), atol=0.3)
    steps = np.diff(angle[cluster(latents, 8)[1]])
    assert (steps > 0).all() or (steps < 0).all()


def test_a_trajectory_jumps_a_gap_and_does_not_rest_on_the_strays_in_it():
    rng = np.random.default_rng(0)
    blobs = rng.normal(0, 0.3, (2000, 2)) + np.repeat([[-5, 0], [5, 0]], 1000, 0)
    latents = np.vstack([blobs, [[-2, 0], [0, 0], [2, 0]]]).astype(np.float32)
    paths = Paths(latents, np.ones(2003))
    x = latents[paths.through(paths.ends(0), 20), 0]
    assert np.abs(x).min() > 3.5 and x[0] < 0 < x[-1]


def test_umap_unbends_what_pca_folds_also_for_points_outside_its_sample(monkeypatch):
    monkeypatch.setattr(umap, "_SAMPLE", 600)
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 12
    latents = (np.eye(12)[labels] + rng.normal(0, 0.1, (1200, 12))).astype(np.float32)
    assert adjusted_rand_score(labels, KMeans(12, random_state=0).fit_predict(umap.umap_layout(latents))) > 0.99
    latents, _ = horseshoe(1200)
    assert trustworthiness(latents, umap.umap_layout(latents)) > 0.985


def test_junk_does_not_set_the_axes_and_is_in_no_cluster():
    latents, _ = horseshoe(400)
    latents[:40] += [0, 0, 0, 30]
    good = np.arange(400) >= 40
    space = LatentSpace.of(latents, good, good * 1, [5], 6)
    variances = np.linalg.eigvalsh(np.cov(latents[good].T))[::-1]
    np.testing.assert_allclose(np.cov(space.pca[good].T), np.diag(variances), atol=1e-4)
    assert all(good[frames].all() for frames in space.trajectories.values())
    assert set(space.clusters[~good]) == {0} and set(space.clusters[good]) == {1, 2, 3, 4, 5}
    asked = LatentSpace.of(latents, good, good * 1, [5], 6, (4, 2)).trajectories["clusters"]
    assert space.clusters[asked[[0, -1]]].tolist() == [4, 2]


def test_latents_on_one_axis_with_only_three_values_are_analysed():
    latents = (np.arange(150) % 3).astype(np.float32)[:, None]
    space = LatentSpace.of(latents, np.ones(150, bool), np.ones(150, int), [10], 4)
    assert adjusted_rand_score(latents[:, 0], space.clusters) == 1 and np.isfinite(space.umap).all()
    assert set(latents[space.trajectories["pc1"], 0]) == {0, 1, 2}


def test_outlier_scores_are_in_standard_deviations_of_each_optics_group():
    rng = np.random.default_rng(0)
    groups, match, residual = np.arange(4000) % 4 // 3, rng.normal(1, 0.1, 4000), rng.lognormal(0, 0.05, 4000)
    match[:8], residual[8:16] = 0.4, np.exp(0.05 * 6)
    scores = outlier_scores(match * (1 - 0.4 * groups), residual * (1 + groups), groups, groups >= 0)
    np.testing.assert_allclose(scores[:16], 6, atol=0.6)
    assert abs(roc_auc_score(groups, scores) - 0.5) < 0.03 and (scores[16:] > 3).mean() < 0.006


@pytest.mark.parametrize(
    ("losses", "steps", "verdict"),
    [
        ([-5, -9.5, -9.9, -10], 400, "converged"),
        ([-0.6, -0.02, -0.05, -0.07], 400, "converged"),
        ([-5, -7, -9, -10], 400, "improving"),
        ([-5, -9, -10, -8.5], 400, "overfitting"),
        ([-5, -5, -5, -5], 40, "too_short"),
    ],
)
def test_convergence(losses, steps, verdict):
    history = [{"step": steps * (n + 1) / 4, "eval_loss": loss} for n, loss in enumerate(losses)]
    assert convergence([{"step": 1, "loss": 3}, *history])["convergence"] == verdict
