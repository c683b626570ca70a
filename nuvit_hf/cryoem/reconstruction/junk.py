"""Which particles are junk: a class of its own that holds less of the molecule, and no density in its place.

Junk that a refinement has aligned matches the consensus about half as well as the molecule does, and may be a third of
the data. So it is no outlier. It is a second mode of the match, once the noise of that has been allowed for.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import expit, logit
from scipy.stats import median_abs_deviation

from nuvit_hf.cryoem.backprojection import HalfMaps
from nuvit_hf.cryoem.masks import sphere
from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.imaging import Groups, RingFits, pooled
from nuvit_hf.cryoem.reconstruction.mixtures import Mixture, Values, fit_mixture
from nuvit_hf.train.rows import Rows, sample_rows

_FITTED, _COMPONENTS = 30_000, 6
_LARGE_SHARE = 0.2  # the molecule is the best-matching component of at least this share, with all that adjoin it
_WEAK, _WEAKEST = 0.75, 0.5  # of its match: junk lies below the first and past a gap, or below the second
_GAP = 2.0  # in sums of the two standard deviations. The two halves of an even spread are 1.73 apart
_WIDEST_JUNK = 0.07  # of the match. Junk of many kinds is broad, which does not make it adjoin a narrow molecule
_NOISIEST = 5.0  # robust standard deviations of the log of the noise level
_OWN_DENSITY, _SURE = 0.12, 4.0  # a state's own detail, over what the consensus explains; and its standard errors
_OWN_SHARE = 0.25  # of the detail that the consensus leaves. Another molecule, aligned, has little of it in one map
_LEAST_IN_COMMON = 0.25  # the match of a state. Particles with less are of another molecule
_JUNK_SPREAD, _CLEARING, _SUREST = 1.5, 3.0, 0.99  # in units of noise; a log likelihood ratio; a probability
_FEWEST_FOR_A_MAP, _MOST_FOR_A_MAP = 20, 4000


def robust_z(values: NDArray[np.floating], usual: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return how many robust standard deviations of the usual values each value lies above their median."""
    return (values - np.median(usual)) / max(median_abs_deviation(usual, scale="normal"), 1e-6)


def junk_probabilities(
    band: Band, fits: RingFits, consensus: Projector, micrographs: Groups, half_sets: Groups
) -> Values:
    """Return each particle's `(N,)` probability of being junk."""

    def is_state(members: Values) -> bool:
        rows = sample_rows(np.flatnonzero(members > 0.5), _MOST_FOR_A_MAP)
        is_related = len(rows) >= _FEWEST_FOR_A_MAP and float(fits.match()[rows].mean()) > _LEAST_IN_COMMON
        return is_related and _has_own_density(band, fits, consensus, rows, half_sets, unexplained[rows].mean())

    left = 2 * float(fits.rings[:, -1].sum()) * fits.noise()[:, -1]
    unexplained = left - pooled(left, micrographs, np.ones(len(band)))
    levels = np.log(fits.noise_level() / fits.micrograph_level(micrographs, np.ones(len(band))))
    is_noisy = robust_z(levels, levels) > _NOISIEST
    suspects = np.zeros((len(band), 0))
    for _ in range(2):  # the first round's junk then no longer dims its micrographs
        suspects = _weak_components(fits, micrographs, (1 - suspects.sum(1)) * ~is_noisy + 1e-6, ~is_noisy)
    weak = sum((members for members in suspects.T if not is_state(members)), np.zeros(len(band)))
    return weak if is_state(is_noisy * (1 - weak)) else np.maximum(weak, is_noisy)


