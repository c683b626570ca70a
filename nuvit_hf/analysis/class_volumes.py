"""The volumes along which labelled classes of particles differ, in closed form."""

from collections.abc import Iterable

import torch

from nuvit_hf.analysis.backprojection import HalfMaps, denoise, filter_shells, half_agreement
from nuvit_hf.models.half_disc import ParticleBatch


def class_difference(batches: Iterable[tuple[ParticleBatch, torch.Tensor]], everything: HalfMaps) -> torch.Tensor:
    """Return `(2, D, D, D)` half maps of a class's difference from the consensus, times the root of its share.

    Args:
        batches: Its particles less the consensus, with their half sets.
        everything: All classes together. Its weights stand in for the class's own, which are full of holes.
    """
    own = HalfMaps(everything.halves[0].box_size, everything.halves[0].grid_size)
    for batch, half_set in batches:
        own.add(batch, half_set)
    for half, whole in zip(own.halves, everything.halves, strict=True):
        half.weights = whole.weights * (half.weights.sum() / whole.weights.sum().clamp(min=1e-30)).sqrt()
    return own.maps()[:, 0]


def principal_volumes(halves: torch.Tensor, mask: torch.Tensor, shell_weights: torch.Tensor, most: int) -> torch.Tensor:
    """Find the combinations of F maps on which two half sets agree best.

    Args:
        halves: `(2, F, D, D, D)` each class's `class_difference`.
        shell_weights: `(D // 2,)` how much a difference in each shell shows in a particle: the mean whitened CTF².
    Returns:
        `(K, D, D, D)` denoised volumes, for the K ≤ `most` that stand above the noise.
    """
    masked = halves * mask
    radius = torch.arange(len(shell_weights)).clamp(min=1)  # a slice meets a share of a shell that falls with it
    gains = (shell_weights / radius * half_agreement(masked).mean(0)).sqrt()
    first, second = (filter_shells(half, gains)[:, mask > 0] for half in masked)
    cross = (first @ second.T).double()
    strengths, combinations = torch.linalg.eigh(cross + cross.T)
    count = int((strengths > -strengths[0].clamp(max=0)).sum().clamp(1, most))  # noise alone gives both signs alike
    best = combinations.flip(1)[:, :count].float()
    return denoise(torch.einsum("fk,hfzyx->hkzyx", best, halves), mask)
