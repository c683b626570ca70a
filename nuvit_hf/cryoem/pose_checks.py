"""Do the poses, shifts and CTFs in a file explain its images better than wrong ones would?"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.backprojection import HalfMaps, denoise
from nuvit_hf.cryoem.masks import sphere
from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.stream import ParticleStream, centring
from nuvit_hf.io import InputError
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.models.particle_volumes import FourierVolumes
from nuvit_hf.train.rows import Rows, sample_rows

SURE = 4.0  # standard errors
_ADVICE = {
    "inverted rotations": "Check the conversion that wrote the poses.",
    "reversed shifts": "Check the conversion that wrote the shifts.",
    "no shifts": "The stack may have been centred already.",
}
_FEATURELESS = 0.15  # of a map's power: the share that depends on the view
_UNEXPLAINED = 0.5  # of the particles' signal

FEWEST_TO_CHECK = 60
_FEWEST_TO_DOUBT = 300  # fewer particles can prove a mix-up, but need not show that their poses are right
POSES_DO_NOT_MATTER = (
    "The poses fit the images no better than random ones. Check that the rows belong to this stack, in this order. "
    "A mixture of species, or a nearly spherical or very faint particle, gives the same result."
)

logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    """A map from two thirds of some particles, tried on the rest.

    Attributes:
        halves: `(2, D, D, D)`.
        predictions: `(N, 2P)` the map's images of the rest.
        log_likelihood_ratios: `(N,)` how much they raise the log likelihood of each over an empty box.
    """

    halves: torch.Tensor
    predictions: torch.Tensor
    log_likelihood_ratios: torch.Tensor


def trial(batch: ParticleBatch, thirds: NDArray[np.integer], box_size: int) -> Trial:
    """Backproject the particles whose `(B,)` `thirds` are 0 and 1, and predict those of 2."""
    grid_size, device = even_size(1.5 * box_size), batch.ctf.device
    sums = HalfMaps(box_size, grid_size, device)
    sums.add(batch, thirds)
    halves, rest = sums.maps(), batch.select(torch.from_numpy(np.flatnonzero(thirds == 2)))
    predictions = Projector(denoise(halves, sphere(box_size, device)), grid_size)(rest).flatten(1)
    return Trial(halves[:, 0], predictions, ((rest.spectra.flatten(1) - predictions / 2) * predictions).sum(1))


def advantage(given: Trial, other: Trial) -> float:
    """Say in standard errors how much better the first trial predicts than the second."""
    difference = given.log_likelihood_ratios - other.log_likelihood_ratios
    return float(difference.mean() / difference.std().clamp(min=1e-12)) * math.sqrt(len(difference))


def _shuffle(batch: ParticleBatch) -> torch.Tensor:
    return torch.randperm(len(batch.ctf), generator=torch.Generator().manual_seed(0))


def alternatives(batch: ParticleBatch, centring: torch.Tensor) -> dict[str, ParticleBatch]:
    """Return the batch as the usual mix-ups would leave it. `centring` holds the `(B, P)` factors that it has had."""
    order = _shuffle(batch)
    reversed_shifts = torch.view_as_complex(batch.spectra) * centring.conj() ** 2
    return {
        "shuffled rotations": batch._replace(rotations=batch.rotations[order]),
        "inverted rotations": batch._replace(rotations=batch.rotations.mT),
        "reversed shifts": batch._replace(spectra=torch.view_as_real(reversed_shifts)),
        "no shifts": batch._replace(spectra=torch.view_as_real(torch.view_as_complex(batch.spectra) * centring.conj())),
        "shuffled CTFs": batch._replace(ctf=batch.ctf[order]),
    }


class PoseCheck(NamedTuple):
    """How a file's metadata fit its images.

    Attributes:
        halves: `(2, D, D, D)` a quick map.
        advantages: The file's `advantage` over each of the `alternatives`.
        problem: A mix-up that the images prove, and what to do about it.
        poses_matter: Whether the poses beat random ones. They need not for a sphere or a mixture.
        many_species: Whether the map is nearly featureless, yet leaves much of the signal unexplained.
    """

    halves: torch.Tensor
    advantages: dict[str, float]
    problem: str | None
    poses_matter: bool
    many_species: bool


def check_poses(batch: ParticleBatch, centring: torch.Tensor, thirds: NDArray[np.integer], box_size: int) -> PoseCheck:
    """Try the batch as it is against its `alternatives`. The arguments are theirs and `trial`'s."""
    given = trial(batch, thirds, box_size)
    trials = {name: trial(other, thirds, box_size) for name, other in alternatives(batch, centring).items()}
    advantages = {name: advantage(given, other) for name, other in trials.items()}
    best, poses_matter, problem = (
        min(_ADVICE, key=advantages.__getitem__),
        advantages["shuffled rotations"] > SURE,
        None,
    )
    # Shuffling right CTFs would cost about this many standard errors. If it costs nothing, they were not right.
    ctf_cost = float((given.predictions - trials["shuffled CTFs"].predictions).norm()) / 2
    if advantages[best] < -SURE:
        problem = f"The images fit better with {best}. {_ADVICE[best]}"
    elif poses_matter and advantages["shuffled CTFs"] < SURE / 2 and ctf_cost > 3 * SURE:
        problem = "The CTFs fit the images no better than shuffled ones. Check the order of their rows."

    explained, blind = (
        float(given.log_likelihood_ratios.mean()),
        float(trials["shuffled rotations"].log_likelihood_ratios.mean()),
    )
    signal = float((batch.spectra.square() - (batch.spectra != 0).float()).sum()) / len(batch.ctf) / 2
    many_species = explained - blind < _FEATURELESS * explained and explained < (1 - _UNEXPLAINED) * signal
    return PoseCheck(given.halves, advantages, problem, poses_matter, many_species)


