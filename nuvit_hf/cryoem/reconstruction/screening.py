"""Before training: what the band shows of the junk, the imaging, the axes of change and the states."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from nuvit_hf.cryoem.backprojection import HalfMaps
from nuvit_hf.cryoem.consensus import Consensus
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.projection import PoseErrors, Projector
from nuvit_hf.cryoem.reconstruction.axes import denoised, refined_axes, starting_axes
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.imaging import Groups, RingFits
from nuvit_hf.cryoem.reconstruction.junk import cleared, junk_probabilities
from nuvit_hf.cryoem.reconstruction.mixtures import Values
from nuvit_hf.cryoem.reconstruction.rigid import NUISANCES, RigidModel, Weights, band_grid, rigid_volumes
from nuvit_hf.cryoem.reconstruction.states import States, find_states, places_of
from nuvit_hf.cryoem.reconstruction.variability import SIGNIFICANT, AxisFits, judge, smallest_change_kda
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.transform import crop_volume
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.stages import Tensors, stage

SURELY_GOOD = 0.1  # only particles with a lower probability of junk are tested and trained on
_HARMLESS_JUNK = 0.02  # so small a share of suspects cannot pass the test, and may be a rare state
_SEARCHED, _SAMPLE = 100_000, 1000
_SEARCH_STEPS, _JOINT_STEPS = 8, 2
_SCALES = (0.3, 3.0)


class Grouping(NamedTuple):
    """`(N,)` numbers from 0: the micrographs, or else the optics groups; the half sets; and `independent_units`."""

    micrographs: Groups
    half_sets: Groups
    units: Groups

    @classmethod
    def of(cls, stream: ParticleStream) -> "Grouping":
        """Return those of all the stream's particles."""
        particles = stream.particles
        names = next(x for x in (particles.micrograph, particles.optics_group, 0 * stream.rows) if x is not None)
        return cls(pd.factorize(names)[0], stream.half_sets(stream.rows), particles.independent_units)


class Imaging(NamedTuple):
    """Each particle's fit to the consensus, and its `(N,)` probability of being junk."""

    fits: RingFits
    junk: Values

    @classmethod
    def of(cls, band: Band, consensus: Consensus, groups: Grouping, find_junk: bool, folder: Path) -> "Imaging":
        """Fit the particles to the consensus of them all. The work is kept in `folder`."""
        size = band.box_size
        halves, mask = crop_volume(consensus.halves, size), resize_mask(consensus.support, size)
        fits = RingFits.of(band, halves, mask, groups.half_sets, folder / "rings")

        def compute() -> Tensors:
            projector = Projector(crop_volume(consensus.density[None], size), band_grid(size))
            return {"junk": torch.tensor(junk_probabilities(band, fits, projector, *groups[:2]))}

        if not find_junk:
            return cls(fits, np.zeros(len(band)))
        return cls(fits, stage(folder / "junk.safetensors", compute, torch.device("cpu"))["junk"].numpy())

    @property
    def good(self) -> Values:
        """The `(N,)` weights of the particles in an estimate for their micrograph."""
        return 1 - self.junk + 1e-6

    def weights(self, micrographs: Groups) -> Weights:
        """Return what evens out the noise, and scales the consensus to each particle."""
        noise = self.fits.micrograph_noise(micrographs, self.good)
        return Weights(self.fits.rings, noise, self.fits.match().clip(*_SCALES))

    def measures(self, groups: Grouping) -> dict[str, Values]:
        """Return the `(N,)` columns of a run's table of particles that come from here."""
        return {
            "junk_probability": self.junk,
            "micrograph_scale": self.fits.micrograph_scales(groups.micrographs, self.good),
            "micrograph_b_factor": self.fits.micrograph_blur(groups.micrographs, self.good),
            "micrograph_noise": self.fits.micrograph_level(groups.micrographs, self.good),
        }


