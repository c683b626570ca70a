"""Draw everything about the particles except their pixels."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from scipy.spatial.transform import Rotation

from nuvit_hf.io.errors import InputError
from nuvit_hf.simulate.particles.microscope import Exposures
from nuvit_hf.simulate.particles.presets import Specimen
from nuvit_hf.simulate.particles.settings import ParticleSettings

DEFOCUS_RANGE = (8_000.0, 30_000.0)  # Å, for the mean of U and V
MAX_ASTIGMATISM = 500.0  # Å, U − V
PARTICLES_PER_MICROGRAPH = 100
ICE_B_FACTOR, ICE_CONTRAST = 200.0, 2.7  # from the thinnest ice to the thickest: more blur in Å², times less contrast


class Junk(IntEnum):
    NONE = 0
    EMPTY = 1
    OTHER_PROTEIN = 2
    WRONG_POSE = 3


@dataclass(frozen=True)
class ParticleTable:
    """One row per particle."""

    exposures: Exposures  # the truth
    reported_rotations: np.ndarray  # (N, 3, 3), as a refinement would give them
    reported_shifts_angstrom: np.ndarray  # (N, 2)
    state: np.ndarray  # (N,) the state in the image, from 0; −1 where it shows none
    junk_kind: np.ndarray  # (N,) values of `Junk`
    half_set: np.ndarray  # (N,) 1 or 2

    @property
    def class_number(self) -> np.ndarray:
        """`(N,)` the state counted from 1, or 0 for junk."""
        return np.where(self.junk_kind == Junk.NONE, self.state + 1, 0)


def draw_exposures(count: int, max_shift: float, contrast: tuple[float, float], rng: np.random.Generator) -> Exposures:
    """Draw uniform poses, shifts of up to `max_shift` Å, defoci and contrasts."""
    defocus, astigmatism = rng.uniform(*DEFOCUS_RANGE, count), rng.uniform(0, MAX_ASTIGMATISM, count)
    return Exposures(
        rotations=Rotation.random(count, rng=rng).as_matrix(),
        shifts_angstrom=rng.uniform(-max_shift, max_shift, (count, 2)),
        defocus=np.stack([defocus + astigmatism / 2, defocus - astigmatism / 2, rng.uniform(0, 180, count)], axis=1),
        contrast=rng.uniform(*contrast, count),
        b_factor=np.zeros(count),
    )


def draw_table(specimen: Specimen, settings: ParticleSettings) -> ParticleTable:
    """Share the rows among the states, and the junk among its kinds, in random order."""
    rng, count = np.random.default_rng(settings.seed), settings.count
    exposures = draw_exposures(count, specimen.max_shift, settings.contrast, rng)
    place = rng.permutation(count)  # in a list of the good particles followed by the junk
    good = count - round(settings.junk * count)
    kinds = np.array([Junk.EMPTY, Junk.WRONG_POSE] + [Junk.OTHER_PROTEIN] * (specimen.other_protein is not None))
    junk_kind = np.where(place < good, Junk.NONE, kinds[place % len(kinds)])
    states = len(specimen.states.molecules)
    in_turn = place % states
    if settings.shares:
        if len(settings.shares) != states:
            raise InputError(
                f"--share is given {len(settings.shares)} times. Give it once for each of {states} states."
            )
        in_turn = np.searchsorted(np.cumsum(settings.shares) / sum(settings.shares) * good, place + 0.5)
    state = np.where(place < good, in_turn, rng.integers(states, size=count))
    state[np.isin(junk_kind, (Junk.EMPTY, Junk.OTHER_PROTEIN))] = -1

    half_set = rng.permutation(count) % 2 + 1
    errors = Rotation.from_rotvec(rng.normal(0, settings.pose_error / np.sqrt(3), (count, 3)), degrees=True)
    reported = errors.as_matrix() @ exposures.rotations
    wrong = junk_kind == Junk.WRONG_POSE
    reported[wrong] = Rotation.random(wrong.sum(), rng=rng).as_matrix()
    if settings.ice:
        exposures = _in_ice(exposures, settings.ice, rng)
    return ParticleTable(exposures, reported, exposures.shifts_angstrom, state, junk_kind, half_set)


def _in_ice(exposures: Exposures, strength: float, rng: np.random.Generator) -> Exposures:
    """Give each micrograph one defocus and one thickness of ice. The images stay normalised to unit noise."""
    firsts = np.arange(len(exposures.contrast)) // PARTICLES_PER_MICROGRAPH * PARTICLES_PER_MICROGRAPH
    thickness = strength * rng.random(len(firsts))[firsts]
    contrast = exposures.contrast * ICE_CONTRAST ** (strength / 2 - thickness)
    return replace(exposures, defocus=exposures.defocus[firsts], contrast=contrast, b_factor=ICE_B_FACTOR * thickness)
