"""How a map's resolution differs from place to place, and from direction to direction."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool3d, interpolate

from nuvit_hf.cryoem.masks import blurred
from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD, shell_numbers, shell_radii
from nuvit_hf.models.particle_slicing import even_size

_BANDS, _COARSEST, _FINEST = 14, 4.0, 0.7  # the bands' resolutions run between these multiples of the map's
_BAND_WIDTH, _WINDOW = 0.07, 1.5  # standard deviations: a share of the band's frequency, and a multiple of its length
_POOLED_BOX = 40
_FEWEST_VOXELS = 30  # where a cone has fewer in a shell, it gets the whole shell's FSC
_TILTS, _AZIMUTHS, _CONE_DEGREES, _DIRECTIONS = 16, 48, 20, 60


def local_resolution(halves: torch.Tensor, width_angstrom: float, resolution_angstrom: float) -> torch.Tensor:
    """Return, for each voxel of `(2, D, D, D)` half maps, where their correlation about it falls below 0.143, in Å."""
    size = halves.shape[-1]
    finest = min(width_angstrom / resolution_angstrom / _FINEST, size // 2 - 1)
    shells = np.geomspace(max(width_angstrom / resolution_angstrom / _COARSEST, 1), finest, _BANDS).tolist()
    side, curves = min(size, _POOLED_BOX), []
    spectra = torch.fft.rfftn(halves, dim=(1, 2, 3))
    for shell in shells:
        box = min(size, max(even_size(2.5 * shell), side))
        near = (torch.arange(box, device=halves.device) + box // 2) % box - box // 2
        band = ((shell_radii(box, halves.device) - shell) / max(_BAND_WIDTH * shell, 0.7)).square().div(-2).exp()
        first, second = torch.fft.irfftn(spectra[..., : box // 2 + 1][:, near][:, :, near] * band, dim=(1, 2, 3))
        # Rolling by half a pooled cell puts the cells' centres on the coarse grid's points.
        products = torch.stack([first * second, first**2, second**2]).roll([(box // side) // 2] * 3, (1, 2, 3))
        cross, *powers = blurred(adaptive_avg_pool3d(products, side), _WINDOW / max(shell, shells[-1] * _FINEST / 2))
        curves.append(cross / (powers[0] * powers[1]).clamp(min=1e-37).sqrt())
    curve = torch.stack(curves)
    # Each step between bands counts fully while the curve stays above the threshold, and in part where it crosses.
    above = (curve >= HALF_MAP_THRESHOLD).cumprod(0)
    shares = ((curve[:-1] - HALF_MAP_THRESHOLD) / (curve[:-1] - curve[1:]).clamp(min=1e-6)).clamp(0, 1)
    steps = (above[:-1] * torch.where(above[1:] > 0, 1, shares)).sum(0)
    coarse = width_angstrom / shells[0] * (shells[0] / shells[1]) ** steps
    wrapped = torch.nn.functional.pad(coarse[None, None], (0, 1) * 3, "replicate")
    return interpolate(wrapped, size + 1, mode="trilinear", align_corners=True)[0, 0, :-1, :-1, :-1]


class DirectionalFSC(NamedTuple):
    """`(M, 3)` unit vectors (x, y, z), spread over a half sphere, and the `(M, D // 2)` FSC in a cone about each."""

    directions: torch.Tensor
    curves: torch.Tensor


def directional_fsc(halves: torch.Tensor) -> DirectionalFSC:
    """Correlate `(2, D, D, D)` half maps in cones of 20° about the three axes and 57 other directions."""
    size, device = halves.shape[-1], halves.device
    full, radii = torch.fft.fftfreq(size, 1 / size, device=device), shell_radii(size, device).clamp(min=1)
    tilts = ((full[:, None, None] / radii + 1) / 2 * _TILTS).long().clamp(max=_TILTS - 1)
    turns = torch.atan2(full[:, None], torch.arange(size // 2 + 1, device=device)) / math.pi + 0.5
    cells = tilts * _AZIMUTHS + (turns * _AZIMUTHS).long().clamp(max=_AZIMUTHS - 1)
    index = (cells * (size // 2 + 1) + shell_numbers(size, device).clamp(max=size // 2)).flatten()
    first, second = (torch.view_as_real(torch.fft.rfftn(half)) for half in halves)
    products = [(a * b).sum(-1).flatten() for a, b in ((first, second), (first, first), (second, second))]
    sums = [torch.bincount(index, x, _TILTS * _AZIMUTHS * (size // 2 + 1)).cpu().double() for x in (*products, None)]
    heights, angles = torch.cartesian_prod((torch.arange(_TILTS) + 0.5) / _TILTS, torch.arange(_AZIMUTHS) + 0.5).T
    centres = _unit_vectors(2 * heights - 1, (angles / _AZIMUTHS - 0.5) * math.pi)
    spiral = torch.arange(_DIRECTIONS - 3) + 0.5
    directions = torch.cat([torch.eye(3), _unit_vectors(spiral / len(spiral), spiral * math.pi * (3 - math.sqrt(5)))])
    cones = ((directions @ centres.T).abs() > math.cos(math.radians(_CONE_DEGREES) + 0.02)).double()
    cones = torch.cat([cones, torch.ones_like(cones[:1])])
    cross, *powers, voxels = ((cones @ values.view(len(centres), -1))[:, :-1] for values in sums)
    curves = (cross / (powers[0] * powers[1]).sqrt().clamp(min=1e-300)).float()
    curves = torch.where(voxels < _FEWEST_VOXELS, curves[-1], curves)[:-1]
    curves[:, 0] = 1
    return DirectionalFSC(directions, curves)


def _unit_vectors(heights: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    radii = (1 - heights**2).sqrt()
    return torch.stack([radii * angles.cos(), radii * angles.sin(), heights], 1)
