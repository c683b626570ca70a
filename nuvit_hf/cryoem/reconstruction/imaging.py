"""How each particle was imaged: the scale, blur and noise that its fit to the consensus shows, ring by ring."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.backprojection import denoise
from nuvit_hf.cryoem.projection import Projector, grid_size_for
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.mixtures import Values
from nuvit_hf.models.particle_batch import ParticleBatch, disc_shells, half_disc
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.stages import Tensors

Groups = NDArray[np.integer]
RINGS = 3
_FIRST_SHELL = 2  # the shells below it hold the ice's gradients, and what normalisation did
_RING_ENERGY = (0.45, 0.8)  # the shares of the consensus's energy at which the rings end
_SCALES = (0.6, 1.6)  # of a micrograph. One that is weaker still holds junk, not thick ice
_TYPICAL_PARTICLES = 5  # are added to each micrograph, so that one with few of its own counts as typical


class RingFits(NamedTuple):
    """The fits of N particles to the consensus.

    Attributes:
        overlaps, energies, powers: `(N, RINGS)` sums over each ring: of the image times the consensus's slice, of that
            slice's square, and of the image's.
        rings: `(P, RINGS)`, 1 where a point of the half disc is in a ring.
        squared_frequencies: `(RINGS,)` in 1/Å², weighted by the consensus's energy.
    """

    overlaps: Values
    energies: Values
    powers: Values
    rings: torch.Tensor
    squared_frequencies: Values

    @classmethod
    def of(cls, band: Band, halves: torch.Tensor, mask: torch.Tensor, half_sets: Groups, folder: Path) -> "RingFits":
        """Fit each particle to the other of the `(2, d, d, d)` half maps, which holds none of its own noise."""
        both = Projector(denoise(halves[:, None], mask), grid_size_for(mask, band.box_size))
        sample = next(band.each(sample_rows(np.arange(len(band)), 256)))[1]
        rings = _rings(signal := both(sample).square().sum((0, 2, 3)) + 1e-12, band.box_size)
        squares = half_disc(band.box_size, band.device).square().sum(1) / band.width_angstrom**2
        projector = Projector(halves * mask, both.grid_size)

        def measure(rows: Rows, batch: ParticleBatch) -> Tensors:
            slices, is_second = projector(batch), torch.tensor(half_sets[rows] == 1, device=band.device)
            other = torch.where(is_second[:, None, None], slices[..., 0], slices[..., 1])
            products = {"overlaps": other * batch.spectra, "energies": other**2, "powers": batch.spectra**2}
            return {name: values.sum(2) @ rings for name, values in products.items()}

        sums = band.sweep(measure, np.arange(len(band)), "Fitting the consensus", folder)
        overlaps, energies, powers = (sums[name].astype(float) for name in cls._fields[:3])
        return cls(
            overlaps,
            energies.clip(1e-6),
            powers,
            rings,
            ((signal * squares) @ rings / (signal @ rings)).numpy(force=True),
        )

    def match(self) -> Values:
        """Return the `(N,)` least-squares scales of the consensus."""
        return self.overlaps.sum(1) / self.energies.sum(1)

    def noise(self) -> Values:
        """Return the `(N, RINGS)` variances of what the scaled consensus leaves."""
        match, points = self.match()[:, None], 2 * self.rings.sum(0).numpy(force=True)
        return ((self.powers - 2 * match * self.overlaps + match**2 * self.energies) / points).clip(1e-6)

    def noise_level(self) -> Values:
        """Return the `(N,)` same, over all the rings."""
        return np.average(self.noise(), 1, self.rings.sum(0).numpy(force=True))

    def micrograph_scales(self, micrographs: Groups, good: Values) -> Values:
        """Return, for each particle, the match of its micrograph's `(N,)` good particles relative to that of all."""
        level = np.sqrt(self.micrograph_level(micrographs, good))  # images that were not normalised scale with it
        match = self.match() / level
        return level * pooled(match / np.average(match, weights=good), micrographs, good).clip(*_SCALES)

    def micrograph_level(self, micrographs: Groups, good: Values) -> Values:
        """Return, for each particle, the `noise_level` of its micrograph's good particles."""
        return pooled(self.noise_level(), micrographs, good)

    def micrograph_noise(self, micrographs: Groups, good: Values) -> Values:
        """Return `(N, RINGS)` noise variances: each particle's own level, in the colour of its micrograph."""
        level = self.noise_level()[:, None]
        return level * np.stack([pooled(ring, micrographs, good) for ring in (self.noise() / level).T], 1)

    def micrograph_blur(self, micrographs: Groups, good: Values) -> Values:
        """Return, for each particle, its micrograph's B-factor in Å², relative to the consensus."""
        overlaps, energies = (
            np.stack([pooled(ring, micrographs, good) for ring in sums.T]) for sums in (self.overlaps, self.energies)
        )
        slopes = np.polyfit(self.squared_frequencies, np.log((overlaps / energies).clip(0.05)), 1)[0]
        return -4 * (slopes - np.average(slopes, weights=good))


def _rings(energies: torch.Tensor, box_size: int) -> torch.Tensor:
    """Cut the half disc into rings of whole shells, by the consensus's `(P,)` energies. None is empty."""
    shells = disc_shells(box_size, energies.device)
    by_shell = torch.bincount(shells.cpu(), (energies * (shells >= _FIRST_SHELL)).cpu())
    starts = [min(_FIRST_SHELL, box_size // 2 - RINGS)]
    for share in _RING_ENERGY:
        reached = int((by_shell.cumsum(0) < share * by_shell.sum()).sum()) + 1
        starts.append(min(max(reached, starts[-1] + 1), box_size // 2 - RINGS + len(starts)))
    ends = [*starts[1:], box_size]
    return torch.stack([(shells >= start) & (shells < end) for start, end in zip(starts, ends, strict=True)], 1).float()


def pooled(values: Values, groups: Groups, weights: Values) -> Values:
    """Return, for each of `(N,)` values, the weighted mean of its group, drawn a little towards that of all."""
    typical = _TYPICAL_PARTICLES * np.average(values, weights=weights)
    sums, counts = np.bincount(groups, weights * values), np.bincount(groups, weights)
    return ((sums + typical) / (counts + _TYPICAL_PARTICLES))[groups]
