"""Particles from their files to whitened, centred half-disc spectra on a device, a batch at a time."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.calibration import map_sign_score, noise_power
from nuvit_hf.cryoem.phase_flips import marked_flips, with_phase_flips
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.aberrations import EVEN, ODD, zernike_basis
from nuvit_hf.io.particles.table import Particles
from nuvit_hf.models.particle_batch import ParticleBatch, disc_size, from_rfft, half_disc
from nuvit_hf.models.particle_data import CTF_FIELDS
from nuvit_hf.models.particle_images import (
    SURE_SIGN,
    Calibration,
    contrast_transfer,
    shell_power,
    shift_phases,
    sign_score,
)
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Arrays, Rows, sample_rows
from nuvit_hf.train.stages import sweep

_SIGN_BOX, _FEWEST_FOR_A_MAP, _MOST_FOR_A_MAP = 24, 100, 1500
_SAMPLE_VALUES = 2**23
_READ_VALUES = 2**21  # pixels of the stored images that are read and transformed at once
_BATCH_POINTS = 2**24  # 200 MB
_WEAKEST_CTF = 0.1  # below this, dividing a premultiplied image by its CTF gives mostly error

logger = logging.getLogger(__name__)


def batch_size(box_size: int) -> int:
    """Return how many particles a pass takes at once. Backprojection is fastest with dozens of points in each cell."""
    return max(16, min(max(1024, 20 * box_size), _BATCH_POINTS // disc_size(box_size)))


def read_spectra(
    particles: Particles,
    chunks: Sequence[Rows],
    box_size: int,
    device: torch.device,
    finish: Callable[[Rows, torch.Tensor], Sequence[torch.Tensor]],
) -> Iterator[list[torch.Tensor]]:
    """Read each chunk of rows a few images at a time, and yield what `finish` makes of their `read_spectra`, joined."""
    step = max(4, _READ_VALUES // particles.common_box_size**2)
    pieces = [[rows[start : start + step] for start in range(0, len(rows), step)] for rows in chunks]
    read = read_ahead(lambda rows: list(particles.read_blocks(rows)), (x for own in pieces for x in own), device)
    for own in pieces:
        pairs = zip(own, islice(read, len(own)), strict=True)
        parts = [finish(rows, particles.spectra_of(rows, blocks, box_size, device)) for rows, blocks in pairs]
        joined = [values[0] if len(values) == 1 else torch.cat(values) for values in zip(*parts, strict=True)]
        del parts
        yield joined


def _tensor(values: NDArray[np.floating], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device)


def _ctf(particles: Particles, rows: Rows, box_size: int, device: torch.device) -> torch.Tensor:
    """Return the `(B, P)` transfer from the molecule to the stored images, before any premultiplication."""
    ctf = _microscope_ctf(particles, rows, box_size, device)
    if particles.ctf_phase_flipped is None or not particles.ctf_phase_flipped[rows].any():
        return ctf
    return torch.where(torch.tensor(particles.ctf_phase_flipped[rows, None], device=device), ctf.abs(), ctf)


def _microscope_ctf(particles: Particles, rows: Rows, box_size: int, device: torch.device) -> torch.Tensor:
    names = (*CTF_FIELDS, "phase_shift", "ctf_bfactor", "ctf_scale")
    columns = {name: values[rows] for name in names if (values := getattr(particles, name)) is not None}
    if not np.any(columns.get("ctf_bfactor")):
        columns.pop("ctf_bfactor", None)
    table, even = np.stack(list(columns.values())), particles.aberrations.even

    def transfer(points: torch.Tensor, members: Rows | slice) -> torch.Tensor:
        parameters = dict(zip(columns, _tensor(table[:, members], device), strict=True))
        aberration = None if even is None else _phases(even[rows[members]], points, EVEN)
        return contrast_transfer(points, aberration=aberration, **parameters)

    return _at_true_frequencies(transfer, particles, rows, box_size, device)


def _at_true_frequencies(
    evaluate: Callable[[torch.Tensor, Rows | slice], torch.Tensor],
    particles: Particles,
    rows: Rows,
    box_size: int,
    device: torch.device,
) -> torch.Tensor:
    """Return `(B, P)` values. `evaluate` gets `(P, 2)` frequencies in 1/Å, and the places of their rows."""
    frequencies, magnification = (
        half_disc(box_size, device) / particles.width_angstrom,
        particles.aberrations.magnification,
    )
    if magnification is None:
        return evaluate(frequencies, slice(None))
    values = frequencies.new_empty(len(rows), len(frequencies))
    matrices, groups = np.unique(magnification[rows], axis=0, return_inverse=True)
    for group, matrix in enumerate(_tensor(matrices, device)):
        members = np.flatnonzero(groups == group)
        values[torch.from_numpy(members)] = evaluate(frequencies @ matrix.T, members)
    return values


def _phases(coefficients: NDArray[np.floating], frequencies: torch.Tensor, first_order: int) -> torch.Tensor:
    """Return the `(B, P)` sums of Zernike polynomials with `(B, terms)` coefficients."""
    basis = zernike_basis(frequencies.numpy(force=True), coefficients.shape[1], first_order)
    return _tensor(coefficients, frequencies.device) @ _tensor(basis, frequencies.device)


def _planes(particles: Particles, rows: Rows, device: torch.device) -> torch.Tensor:
    """Return the `(B, 3, 3)` rotations, stretched by any anisotropic magnification."""
    planes = np.asarray(particles.rotations)[rows]
    if (magnification := particles.aberrations.magnification) is not None:
        planes[:, :2] = magnification[rows].mT @ planes[:, :2]
    return _tensor(planes, device)


def centring(particles: Particles, rows: Rows, box_size: int, device: torch.device) -> torch.Tensor:
    """Return the `(B, P)` factors exp(-2πi k·t) that undo the particles' shifts."""
    if particles.shifts is None:
        return torch.ones(len(rows), 1, dtype=torch.complex64, device=device)
    if particles.pixel_size is None or particles.field_of_view_angstrom is None:
        boxes = particles.shifts[rows] / particles.common_box_size
    else:
        boxes = particles.shifts[rows] * particles.pixel_size[rows, None] / particles.field_of_view_angstrom
    return shift_phases(_tensor(boxes, device), box_size)


