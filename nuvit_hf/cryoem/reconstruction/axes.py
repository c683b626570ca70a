"""Search for a molecule's axes of change: difference maps along which its particles vary more than noise does.

The search starts from the places where the images vary most, which finds a part that few particles have, and from
smooth motions of the whole molecule. Power iterations then refine all the axes together. Each half of the particles
is measured along the other half's axes, since an axis holds the noise of the particles that made it.
"""

import math

import torch
from torch.nn.functional import grid_sample, max_pool3d

from nuvit_hf.cryoem.backprojection import HalfMaps, filter_shells, wiener_gains
from nuvit_hf.cryoem.masks import blurred
from nuvit_hf.cryoem.projection import Projector, derivatives
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.imaging import Groups
from nuvit_hf.cryoem.reconstruction.rigid import band_grid
from nuvit_hf.models.particle_batch import ParticleBatch, half_disc, to_images
from nuvit_hf.models.transform import fourier_resize
from nuvit_hf.train.rows import Rows

NUM_AXES, _PLACES = 8, 4
_BLOBS = (0.025, 0.05)  # standard deviations, as fractions of the box
_SCAN_SIDE, _SCANNED = 20, 10_000
_RARE_SHARE, _RARE_HEIGHT, _HIGHEST = 0.005, 2.5, 6.0  # a rare part's share of the particles; standard deviations
_RARE_WEIGHT = _RARE_SHARE * math.exp(-(_RARE_HEIGHT**2) / 2)
_MOTION_BOX = 6
_LOCAL_BLUR = 0.04  # of the box
_STRONG = 2.0  # an axis with this variance, where noise has 1, settles in half the steps
_LEAST_GAIN = 0.02
_VALUES, _PRIOR_STEPS, _PLAIN_SHARE = torch.linspace(-16, 16, 129), 100, 0.1