class Screening(NamedTuple):
    """What the test found.

    Attributes:
        axes: `(K, d, d, d)` how the map changes with one standard deviation along each axis that passed. If none did,
            they are the best of those that were tried.
        places: `(N, K)` each particle's place along them, with noise of about 1. Without `states`, K is 0.
        states: None if no axis passed, or if there are too many species for a few axes.
        junk: The `(N,)` probabilities, less what the states account for.
        results: What the run records.
    """

    axes: torch.Tensor
    places: Values
    states: States | None
    pose_errors: PoseErrors
    junk: Values
    results: dict[str, Any]

    @property
    def moves(self) -> bool:
        """Whether the molecule changes continuously, along several axes."""
        return self.states is not None and not self.states.are_fixed and len(self.axes) > 1


class Screener:
    """Tests the `rows` that are surely no junk, and keeps its work in `folder`."""

    def __init__(self, band: Band, density: torch.Tensor, imaging: Imaging, groups: Grouping, folder: Path) -> None:
        self.band, self.density, self.groups, self.folder = band, crop_volume(density, band.box_size), groups, folder
        self.is_good = (imaging.junk < SURELY_GOOD) | (imaging.junk.mean() < _HARMLESS_JUNK)
        self.junk, self.weights = imaging.junk, imaging.weights(groups.micrographs)
        self.rows = np.flatnonzero(self.is_good)
        self.searched = sample_rows(self.rows, _SEARCHED)
        # The file's half sets may be very unequal in a subset. Copies of an image stay together.
        self.folds, self.halves = np.divmod(np.random.default_rng(0).permutation(groups.units.max() + 1) % 4, 2)
        self.folds, self.halves = self.folds[groups.units], self.halves[groups.units]
        volumes = self._stage("rigid", lambda: rigid_volumes(band, self.density, self.weights, self.searched))
        self.rigid = RigidModel(volumes, band.width_angstrom)

    def run(self, region: torch.Tensor, few_species: bool) -> Screening:
        """Search a `(D, D, D)` region, test, and then describe what passed with all the particles together."""
        band, rows = self.band, self.rows
        region = resize_mask(region, band.box_size)
        remainders, everywhere = self._remainders(), np.arange(len(self.searched))
        folds = tqdm((0, 1), "Searching for changes", delay=2, leave=False)
        candidates = torch.stack(
            [self._stage(f"axes_{x}", partial(self._search, remainders, x, region)) for x in folds]
        )
        values, controls, _ = self._measure(candidates, rows, "Testing for changes", "test")
        others, units = (self.folds[rows] != fold for fold in (0, 1)), self.groups.units[rows]
        verdict = judge([(values[other], controls[other], units[other]) for other in others])

        sample = self.weights.apply(some := sample_rows(rows, _SAMPLE), next(band.batches([some])))
        errors = self.rigid.pose_errors(sample)
        limit = smallest_change_kda(
            len(np.unique(units)), verdict.least_excess, sample.ctf, self.density, band.width_angstrom
        )
        results = {
            "variability_found": bool(verdict.axes),
            "evidence_standard_errors": verdict.evidence,
            "evidence_needed": SIGNIFICANT,
            "tested_particles": len(rows),
            "axes_of_change": len(verdict.axes),
            "smallest_change_kda": limit,
            "pose_error_degrees": errors.turn_degrees,
            "shift_error_angstrom": errors.shift_angstrom,
        }
        if not verdict.axes or not few_species:
            return Screening(candidates[verdict.fold], np.zeros((len(band), 0)), None, errors, self.junk, results)

        start, halves = candidates[verdict.fold, verdict.axes], self.folds[self.searched]
        pair = self._stage("axes", lambda: refined_axes(remainders, everywhere, halves, start, region, _JOINT_STEPS))
        measured = self._measure(pair, np.arange(len(band)), "Placing the particles", "places")
        places, covariances = places_of(measured[0], measured[1][rows], measured[2])
        found = stage(
            self.folder / "states.safetensors",
            lambda: {x: torch.tensor(y) for x, y in find_states(places, covariances, self.is_good)._asdict().items()},
            torch.device("cpu"),
        )
        axes = self._stage("changes", lambda: self._changes(places, covariances, region))
        states = States(**{name: values.numpy() for name, values in found.items()})
        junk = cleared(self.junk, places, covariances.diagonal(0, 1, 2).mean(1), states.probabilities)
        return Screening(axes, places, states, errors, junk, results)

    def _stage(self, name: str, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return stage(self.folder / f"{name}.safetensors", lambda: {name: compute()}, self.band.device)[name]

    def _remainders(self) -> Band:
        """Return the `searched` particles, weighted, and less what a rigid molecule explains."""
        noise = np.random.default_rng(0).standard_normal((len(self.searched), NUISANCES), np.float32)

        def measure(rows: Rows, batch: ParticleBatch) -> Tensors:
            batch = self.weights.apply(rows, batch)
            own = torch.from_numpy(noise[np.searchsorted(self.searched, rows)]).to(self.band.device)
            return batch._replace(spectra=self.rigid.remainder(batch, own))._asdict()

        arrays = self.band.sweep(measure, self.searched, "Fitting a rigid molecule", self.folder / "remainders")
        return Band(arrays, self.band.box_size, self.band.width_angstrom, self.band.device)

    def _search(self, remainders: Band, fold: int, region: torch.Tensor) -> torch.Tensor:
        own = np.flatnonzero(self.folds[self.searched] == fold)
        start = starting_axes(remainders, own, region, self.density, fold)
        refine = partial(refined_axes, remainders, own, self.halves[self.searched][own], region=region)
        # A few dozen particles cannot keep up an axis of their own, so the best blob is also tested as it is.
        return torch.cat([refine(start, steps=_SEARCH_STEPS)[:, :-1], refine(start[:1], steps=0)], 1).mean(0)

    def _measure(self, pair: torch.Tensor, rows: Rows, description: str, name: str) -> list[Values]:
        """Return the arrays of `AxisFits` for these rows, each along the other fold's `(2, K, d, d, d)` axes."""
        fits, order = [AxisFits(self.rigid, axes) for axes in pair], np.argsort(self.folds[rows], kind="stable")

        def measure(chunk: Rows, batch: ParticleBatch) -> Tensors:
            batch, cut = self.weights.apply(chunk, batch), int((self.folds[chunk] == 0).sum())
            own = [(fits[1], slice(cut)), (fits[0], slice(cut, None))]
            parts = [fit(batch.select(place)) for fit, place in own if len(chunk[place])]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        arrays = self.band.sweep(measure, rows[order], description, self.folder / name)
        return [arrays[name][order.argsort()].astype(float) for name in ("values", "controls", "factors")]

    def _changes(self, places: Values, covariances: Values, region: torch.Tensor) -> torch.Tensor:
        """Return the `axes` of a `Screening`, by probabilistic PCA's step from the places.

        They are made from the whole residuals, as the remainders lack the part of a change that looks like a turn.
        """
        rows, size = self.searched, self.band.box_size
        weights = 1 / np.trace(covariances[rows], axis1=1, axis2=2)
        offsets = places[rows] - np.average(places[rows], 0, weights)
        variances, turn = np.linalg.eigh(np.atleast_2d(np.cov(offsets.T, aweights=weights)))
        features = torch.tensor(offsets @ turn[:, ::-1] / np.sqrt(variances[::-1])).to(region)
        sums, done = HalfMaps(size, band_grid(size), region.device, places.shape[1]), 0
        consensus = Projector(self.density[None], band_grid(size))
        for chunk, batch in self.band.each(rows):
            residual = consensus.subtract(self.weights.apply(chunk, batch))
            sums.add(residual, self.folds[chunk], features[done : (done := done + len(chunk))])
        signal = torch.tensor(np.sqrt((1 - 1 / variances[::-1]).clip(0.05))).to(region)
        return denoised(sums.maps(), region).mean(0) * signal[:, None, None, None]
