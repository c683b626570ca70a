"""Particles from their files to whitened, centred half-disc spectra, a batch at a time."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from nuvit_hf.cryoem.calibration import SURE_SIGN, map_sign_score, noise_power, shell_power, sign_score
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.table import CTF_FIELDS, Particles
from nuvit_hf.models.particle_batch import CPU, ParticleBatch, contrast_transfer, disc_shells, from_rfft, half_disc
from nuvit_hf.train.examples import Rows, sample_rows

_SIGN_BOX, _FEWEST_FOR_A_MAP = 24, 100
_SAMPLE_VALUES = 2**23
_BATCH_VALUES = 2**21
_WEAKEST_CTF = 0.1  # below this, dividing a premultiplied image by its CTF gives mostly error
_SAME_LEVEL = 1.15
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calibration:
    """What a set of particles is like, as a model's processor stores it.

    Attributes:
        field_of_view_angstrom: None if the particles have no pixel size.
        gain: The factor, ±1 for training data, that makes the images light on dark and puts them on `noise`'s scale.
        noise, power: Each shell's noise power, and its total power, in the units of `Particles.read_spectra`.
    """

    field_of_view_angstrom: float | None
    gain: float
    noise: list[float]
    power: list[float]


def usable_box_size(particles: Particles) -> int:
    """Return the largest even box whose frequencies all images have and whose CTF this package models."""
    limit, width = particles.resolution_limit_angstrom, particles.field_of_view_angstrom
    if limit is None or width is None:
        return particles.common_box_size
    return min(particles.common_box_size, max(16, 2 * math.floor(width / limit)))


def _ctf(particles: Particles, rows: Rows, box_size: int) -> torch.Tensor:
    """Return the `(B, P)` transfer from the molecule to the stored images, before any premultiplication."""
    columns = {name: getattr(particles, name) for name in (*CTF_FIELDS, "phase_shift", "ctf_bfactor", "ctf_scale")}
    parameters = {name: torch.tensor(x[rows], dtype=torch.float32) for name, x in columns.items() if x is not None}
    frequencies = half_disc(box_size, CPU) / (particles.field_of_view_angstrom or math.nan)
    if particles.magnification is None:
        ctf = contrast_transfer(frequencies, **parameters)
    else:
        ctf = torch.empty(len(rows), len(frequencies))
        matrices, groups = torch.tensor(particles.magnification[rows]).float().unique(dim=0, return_inverse=True)
        for group, matrix in enumerate(matrices):
            members = {name: values[groups == group] for name, values in parameters.items()}
            ctf[groups == group] = contrast_transfer(frequencies @ matrix.T, **members)
    if particles.ctf_phase_flipped is None:
        return ctf
    return torch.where(torch.tensor(particles.ctf_phase_flipped[rows, None]), ctf.abs(), ctf)


def _planes(particles: Particles, rows: Rows) -> torch.Tensor:
    """Return the `(B, 3, 3)` rotations, stretched by any anisotropic magnification."""
    planes = np.asarray(particles.rotations)[rows]
    if particles.magnification is not None:
        planes[:, :2] = particles.magnification[rows].mT @ planes[:, :2]
    return torch.tensor(planes).float()


def centred_spectra(particles: Particles, rows: Rows, box_size: int) -> torch.Tensor:
    """Return `(B, P)` complex half-disc values, with the particles moved to the middle of the box."""
    return from_rfft(torch.from_numpy(particles.read_spectra(rows, box_size))) * centring(particles, rows, box_size)


def centring(particles: Particles, rows: Rows, box_size: int) -> torch.Tensor:
    """Return the `(B, P)` factors exp(-2πi k·t) that undo the particles' shifts."""
    if particles.shifts is None:
        return torch.ones(len(rows), 1, dtype=torch.complex64)
    if particles.pixel_size is None or particles.field_of_view_angstrom is None:
        boxes = particles.shifts[rows] / particles.common_box_size
    else:
        boxes = particles.shifts[rows] * particles.pixel_size[rows, None] / particles.field_of_view_angstrom
    phase = torch.tensor(-2 * math.pi * boxes, dtype=torch.float32) @ half_disc(box_size, CPU).T
    return torch.complex(phase.cos(), phase.sin())