def starting_axes(remainders: Band, rows: Rows, region: torch.Tensor, density: torch.Tensor, seed: int) -> torch.Tensor:
    """Return `(NUM_AXES, d, d, d)` maps: blobs within a `(d, d, d)` region, and random motions of the density."""
    size, device = remainders.box_size, remainders.device
    axis = (torch.arange(_SCAN_SIDE, device=device) - _SCAN_SIDE // 2) / _SCAN_SIDE
    places = torch.cartesian_prod(axis, axis, axis)  # z, y, x
    inside = region[(places * size + size // 2).round().long().unbind(1)] > 0.5 * region.max()
    scores = places.new_full((len(_BLOBS), len(places)), -math.inf)
    scores[:, inside] = _scan(remainders, rows[:: math.ceil(len(rows) / _SCANNED)], places[inside])
    best, widths = scores.max(0)
    is_peak = best == max_pool3d(best.view(1, *(_SCAN_SIDE,) * 3), 3, 1, 1).flatten()
    heights, peaks = torch.where(is_peak, best, -math.inf).topk(_PLACES)
    peaks = peaks[heights > -math.inf]
    voxels = (torch.arange(size, device=device) - size // 2) / size
    squares = torch.cdist(places[peaks], torch.cartesian_prod(voxels, voxels, voxels)).square()
    blobs = (-squares / 2 / places.new_tensor(_BLOBS)[widths[peaks], None] ** 2).exp().view(-1, size, size, size)
    noise = torch.randn(NUM_AXES - len(blobs), 3, *(_MOTION_BOX,) * 3, generator=torch.Generator().manual_seed(seed))
    motions = (fourier_resize(noise.to(device), size, 3) * derivatives(density)[1]).sum(1)
    return torch.cat([blobs, motions]) * region


def _scan(remainders: Band, rows: Rows, places: torch.Tensor) -> torch.Tensor:
    """Score a blob of each width at `(V, 3)` places (z, y, x), in boxes from the middle: `(len(_BLOBS), V)`.

    A score is in standard errors: of the variance of the blob's matched filter over the particles, or of the evidence
    that a few particles have more or less density there.
    """
    size, device = remainders.box_size, remainders.device
    squares = half_disc(size, device).square().sum(1)
    blobs = (-2 * math.pi**2 * places.new_tensor(_BLOBS)[:, None] ** 2 * squares).exp()
    moments = places.new_zeros(3, len(_BLOBS), len(places))
    for _, batch in remainders.each(rows):
        filters = blobs * batch.ctf[:, None]
        matched = torch.view_as_complex(batch.spectra)[:, None] * filters / filters.norm(dim=2, keepdim=True)
        images = to_images(matched.flatten(0, 1), size).unflatten(0, matched.shape[:2])
        images /= images.square().mean(0).sqrt() + 1e-12  # neighbours make the edges noisier
        seen = (2 * places.flip(1) @ batch.rotations[:, :2].mT + 1 / size)[:, None]
        values = grid_sample(images, seen, "nearest", align_corners=False)[:, :, 0]
        ratios = (_RARE_HEIGHT * values.clamp(-_HIGHEST, _HIGHEST)).exp()
        rare = [(1 - _RARE_SHARE + _RARE_WEIGHT * x).log().sum(0) for x in (ratios, 1 / ratios)]
        moments += torch.stack([values.square().sum(0), *rare])
    variance = moments[0] / moments[0].median(1, keepdim=True).values
    return torch.maximum(math.sqrt(len(rows) / 2) * (variance - 1), (2 * moments[1:].amax(0).clamp(min=0)).sqrt())


def refined_axes(
    remainders: Band, rows: Rows, halves: Groups, axes: torch.Tensor, region: torch.Tensor, steps: int
) -> torch.Tensor:
    """Refine `(K, d, d, d)` axes on these rows, which `halves` puts in half 0 or 1.

    Returns:
        `(2, K, d, d, d)` each half's axes, in order of falling variance. Their slices have a mean energy of 1.
    """
    size, grid, pair = remainders.box_size, band_grid(remainders.box_size), torch.stack([axes, axes])
    for step in range(steps + 1):
        measures = [_measure(remainders, rows[halves == half], pair[1 - half]) for half in (0, 1)]
        matches, grams = (torch.cat(values) for values in zip(*measures, strict=True))
        turn = _uncorrelated(matches, grams.mean(0))
        pair = torch.einsum("kj,hkzyx->hjzyx", turn, pair)
        if step == steps or (2 * step >= steps and (matches @ turn[:, 0]).var() > _STRONG):
            break
        norms = ((grams @ turn) * turn).sum(1).clamp(min=1e-12).sqrt()
        features, slopes = _expected_signal((matches - matches.mean(0)) @ turn / norms)
        sums, sizes = HalfMaps(size, grid, remainders.device, len(axes)), [len(x[0]) for x in measures]
        for half, own in enumerate(features.split(sizes)):
            done = 0
            for chunk, batch in remainders.each(rows[halves == half]):
                sums.halves[half].add(batch, own[done : (done := done + len(chunk))])
        # By Stein's lemma, noise alone gives back each old axis times the slope of its feature.
        echo = (slopes * norms).mean(0)[:, None, None, None] * pair.flip(0)
        pair = denoised(sums.maps() - echo, region)
    return pair


def _measure(remainders: Band, rows: Rows, axes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(n, K)` inner products of the particles with the axes' slices, and the `(n, K, K)` ones of those."""
    projector = Projector(axes, band_grid(remainders.box_size))

    def products(batch: ParticleBatch) -> tuple[torch.Tensor, torch.Tensor]:
        slices = projector(batch).flatten(1, 2)
        return (batch.spectra.flatten(1)[:, None] @ slices)[:, 0], slices.mT @ slices

    matches, grams = zip(*(products(batch) for _, batch in remainders.each(rows)), strict=True)
    return torch.cat(matches), torch.cat(grams)


def _uncorrelated(matches: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    """Return `(K, K)` mixtures of the axes: in order of variance, each uncorrelated with those before it, of energy 1.

    Principal components would spread an axis that few particles have over all the others.
    """
    covariance, energies = torch.atleast_2d(matches.cpu().double().T.cov()), gram.cpu().double()
    order = (covariance.diagonal() / energies.diagonal()).argsort(descending=True)
    ordered = covariance[order][:, order]
    turn = torch.linalg.inv(torch.linalg.cholesky(ordered + torch.diag(1e-4 * ordered.diagonal() + 1e-60))).T
    turn = turn[order.argsort()]
    return (turn / ((energies @ turn) * turn).sum(0).clamp(min=1e-60).sqrt()).to(gram)


def _expected_signal(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(N, K)` posterior means of values that hold unit noise, and the slopes of that function.

    Each column's prior is the histogram that explains it best, so that few large values among many zeros stand out.
    """
    atoms, units = _VALUES.to(values), (values.abs().amax(0) / _VALUES[-1]).clamp(min=1)
    bins = ((values / units - atoms[0]) / (atoms[1] - atoms[0])).round().long()
    counts = values.new_zeros(len(atoms), values.shape[1]).scatter_add_(0, bins, torch.ones_like(values))
    likelihoods, prior = (-((atoms[:, None] - atoms) ** 2) / 2).exp() + 1e-20, counts + 1e-3
    for _ in range(_PRIOR_STEPS):
        prior = (prior * (likelihoods @ (counts / (likelihoods @ prior)))).clamp(min=1e-12)
    total, mean, square = (likelihoods @ (prior * atoms[:, None] ** power) for power in range(3))
    means, slopes = (mean / total).gather(0, bins) * units, (square / total - (mean / total) ** 2).gather(0, bins)
    features = means - means.mean(0) + _PLAIN_SHARE * values
    return features / features.std(0), (slopes + _PLAIN_SHARE) / features.std(0)


def denoised(pairs: torch.Tensor, region: torch.Tensor) -> torch.Tensor:
    """Filter the `(2, K, d, d, d)` halves of K maps by their agreement: in each shell, and at each place."""
    pairs = pairs * region
    first, second = filter_shells(pairs, wiener_gains(pairs).clamp(min=_LEAST_GAIN))
    signal = blurred(first * second, _LOCAL_BLUR).clamp(min=0)
    noise = (first - second).square().sum((1, 2, 3), keepdim=True) / (2 * region.square().sum())
    local = (signal / (signal + noise + 1e-30)).clamp(min=_LEAST_GAIN)
    return filter_shells(pairs, wiener_gains(pairs * local).clamp(min=_LEAST_GAIN)) * local
