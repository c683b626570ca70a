"""Are the particles light on dark, as RELION extracts them, or dark on light?"""

import math

import torch

from nuvit_hf.analysis.backprojection import Backprojection
from nuvit_hf.models.half_disc import ParticleBatch, half_disc

SURE_SIGN = 4.0
_CLEAR_SKEW = 0.3


def sign_score(values: torch.Tensor, box_size: int) -> float:
    """Say in standard errors how much brighter than their edges the middles of `(B, P)` centred particles are.

    Positive means light on dark, as RELION extracts particles.
    """
    squared_radius = half_disc(box_size, values.device).square().sum(1)
    blob = (-2 * (math.pi * 0.15) ** 2 * squared_radius).exp() * (squared_radius > 0)
    matches = values.real @ blob
    return float(matches.mean() / matches.std().clamp(min=1e-30) * math.sqrt(len(matches))) if len(matches) > 1 else 0.0


def map_sign_score(batch: ParticleBatch, box_size: int) -> float:
    """Return a sure score, or 0, from the skew of a backprojection: a molecule fills less of the box than solvent does.

    Unlike `sign_score`, this holds for a hollow particle that reaches the edges of its box.
    """
    sums = Backprojection(box_size, 2 * box_size)
    sums.add(batch)
    density = sums.maps().flatten()
    skew = float((((density - density.mean()) / density.std()) ** 3).mean())
    return math.copysign(2 * SURE_SIGN, skew) if abs(skew) > _CLEAR_SKEW else 0.0
