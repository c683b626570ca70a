"""The test of whether a molecule varies, on every particle that is not junk.

The particles are cut into two folds. Each fold's axes are tested on the other, whose noise they have not seen, after
all that a rigid molecule can explain has been taken out. The control is the same slice, turned by a quarter in the
image. It meets the same noise, neighbours and ice, but none of the molecule's changes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import spherical_jn, xlogy
from scipy.stats import median_abs_deviation

from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.reconstruction.imaging import Groups
from nuvit_hf.cryoem.reconstruction.mixtures import Values
from nuvit_hf.cryoem.reconstruction.rigid import NUISANCES, RigidModel, band_grid, orthogonal_fit
from nuvit_hf.models.particle_batch import ParticleBatch, half_disc
from nuvit_hf.train.stages import Tensors

SIGNIFICANT = 5.0  # standard errors
# An axis must add this much to the noise's variance, and this share of what the first axis adds. Less than that can
# come from what the rigid model leaves out, which any large number of particles would find significant.
_LEAST_EXCESS, _LEAST_OF_FIRST = 0.1, 0.05
# Neighbours make the noise uneven, and then the controls differ among themselves. An axis must exceed that too.
_UNEVENNESS = 1.5
# Or a share of the particles must lie this many standard deviations out, and several times as many as for the control.
_FAR, _LEAST_FAR_SHARE, _FAR_RATIO = 3.5, 0.002, 4.0
_FINDABLE = 60  # over the root of the number of particles: the excess variance that the search finds reliably
_DALTONS_PER_CUBIC_ANGSTROM = 0.81


class AxisFits:
    """Measures weighted particles along `(K, d, d, d)` axes, beside the rigid model."""

    def __init__(self, rigid: RigidModel, axes: torch.Tensor) -> None:
        self.rigid, self.projector = rigid, Projector(axes, band_grid(axes.shape[-1]))
        points = half_disc(axes.shape[-1], axes.device).numpy(force=True)
        signs, self.turned = (
            torch.from_numpy(values).to(axes.device)
            for values in np.divmod(
                cdist(points[:, ::-1] * [-1, 1], np.vstack([points, -points])).argmin(1), len(points)
            )
        )
        self.conjugating = torch.stack([torch.ones_like(signs), 1 - 2 * signs], 1)

    def __call__(self, batch: ParticleBatch) -> Tensors:
        """Return `(B, K)` "values" along the axes, each less those before it, and their "controls". Noise gives both a
        variance near 1. A particle at c has the values `factors.mT @ c`, with `(B, K, K)` "factors"."""
        slices = torch.cat([self.rigid.slices(batch), self.projector(batch).flatten(1, 2).mT], 1)
        residual = batch.spectra.flatten(1) - slices[:, 0]
        lower, values = orthogonal_fit(slices, residual)
        inverse = torch.linalg.solve_triangular(lower, torch.eye(lower.shape[1], device=lower.device), upper=False)
        units = (inverse[:, NUISANCES:] @ slices).unflatten(2, (-1, 2))
        controls = (units.index_select(2, self.turned) * self.conjugating).flatten(2)
        overlaps = controls @ slices.mT @ inverse.mT
        matches = (controls @ residual[..., None] - overlaps @ values[..., None])[..., 0]
        return {
            "values": values[:, NUISANCES:],
            "controls": matches / (1 - overlaps.square().sum(2)).clamp(min=1e-3).sqrt(),
            "factors": lower[:, NUISANCES:, NUISANCES:],
        }


class Verdict(NamedTuple):
    """The `evidence` in standard errors, and the numbers of the `axes` that passed, among those that `fold` found.

    `least_excess` is the share of the noise's variance that an axis had to add.
    """

    least_excess: float
    evidence: float
    fold: int
    axes: list[int]


def judge(folds: list[tuple[Values, Values, Groups]]) -> Verdict:
    """Judge each fold's axes by the `(n, K)` values and controls, and `(n,)` `independent_units`, of the other fold."""
    standard = [(x - np.median(x, 0), y - np.median(y, 0), units) for x, y, units in folds]
    together = _evidence(*(np.concatenate(arrays) for arrays in zip(*standard, strict=True)))
    alone = [_evidence(*fold) for fold in standard]
    # The folds order their axes alike, so they pool their evidence. The fold that found the better axes supplies them.
    passed = [(own > SIGNIFICANT) | ((together > SIGNIFICANT) & (own > SIGNIFICANT / 2)) for own in alone]
    best = max((0, 1), key=lambda fold: (passed[fold].sum(), alone[fold].max()))
    evidence = max(alone[0].max(), alone[1].max(), together.max(initial=0, where=alone[best] > SIGNIFICANT / 2))
    return Verdict(_least_excess(folds[best][1]), float(evidence), best, np.flatnonzero(passed[best]).tolist())


