"""Do the poses, shifts and CTFs in a file explain its images better than wrong ones would?"""

import math
from typing import NamedTuple

import torch

from nuvit_hf.analysis.backprojection import HalfMaps, denoise
from nuvit_hf.analysis.masks import sphere
from nuvit_hf.analysis.model_volumes import Projector
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.slicing import even_size

SURE = 4.0  # standard errors


class Trial(NamedTuple):
    """A map from two thirds of some particles, tried on the rest.

    Attributes:
        halves: `(2, D, D, D)`.
        predictions: `(N, 2P)` the map's images of the rest.
        gains: `(N,)` how much they raise the log likelihood of each over an empty box.
    """

    halves: torch.Tensor
    predictions: torch.Tensor
    gains: torch.Tensor


def trial(batch: ParticleBatch, thirds: torch.Tensor, box_size: int) -> Trial:
    """Backproject the particles whose `(B,)` `thirds` are 0 and 1, and predict those of 2."""
    grid_size = even_size(1.5 * box_size)
    sums = HalfMaps(box_size, grid_size)
    sums.add(batch, thirds)
    halves, rest = sums.maps(), batch.select(thirds == 2)
    predictions = Projector(denoise(halves, sphere(box_size)), grid_size)(rest).flatten(1)
    return Trial(halves[:, 0], predictions, ((rest.spectra.flatten(1) - predictions / 2) * predictions).sum(1))


def advantage(given: Trial, other: Trial) -> float:
    """Say in standard errors how much better the first trial predicts than the second."""
    difference = given.gains - other.gains
    return float(difference.mean() / difference.std().clamp(min=1e-12)) * math.sqrt(len(difference))


def alternatives(batch: ParticleBatch, centring: torch.Tensor) -> dict[str, ParticleBatch]:
    """Return the batch as the usual mix-ups would leave it. `centring` holds the `(B, P)` factors that it has had."""
    order = torch.randperm(len(batch.ctf), generator=torch.Generator().manual_seed(0))
    reversed_shifts = torch.view_as_complex(batch.spectra) * centring.conj() ** 2
    return {
        "shuffled rotations": batch._replace(rotations=batch.rotations[order]),
        "inverted rotations": batch._replace(rotations=batch.rotations.mT),
        "reversed shifts": batch._replace(spectra=torch.view_as_real(reversed_shifts)),
        "no shifts": batch._replace(spectra=torch.view_as_real(torch.view_as_complex(batch.spectra) * centring.conj())),
        "shuffled CTFs": batch._replace(ctf=batch.ctf[order]),
        "no CTF phase flips": batch._replace(ctf=batch.ctf.abs()),
    }
