"""Were the images phase-flipped? RELION can flip them as it extracts, and does not always record that."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.table import Particles
from nuvit_hf.models.particle_batch import ParticleBatch, disc_shells, half_disc
from nuvit_hf.models.particle_images import electron_wavelength
from nuvit_hf.train.rows import Rows, sample_rows

Reader = Callable[[Particles, Rows, int], ParticleBatch]  # at a box: not whitened, and with the CTFs' own signs

_SURE = 3.0  # standard errors
_FEWEST, _SAMPLES = 20, (250, 1000, 4000)  # particles. A larger sample is read only if the last one left doubt
_MOST_PIXELS, _MOST_GROUPS = 2**24, 8
_SMALLEST_BOX, _LARGEST_BOX = 24, 128
_VOXEL = 4 / 3  # in Fourier pixels. Wider voxels hold more pairs, but blur the spectrum
_PRIOR_WEIGHT = 5  # in units of CTF². Voxels that more particles than this reach count about equally


def marked_flips(particles: Particles) -> NDArray[np.bool_]:
    """Return which of the `(N,)` particles are marked as phase-flipped."""
    return np.zeros(len(particles), bool) if particles.ctf_phase_flipped is None else particles.ctf_phase_flipped


def with_phase_flips(particles: Particles, rows: Rows, read: Reader, usually: bool) -> tuple[Particles, str | None]:
    """Return the particles, marked as phase-flipped where these rows show that, and what the user should be told.

    If a subset leaves doubt, its whole file is tested. Failing that, the marks stay, or are set if images `usually`
    are flipped. Particles whose marks are right are returned themselves.
    """
    found, marked, whole = _test_groups(particles, rows, read), marked_flips(particles), particles.whole
    if np.isnan(found[rows]).any() and whole is not None and len(whole) > len(rows):
        with suppress(InputError):  # the subset may have been made to leave out bad rows
            whole.require("poses", "ctf")
            found = np.where(np.isnan(found), _test_groups(whole, np.arange(len(whole)), read)[particles.rows], found)
    in_doubt, note = np.isnan(found), None
    flipped = np.where(in_doubt, marked | usually, found == 1)
    if (wrong := ~in_doubt & (flipped != marked)).any():
        which = "The images" if wrong.all() else f"{wrong.sum():,} of the images"
        state = "were phase-flipped, which {} does not say"
        state = state if flipped[wrong].all() else "are wrongly marked as phase-flipped or not in {}"
        note = f"{which} {state.format(particles.path)}. Their CTFs are corrected for that."
    elif (in_doubt & ~marked)[rows].any():
        reading = "not flipped. If they were, set rlnCtfDataArePhaseFlipped to 1 in a STAR file"
        note = (
            f"The particles of {particles.path} are too few, too faint or too alike in defocus to show whether they "
            f"were phase-flipped. They are read as {'flipped, like the training data' if usually else reading}."
        )
    if (flipped != marked).any():
        particles = particles.subset(np.arange(len(particles)))
        particles.ctf_phase_flipped = flipped
    return particles, note


def _test_groups(particles: Particles, rows: Rows, read: Reader) -> NDArray[np.float64]:
    """Return `(N,)` ones where these rows show the images to be phase-flipped, zeros where not, and NaN for doubt.

    Optics groups may have been extracted differently, so a few are tested one by one. Those that stay in doubt are
    tested together with all that are marked alike.
    """
    marked, found = marked_flips(particles), np.full(len(particles), np.nan)
    if particles.ctf_premultiplied is not None:  # that gives the same image, flipped before or not
        found[particles.ctf_premultiplied] = marked[particles.ctf_premultiplied]
    rows, groupings = rows[np.isnan(found[rows])], [marked]
    if particles.optics_group is not None and 1 < len(np.unique(particles.optics_group[rows])) <= _MOST_GROUPS:
        groupings.insert(0, 2 * particles.optics_group + marked)
    for groups in groupings:
        for group in np.unique(groups[rows[np.isnan(found[rows])]]):
            found[np.isnan(found) & (groups == group)] = _test(particles, rows[groups[rows] == group], read)
    return found


def _test(particles: Particles, rows: Rows, read: Reader) -> float:
    """Return 1 if samples of these rows were phase-flipped, 0 if not, and NaN if they leave it in doubt."""
    size = _telling_box(particles)
    rows = rows[np.unique(particles.image_ids[rows], return_index=True)[1]]  # copies of an image share its noise
    for count in _SAMPLES:
        batch = read(particles, sample_rows(rows, min(count, _MOST_PIXELS // size**2)), size)
        if not (batch.ctf < 0).any():  # then flipping changes nothing
            return float(marked_flips(particles)[rows[0]])
        if len(rows) >= _FEWEST and abs(score := flip_score(batch, size)) > _SURE:
            return float(score > 0)
        if len(batch.ctf) in (len(rows), _MOST_PIXELS // size**2):
            break
    return math.nan


def _telling_box(particles: Particles) -> int:
    """Return the box that reaches the second zero of a typical CTF."""
    defocus, voltage = (float(np.median(np.asarray(x))) for x in (particles.defocus_u, particles.voltage))
    second_zero_angstrom = math.sqrt(electron_wavelength(voltage) * max(abs(defocus), 1) / 2)
    box_size = 2 * math.ceil(particles.width_angstrom / second_zero_angstrom)
    return min(max(box_size, _SMALLEST_BOX), _LARGEST_BOX, particles.common_box_size)


def flip_score(batch: ParticleBatch, box_size: int) -> float:
    """Say in standard errors how surely the images, each a different one, were phase-flipped. Negative means not.

    Take two particles' Fourier pixels that fall into one voxel of the map, and whose CTFs have opposite signs. They
    correlate negatively as the microscope records them, and positively once they are flipped.
    """
    device, used = batch.ctf.device, slice(int((batch.ctf < 0).any(0).nonzero()[0]), None)
    values, ctf, shells = batch.spectra[:, used], batch.ctf[:, used], disc_shells(box_size, device)[used]
    power = torch.bincount(shells, values.square().mean(0).sum(1)) / torch.bincount(shells).clamp(min=1)
    values = values * power.clamp(min=1e-30).rsqrt()[shells, None]

    # A voxel and its opposite hold conjugate values, so both are kept under the positive one of their two numbers.
    places = (half_disc(box_size, device)[used] / _VOXEL @ batch.rotations[:, :2]).round_()
    numbers = places[..., 0] + (box_size + 3) * (places[..., 1] + (box_size + 3) * places[..., 2])
    values[..., 1] *= numbers.sign()
    voxels = numbers.abs().long()

    def of_the_others(terms: torch.Tensor) -> torch.Tensor:
        return torch.bincount(voxels.flatten(), terms.flatten())[voxels] - terms

    divisors = (of_the_others(ctf.square()) + _PRIOR_WEIGHT) * shells.clamp(min=1) ** 2  # the signal fades outwards
    matches = ctf.new_zeros(len(ctf))
    for part in values.unbind(2):
        positive, negative = part * ctf.clamp(min=0), part * -ctf.clamp(max=0)
        matches += ((positive * of_the_others(negative) + negative * of_the_others(positive)) / divisors).sum(1)
    # Each pair counts for both of its particles, which doubles the variance of the mean.
    return float(matches.mean() / matches.std().clamp(min=1e-30)) * math.sqrt(len(matches) / 2)