def _least_excess(controls: Values) -> float:
    variances = controls.var(0)
    return max(_LEAST_EXCESS, _UNEVENNESS * float(np.ptp(variances) / variances.mean()))


def _evidence(values: Values, controls: Values, units: Groups) -> Values:
    """Return the `(K,)` standard errors by which the values are wider than the controls, or have more far out.

    Where the difference is too small to matter, they count only from the least that would.
    """

    def error_of_sum(terms: Values) -> Values:  # copies of an image share their noise
        return np.sqrt([(np.bincount(units, column) ** 2).sum() for column in terms.T])

    differences = ((values - values.mean(0)) ** 2 - (controls - controls.mean(0)) ** 2) / controls.var(0)
    error = error_of_sum(differences - (excess := differences.mean(0))) / len(values)
    least = max(_least_excess(controls), _LEAST_OF_FIRST * excess.max())
    wider = np.where(excess > least, excess, excess - least) / error
    usual = np.maximum(*(median_abs_deviation(x, scale="normal") for x in (values, controls)))
    is_far = [1.0 * (np.abs(x) > _FAR * usual) for x in (values, controls)]
    far, by_chance = (x.sum(0) for x in is_far)
    matters = far > np.maximum(_LEAST_FAR_SHARE * len(values), _FAR_RATIO * by_chance)
    expected = np.maximum(by_chance, by_chance.mean()) + 1
    deviance = 2 * (xlogy(far, far / expected) - far + expected)  # of a Poisson count
    copies = (error_of_sum(is_far[0]) ** 2 / far.clip(1)).clip(1)
    return np.maximum(wider, matters * (far > expected) * np.sqrt(deviance.clip(0) / copies))


def smallest_change_kda(
    count: int, least_excess: float, ctf: torch.Tensor, density: torch.Tensor, width_angstrom: float
) -> float:
    """Return the mass of the smallest ball of protein that the test would find, if half of `count` particles had it.

    Args:
        ctf: `(B, P)` of a sample of the weighted particles.
        density: The `(d, d, d)` consensus, whose bright voxels give the level of protein.
    """
    size, needed = len(density), max(_FINDABLE / math.sqrt(count), 2 * least_excess)
    level = float(density[density > density.max() / 2].mean())
    radii = np.geomspace(0.2, size / 2, 200)  # in voxels
    volumes, frequencies = 4 / 3 * math.pi * radii**3, half_disc(size, ctf.device).norm(dim=1).numpy(force=True)
    turns = 2 * math.pi * radii[:, None] / size * frequencies + 1e-6
    shapes = (3 * spherical_jn(1, turns) / turns) ** 2
    energies = (level * volumes) ** 2 * (shapes @ ctf.square().mean(0).numpy(force=True))
    volume = np.interp(needed, np.maximum.accumulate(energies) / 4, volumes) * (width_angstrom / size) ** 3
    return float(volume * _DALTONS_PER_CUBIC_ANGSTROM / 1000)