def _centred(particles: Particles, rows: Rows, spectra: torch.Tensor) -> torch.Tensor:
    """Return the `(B, P)` half-disc values, with the shifts and any odd aberrations undone."""
    size, device, odd = spectra.shape[1], spectra.device, particles.aberrations.odd
    values = from_rfft(spectra) * centring(particles, rows, size, device)
    if odd is None or particles.field_of_view_angstrom is None:
        return values
    phase = _at_true_frequencies(
        lambda points, own: _phases(odd[rows[own]], points, ODD), particles, rows, size, device
    )
    return values * torch.complex(phase.cos(), -phase.sin())


def centred_spectra(particles: Particles, rows: Rows, box_size: int, device: torch.device) -> torch.Tensor:
    """Return `(B, P)` complex half-disc values, with the particles moved to the middle of the box."""
    return next(read_spectra(particles, [rows], box_size, device, lambda own, x: [_centred(particles, own, x)]))[0]


def _is_premultiplied(particles: Particles, rows: Rows) -> bool:
    return particles.ctf_premultiplied is not None and bool(particles.ctf_premultiplied[rows].any())


def _with_ctf(
    particles: Particles, rows: Rows, values: torch.Tensor, box_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `(B, P)` values with any premultiplication undone, and their CTFs. Both are 0 where that loses them."""
    ctf = _ctf(particles, rows, box_size, values.device)
    if not _is_premultiplied(particles, rows):
        return values, ctf
    premultiplied = torch.tensor(np.asarray(particles.ctf_premultiplied)[rows, None], device=values.device)
    lost = premultiplied & (ctf.abs() < _WEAKEST_CTF)
    return torch.where(lost, 0, torch.where(premultiplied, values / ctf, values)), ctf.masked_fill(lost, 0)


def _whitened(
    particles: Particles, rows: Rows, values: torch.Tensor, box_size: int, calibration: Calibration
) -> ParticleBatch:
    planes = _planes(particles, rows, values.device)
    return calibration.whitened(*_with_ctf(particles, rows, values, box_size), planes, box_size)


def _with_phase_flips(
    particles: Particles, rows: Rows, device: torch.device, usually: bool = False
) -> tuple[Particles, str | None]:
    """Apply `with_phase_flips`, if there are the poses and CTFs that it needs."""

    def read(own: Particles, some: Rows, size: int) -> ParticleBatch:
        spectra = torch.view_as_real(centred_spectra(own, some, size, device))
        return ParticleBatch(spectra, _microscope_ctf(own, some, size, device), _planes(own, some, device))

    return with_phase_flips(particles, rows, read, usually) if _can_backproject(particles) else (particles, None)


def _measure(
    particles: Particles, rows: Rows, box_size: int, device: torch.device, known_noise: list[float] | None = None
) -> tuple[Calibration, float]:
    """Calibrate on a sample of the rows, and say in standard errors how sure the sign is."""
    rows = sample_rows(rows, max(500, min(4000, _SAMPLE_VALUES // box_size**2)))
    values = stored = centred_spectra(particles, rows, box_size, device)
    if _is_premultiplied(particles, rows):
        particles.require("ctf")
        values = _with_ctf(particles, rows, stored, box_size)[0]
        power = shell_power(values, box_size) / shell_power((values != 0).to(values.dtype), box_size).clamp(min=1e-6)
        # The solvent's spectrum cannot be read through the CTF's zeros. The total power is a safe bound on the noise.
        noise = power.clamp(min=float(power[power > 0].min())).tolist()
    else:
        power, noise = shell_power(values, box_size), known_noise or noise_power(values, box_size).tolist()
    flipped = bool(marked_flips(particles)[rows].all())
    found = Calibration(particles.field_of_view_angstrom, 1.0, noise, power.tolist(), flipped)
    score = sign_score(values, box_size)
    if len(rows) >= _FEWEST_FOR_A_MAP and _can_backproject(particles):
        size, some = min(box_size, _SIGN_BOX), sample_rows(np.arange(len(rows)), _MOST_FOR_A_MAP)
        batch = _whitened(particles, rows[some], stored[some, : disc_size(size)], size, found)
        score = map_sign_score(batch, size) or score
    return replace(found, gain=-1.0 if score < 0 else 1.0), score


def _can_backproject(particles: Particles) -> bool:
    try:
        particles.require("poses", "ctf")
    except InputError:
        return False
    return True


class ParticleStream:
    """Reads particles onto a device, on the scale of a calibration.

    Attributes:
        particles: Marked as phase-flipped where their images show that, whatever their file says.
        sign_score: How sure the calibration's sign is, in standard errors.
        flip_note: What the user should know about phase flips, if anything.
    """

    def __init__(
        self,
        particles: Particles,
        calibration: Calibration,
        sign_score: float,
        device: torch.device,
        flip_note: str | None = None,
    ) -> None:
        self.particles, self.calibration, self.sign_score, self.device = particles, calibration, sign_score, device
        self.flip_note = flip_note

    @classmethod
    def calibrated(cls, particles: Particles, rows: Rows, box_size: int, device: torch.device) -> "ParticleStream":
        """Estimate the noise spectrum, up to `box_size`, the sign and any phase flips from these rows."""
        particles, note = _with_phase_flips(particles, rows, device)
        return cls(particles, *_measure(particles, rows, box_size, device), device, note)

    @classmethod
    def like(
        cls, particles: Particles, calibration: Calibration, box_size: int, device: torch.device
    ) -> "ParticleStream":
        """Read particles for a trained model: on its field of view, with its sign, and at its level of power.

        Particles that are plainly like the training data are read exactly as those were.
        """
        if calibration.field_of_view_angstrom is not None:
            particles.require("pixel_size")
            particles = particles.subset(np.arange(len(particles)))
            particles.field_of_view_angstrom = calibration.field_of_view_angstrom
        rows = np.arange(len(particles))
        particles, note = _with_phase_flips(particles, rows, device, calibration.phase_flipped)
        found, score = _measure(particles, rows, box_size, device, calibration.noise)
        gain = (found.gain if abs(score) > SURE_SIGN else calibration.gain) * calibration.level_for(
            found.power, box_size
        )
        if gain != calibration.gain:
            logger.info("Multiplying the images by %.3g to match the model's training data.", gain / calibration.gain)
        return cls(particles, replace(calibration, gain=gain), score, device, note)

    def announced(self) -> "ParticleStream":
        """Log any `flip_note`, and return the stream."""
        if self.flip_note:
            logger.warning("%s", self.flip_note)
        return self

    @property
    def rows(self) -> Rows:
        """All of its rows."""
        return np.arange(len(self.particles))

    def batches(self, chunks: Sequence[Rows], box_size: int) -> Iterator[ParticleBatch]:
        """Yield a batch for each chunk of rows, whose particles must have poses and CTFs."""

        def finish(rows: Rows, spectra: torch.Tensor) -> ParticleBatch:
            return _whitened(self.particles, rows, _centred(self.particles, rows, spectra), box_size, self.calibration)

        return map(ParticleBatch._make, read_spectra(self.particles, chunks, box_size, self.device, finish))

    def corrected(self, rows: Rows, spectra: torch.Tensor, centre: bool, flip_phases: bool) -> torch.Tensor:
        """Return the `(B, P)` half-disc values of these rows' `read_spectra`, centred and phase-flipped as asked."""
        particles = self.particles
        values = _centred(particles, rows, spectra) if centre else from_rfft(spectra)
        if not flip_phases:
            return values
        is_negative = _ctf(particles, rows, spectra.shape[1], self.device) < 0
        if _is_premultiplied(particles, rows):  # which has flipped them already
            is_negative &= ~torch.tensor(np.asarray(particles.ctf_premultiplied)[rows, None], device=self.device)
        return torch.where(is_negative, -values, values)

    def batch(self, rows: Rows, box_size: int) -> ParticleBatch:
        """Read one batch."""
        return next(self.batches([rows], box_size))

    def sweep(
        self,
        work: Callable[[Rows, ParticleBatch], Arrays],
        rows: Rows,
        box_size: int,
        description: str,
        folder: Path | None = None,
        totals: Sequence[torch.Tensor] = (),
    ) -> Arrays:
        """Do the work on each batch of these rows, in a `train.stages.sweep`."""

        def each(chunks: list[Rows]) -> Iterator[Arrays]:
            return map(work, chunks, self.batches(chunks, box_size))

        return sweep(each, rows, batch_size(box_size), description, folder, totals)

    @property
    def stored_light_on_dark(self) -> bool:
        """The sign of the images in their stacks, before cryoSPARC's `blob/sign`."""
        sign = 1 if self.particles.sign is None else self.particles.sign.mean()
        return bool(self.calibration.gain * sign > 0)

    def map_scale(self, box_size: int) -> float:
        """Return the factor that puts a map from these batches on the scale of the stored images, per stored pixel."""
        return box_size**3 / self.particles.common_box_size**2

    def half_sets(self, rows: Rows) -> NDArray[np.integer]:
        """Return the file's own half sets or, failing them, alternate `independent_units`."""
        particles = self.particles
        return particles.independent_units[rows] % 2 if particles.half_set is None else particles.half_set[rows]