def _measure(particles: Particles, rows: Rows, box_size: int) -> tuple[Calibration, float]:
    rows = sample_rows(rows, max(500, min(4000, _SAMPLE_VALUES // box_size**2)))
    values = centred_spectra(particles, rows, box_size)
    if particles.ctf_premultiplied is not None and particles.ctf_premultiplied[rows].any():
        particles.require("ctf")
        premultiplied = torch.tensor(particles.ctf_premultiplied[rows, None])
        factors = torch.where(premultiplied, _ctf(particles, rows, box_size), 1.0)
        values, _ = _undo_premultiplication(values, factors, premultiplied)
        # The solvent's spectrum cannot be read through the CTF's zeros. The total power is a safe bound on the noise.
        noise = power = shell_power(values, box_size) / shell_power((values != 0).to(values.dtype), box_size).clamp(
            min=1e-6
        )
        noise = noise.clamp(min=float(noise[noise > 0].min()))
    else:
        noise, power = noise_power(values, box_size), shell_power(values, box_size)
    found = Calibration(particles.field_of_view_angstrom, 1.0, noise.tolist(), power.tolist())
    score = sign_score(values, box_size)
    if len(rows) >= _FEWEST_FOR_A_MAP and _can_backproject(particles):
        size = min(box_size, _SIGN_BOX)
        score = map_sign_score(ParticleStream(particles, found, 0).batch(sample_rows(rows, 1500), size), size) or score
    return replace(found, gain=-1.0 if score < 0 else 1.0), score


def _can_backproject(particles: Particles) -> bool:
    try:
        particles.require("poses", "ctf")
    except InputError:
        return False
    return True


def _undo_premultiplication(
    values: torch.Tensor, ctf: torch.Tensor, premultiplied: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    lost = premultiplied & (ctf.abs() < _WEAKEST_CTF)
    return torch.where(lost, 0, torch.where(premultiplied, values / ctf, values)), ctf.masked_fill(lost, 0)


class ParticleStream:
    """Reads particles on the scale of a calibration. `sign_score` says how sure its sign is."""

    def __init__(self, particles: Particles, calibration: Calibration, sign_score: float) -> None:
        self.particles, self.calibration, self.sign_score = particles, calibration, sign_score

    @classmethod
    def calibrated(cls, particles: Particles, rows: Rows, box_size: int) -> "ParticleStream":
        """Estimate the noise spectrum, up to `box_size`, and the sign from these rows."""
        return cls(particles, *_measure(particles, rows, box_size))

    @classmethod
    def like(cls, particles: Particles, calibration: Calibration, box_size: int) -> "ParticleStream":
        """Read particles for a trained model: on its field of view, with its sign, and at its level of power.

        Particles that are plainly like the training data are read exactly as those were.
        """
        if calibration.field_of_view_angstrom is not None:
            particles.require("pixel_size")
            particles = particles.subset(np.arange(len(particles)))
            particles.field_of_view_angstrom = calibration.field_of_view_angstrom
        found, score = _measure(particles, np.arange(len(particles)), box_size)
        outer = slice(box_size // 4, box_size // 2)
        level = math.sqrt(np.mean(calibration.power[outer]) / np.mean(found.power[outer]))
        gain = found.gain if abs(score) > SURE_SIGN else calibration.gain
        gain *= level if not 1 / _SAME_LEVEL < level < _SAME_LEVEL else 1.0
        if gain != calibration.gain:
            logger.info("Multiplying the images by %.3g to match the model's training data.", gain / calibration.gain)
        return cls(particles, replace(calibration, gain=gain), score)

    def chunks(self, rows: Rows, box_size: int) -> Iterator[Rows]:
        """Split rows into batches of a bounded size."""
        step = max(16, min(1024, _BATCH_VALUES // box_size**2))
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def batch(self, rows: Rows, box_size: int) -> ParticleBatch:
        """Read particles that have poses and CTFs."""
        particles = self.particles
        values, ctf = centred_spectra(particles, rows, box_size), _ctf(particles, rows, box_size)
        if particles.ctf_premultiplied is not None and particles.ctf_premultiplied[rows].any():
            values, ctf = _undo_premultiplication(values, ctf, torch.tensor(particles.ctf_premultiplied[rows, None]))
        whitening = (2 / torch.tensor(self.calibration.noise)).sqrt()[disc_shells(box_size, CPU)]
        spectra = torch.view_as_real(values) * (whitening * self.calibration.gain)[:, None]
        return ParticleBatch(spectra, ctf * whitening, _planes(particles, rows))

    def batches(self, rows: Rows, box_size: int) -> Iterator[tuple[Rows, ParticleBatch]]:
        """Yield each batch with its rows, in order."""
        return ((chunk, self.batch(chunk, box_size)) for chunk in self.chunks(rows, box_size))

    @property
    def stored_light_on_dark(self) -> bool:
        """The sign of the images in their stacks, before cryoSPARC's `blob/sign`."""
        sign = 1 if self.particles.sign is None else self.particles.sign.mean()
        return bool(self.calibration.gain * sign > 0)

    def map_scale(self, box_size: int) -> float:
        """Return the factor that puts a map from these batches on the scale of the stored images, per stored pixel."""
        return box_size**3 / self.particles.common_box_size**2

    def half_sets(self, rows: Rows) -> torch.Tensor:
        """Return the file's own half sets or, failing them, alternate `independent_units`."""
        particles = self.particles
        return torch.tensor(
            (particles.independent_units % 2 if particles.half_set is None else particles.half_set)[rows]
        )
