"""Smooth functions of the latents, on which the particles are regressed to make the states' maps."""

from typing import NamedTuple

import torch
from sklearn.cluster import kmeans_plusplus

from nuvit_hf.models.state_maps import kernel_weights

_ACTIVE_VARIANCE = 0.05  # of the prior's. An axis below this carries no information, only traces of defocus and view
_SAMPLE = 20_000
_NEIGHBOURS = 6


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