def cleared(junk: Values, places: Values, noise: Values, states: Values) -> Values:
    """Lower the `(N,)` probabilities of junk for particles whose `(N, K)` places are those of a smaller state.

    Too few of a rare state may be suspect for a map of their own to clear them. Junk's places spread about those of the
    largest state. `noise` is the places' `(N,)` variances, and `states` holds `(N, S)` probabilities.
    """
    if states.shape[1] == 1:
        return junk
    weights = states * ((1 - junk) / noise)[:, None]
    centres = weights.T @ places / weights.sum(0)[:, None]
    squares = cdist(places, centres, "sqeuclidean") / noise[:, None]
    as_junk = -squares[:, 0] / _JUNK_SPREAD**2 / 2
    as_state = -squares[:, 1:].min(1) / _JUNK_SPREAD**2 / 2
    odds = logit(junk.clip(0, _SUREST)) + as_junk - as_state
    return np.where(as_state > as_junk + _CLEARING, expit(odds), junk)


def _weak_components(fits: RingFits, micrographs: Groups, good: Values, usable: NDArray[np.bool_]) -> Values:
    """Return the `(N, M)` memberships of the components that hold too little of the molecule."""
    scales = fits.micrograph_scales(micrographs, good)[:, None]
    variances = fits.micrograph_noise(micrographs, good) / fits.energies / scales**2
    units = np.sqrt(np.median(variances, 0))
    level = np.log(fits.noise_level() / fits.micrograph_level(micrographs, good)) * float(fits.rings.sum().sqrt())
    points, noise = np.c_[fits.overlaps / fits.energies / scales / units, level], (variances / units**2).mean(1)
    fitted = sample_rows(np.flatnonzero(usable), _FITTED)
    mixture = fit_mixture(points[fitted], noise[fitted], _COMPONENTS)
    return mixture.memberships(points, noise)[:, _is_weak(mixture, np.append(1 / units, 0))]


def _is_weak(mixture: Mixture, direction: Values) -> NDArray[np.bool_]:
    """Mark the `(M,)` components that lie apart from the molecule, along the direction of the overall match."""
    matches, spreads = mixture.means @ direction, np.sqrt(direction @ mixture.covariances @ direction)
    good = matches >= matches[mixture.shares >= min(_LARGE_SHARE, mixture.shares.max())].max()
    for own in np.argsort(-matches):
        ratio = matches[own] / np.average(matches[good], weights=mixture.shares[good])
        reach = _GAP * (spreads + np.minimum(spreads[own], spreads.clip(_WIDEST_JUNK * matches)))
        adjoins = (matches - matches[own] < reach)[good].any()
        good[own] |= ratio > _WEAK or (ratio > _WEAKEST and adjoins)
    return ~good


def _has_own_density(
    band: Band, fits: RingFits, consensus: Projector, rows: Rows, half_sets: Groups, unexplained: float
) -> bool:
    """Tell whether two halves of these particles agree on detail that the consensus lacks, as a state's do.

    `unexplained` is how much more energy the consensus leaves in their last ring than in their micrographs' others.
    """
    size, halves = band.box_size, half_sets[rows]
    batch, matches = next(band.batches([rows])), fits.overlaps[rows].sum(0) / fits.energies[rows].sum(0)
    residual = batch.spectra - (fits.rings @ torch.tensor(matches).to(fits.rings))[:, None] * consensus(batch)[..., 0]
    ctf = batch.ctf[..., None]
    residual -= ctf * (ctf * residual).sum(0) / ctf.square().sum(0).clamp(min=1e-12)  # any molecule, in wrong poses
    sums = HalfMaps(size, consensus.grid_size, band.device)
    sums.add(batch._replace(spectra=residual), halves)
    slices = Projector(sums.maps()[:, 0] * sphere(size, band.device), consensus.grid_size)(batch)
    detail = fits.rings[:, -1] @ (slices * residual[..., None]).sum(2)
    own = detail.numpy(force=True)[np.arange(len(rows)), 1 - halves]
    explained = max(matches[-1], _WEAKEST) ** 2 * fits.energies[rows, -1].mean()
    return bool(
        own.mean() > max(_OWN_DENSITY * explained, _OWN_SHARE * unexplained, _SURE * own.std() * np.sqrt(2 / len(own)))
    )
