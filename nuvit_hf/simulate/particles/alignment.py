"""Align simulated particles to their mean map, as a consensus refinement does.

The poses then take up noise and part of any change of state, and junk looks as much like the molecule as it can.
"""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from nuvit_hf.simulate.particles.microscope import contrast_transfer
from nuvit_hf.simulate.particles.project import RelionProject
from nuvit_hf.simulate.particles.table import Junk, ParticleTable

_SHELLS, _PADDING = 16, 3
_VIEWS, _STEPS, _BATCH = 6000, 3, 500
_SMALL_TURN, _LARGEST_TURN = 0.02, 0.1  # radians
_SEARCH_SHIFT = 1 / 32  # of the field of view: the step of the search, and the largest step of the refinement


class _Reference:
    """Slices of a `(D, D, D)` map, on the P points of a half disc at low frequencies."""

    def __init__(self, volume: np.ndarray, field_of_view: float) -> None:
        shells, middle = min(_SHELLS, len(volume) // 2), len(volume) // 2
        ky, kx = np.mgrid[1 - shells : shells, :shells].reshape(2, -1)
        self.points = np.stack([kx, ky], 1)[(np.hypot(kx, ky) < shells) & ((kx > 0) | (ky > 0))]
        self.frequencies, self.centre = self.points / field_of_view, _PADDING * shells
        fine = np.arange(-self.centre, self.centre + 1) / _PADDING
        waves = np.exp(-2j * np.pi * np.outer(np.arange(len(volume)) - middle, fine) / len(volume)).astype(np.complex64)
        self.spectrum = volume
        for _ in range(3):
            self.spectrum = np.tensordot(self.spectrum, waves, (0, 0))

    def slices(self, rotations: np.ndarray) -> np.ndarray:
        """Return `(N, P)` values for `(N, 3, 3)` rotations."""
        places = _PADDING * (self.points @ rotations[:, :2]).transpose(2, 0, 1)[::-1] + self.centre
        return ndimage.map_coordinates(self.spectrum, places, order=1)

    def centred(self, spectra: np.ndarray, shifts_angstrom: np.ndarray) -> np.ndarray:
        """Undo `(N, 2)` shifts of `(N, P)` values."""
        return spectra * np.exp(-2j * np.pi * shifts_angstrom @ self.frequencies.T).astype(np.complex64)


def aligned(project: RelionProject, table: ParticleTable, mean_volume: np.ndarray) -> ParticleTable:
    """Return the table with refined poses. Junk is first given the best of all views."""
    reference = _Reference(mean_volume, width := project.box_size * project.pixel_size)
    rotations, shifts = table.reported_rotations.copy(), table.reported_shifts_angstrom.copy()
    views = Rotation.random(_VIEWS, rng=np.random.default_rng(0)).as_matrix()
    templates = reference.slices(views) if table.junk_kind.any() else None
    for start in tqdm(range(0, project.count, _BATCH), "Aligning", unit="batch", disable=None):
        rows = np.arange(start, min(start + _BATCH, project.count))
        images = fft.rfft2(fft.ifftshift(project.read_images(rows), (1, 2)))
        spectra = images[:, reference.points[:, 1], reference.points[:, 0]]
        ctf = contrast_transfer(reference.frequencies, table.exposures.defocus[rows])
        if templates is not None and (is_junk := table.junk_kind[rows] != Junk.NONE).any():
            junk = rows[is_junk]
            centred = reference.centred(spectra[is_junk], shifts[junk])
            best, moves = _search(reference, templates, centred, ctf[is_junk], width * _SEARCH_SHIFT)
            rotations[junk], shifts[junk] = views[best], shifts[junk] + moves
        for _ in range(_STEPS):
            turns, moves = _step(reference, reference.centred(spectra, shifts[rows]), ctf, rotations[rows])
            rotations[rows] = (
                Rotation.from_rotvec(turns.clip(-_LARGEST_TURN, _LARGEST_TURN)).as_matrix() @ rotations[rows]
            )
            shifts[rows] += moves.clip(-width * _SEARCH_SHIFT, width * _SEARCH_SHIFT)
    return replace(table, reported_rotations=rotations, reported_shifts_angstrom=shifts)


def _search(
    reference: _Reference, templates: np.ndarray, spectra: np.ndarray, ctf: np.ndarray, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(N,)` best of the templates for `(N, P)` spectra, and the `(N, 2)` shifts in Å at which they are."""
    moves, norms = step * np.array([*product((-1, 0, 1), repeat=2)]), np.sqrt(ctf**2 @ (np.abs(templates) ** 2).T)
    scores = np.stack([(reference.centred(spectra * ctf, x[None]) @ templates.conj().T).real / norms for x in moves], 1)
    move, view = np.divmod(scores.reshape(len(spectra), -1).argmax(1), len(templates))
    return view, moves[move]


def _step(
    reference: _Reference, spectra: np.ndarray, ctf: np.ndarray, rotations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a Gauss-Newton step for centred `(N, P)` spectra: `(N, 3)` rotation vectors, and `(N, 2)` shifts in Å."""
    expected = ctf * reference.slices(rotations)
    nudges = Rotation.from_rotvec(_SMALL_TURN * np.eye(3)).as_matrix()
    slopes = [(ctf * reference.slices(nudge @ rotations) - expected) / _SMALL_TURN for nudge in nudges]
    jacobian = np.stack([*slopes, *(2j * np.pi * axis * expected for axis in reference.frequencies.T)], 1)
    scale = np.vdot(expected, spectra).real / np.vdot(expected, expected).real
    misfit = (jacobian.conj() @ (spectra / scale - expected)[..., None]).real
    step = (np.linalg.pinv((jacobian.conj() @ jacobian.mT).real, hermitian=True) @ misfit)[..., 0]
    return step[:, :3], step[:, 3:]