def in_another_frame(batch: ParticleBatch, consensus: Projector) -> bool:
    """Tell whether particles clearly lack what depends on the view in a consensus, while they match the rest of it."""
    given, blind = (
        consensus(batch._replace(rotations=x)).flatten(1) for x in (batch.rotations, batch.rotations[_shuffle(batch)])
    )
    shared, specific, spectra = (given + blind) / 2, (given - blind) / 2, batch.spectra.flatten(1)
    if len(given) < 20 or not specific.square().sum() > _FEATURELESS * shared.square().sum():
        return False
    contrast = (spectra * shared).sum() / (given * shared).sum()
    shortfall = ((contrast * given / 2 - spectra) * specific).sum(1)
    return bool(shortfall.mean() > SURE * shortfall.std() / math.sqrt(len(shortfall)))


def check_sample(stream: ParticleStream, rows: Rows, box_size: int) -> PoseCheck | None:
    """Check these rows, if there are enough of them."""
    units, numbers = np.unique(stream.particles.independent_units[rows], return_inverse=True)
    if len(rows) < FEWEST_TO_CHECK or len(units) < 3:
        return None
    batch, factors = stream.batch(rows, box_size), centring(stream.particles, rows, box_size, stream.device)
    check = check_poses(batch, factors, numbers % 3, box_size)
    return check if len(rows) >= _FEWEST_TO_DOUBT else check._replace(poses_matter=True, many_species=False)


def refuse_mix_ups(stream: ParticleStream, count: int, box_size: int, override: str) -> PoseCheck | None:
    """Check a sample of `count` particles. Stop at a proven mix-up, and warn of poses that make no difference."""
    check = check_sample(stream, sample_rows(stream.rows, count), box_size)
    if check and check.problem:
        raise InputError(f"{stream.particles.path}: {check.problem} To go on regardless, {override}.")
    if check and not check.poses_matter:
        logger.warning("Warning: %s", POSES_DO_NOT_MATTER)
    return check


def require_same_frame(stream: ParticleStream, volumes: FourierVolumes) -> None:
    """Refuse particles whose poses do not fit the model's consensus."""
    batch = stream.batch(sample_rows(stream.rows, 500), volumes.box_size)
    if in_another_frame(batch, Projector(volumes.unmask(volumes.fixed[:1]), volumes.grid_size)):
        raise InputError(
            f"The poses in {stream.particles.path} do not fit the model's map: they are in another frame, or of "
            "another molecule. Refine the particles against the map that the model's own were refined to."
        )
