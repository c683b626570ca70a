"""All that a rigid molecule can explain in an image, and what is left.

An error of scale, blur or pose changes the consensus's slice in ways that depend on the view, just as a state does. To
second order those changes span 21 images for each particle. They are taken out whatever their size, so no assumed
width of the errors can be wrong, and the poses need no refining.
"""

import math
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch

from nuvit_hf.cryoem.backprojection import Backprojection
from nuvit_hf.cryoem.masks import sphere
from nuvit_hf.cryoem.projection import PoseErrors, Projector, derivatives
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.mixtures import Values
from nuvit_hf.models.particle_batch import ParticleBatch, half_disc
from nuvit_hf.models.particle_slicing import even_size
from nuvit_hf.train.rows import Rows

NUISANCES, _FIRST_ORDER = 21, 6
_RIDGE = 1e-4  # of a slice's own energy. Some of the 21 coincide for a symmetric molecule
_LEAST_ERRORS, _MOST_ERRORS = PoseErrors(1.0, 0.75), PoseErrors(10.0, 8.0)


def band_grid(box_size: int) -> int:
    """Return the side of the Fourier grid for maps that fill the ball of the band's box."""
    return even_size(1.5 * box_size)


class Weights(NamedTuple):
    """What brings each of N particles to unit noise and to the consensus's scale.

    Attributes:
        rings: `(P, R)`, from `RingFits`. Points that are in no ring are dropped.
        noise, scales: `(N, R)` variances, and `(N,)` factors on the CTFs.
    """

    rings: torch.Tensor
    noise: Values
    scales: Values

    def apply(self, rows: Rows, batch: ParticleBatch) -> ParticleBatch:
        """Weight the batch of these rows."""
        whitening = torch.tensor(self.noise[rows] ** -0.5).to(self.rings) @ self.rings.T
        ctf = batch.ctf * whitening * torch.tensor(self.scales[rows, None]).to(whitening)
        return ParticleBatch(batch.spectra * whitening[..., None], ctf, batch.rotations)


def rigid_volumes(band: Band, density: torch.Tensor, weights: Weights, rows: Rows) -> torch.Tensor:
    """Return `(10, d, d, d)`: the consensus, and its first and second derivatives under turns.

    The `(d, d, d)` density is masked and filtered. What these rows show beyond it is added, as it is no change.
    """
    grid = band_grid(band.box_size)
    projector, sums = Projector(density[None], grid), Backprojection(band.box_size, grid, band.device)
    for chunk, batch in band.each(rows):
        sums.add(projector.subtract(weights.apply(chunk, batch)))
    turns = derivatives(density)[0]
    again = [derivatives(turn)[0] for turn in turns]
    bends = [again[a][b] + again[b][a] for a, b in combinations_with_replacement(range(3), 2)]
    return torch.stack([density + sums.maps()[0] * sphere(band.box_size, band.device), *turns, *bends])


class RigidModel:
    """Fits weighted particles with the slices of `rigid_volumes`."""

    def __init__(self, volumes: torch.Tensor, width_angstrom: float) -> None:
        size = volumes.shape[-1]
        self.projector = Projector(volumes, band_grid(size))
        self.waves = 2 * math.pi / width_angstrom * half_disc(size, volumes.device)  # radians for a shift of 1 Å

    def slices(self, batch: ParticleBatch) -> torch.Tensor:
        """Return the `(B, NUISANCES, 2P)` images: the consensus, its changes per radian and Å, and the others."""
        plain = self.projector(batch).permute(0, 3, 1, 2).contiguous()
        moved = torch.view_as_complex(plain[:, :4])[:, :, None] * (1j * self.waves.T)
        moved, (x, y) = torch.view_as_real(moved).flatten(1, 2), self.waves.T
        blurred = plain[:, :1] * torch.stack([x * x, x * y, y * y])[..., None]
        return torch.cat([plain[:, :4], moved, blurred, plain[:, 4:]], 1).flatten(2)

    def pose_errors(self, batch: ParticleBatch) -> PoseErrors:
        """Estimate them from how much more than noise the first-order slices explain.

        Poses that were refined at these frequencies have taken up noise, and leave as much less as they are wrong.
        """
        slices = self.slices(batch)[:, :_FIRST_ORDER]
        lower, coefficients = orthogonal_fit(slices, batch.spectra.flatten(1) - slices[:, 0])
        inverse = torch.linalg.inv(lower)
        errors, variances = (inverse.mT @ coefficients[..., None])[..., 0], inverse.square().sum(1)
        turn, shift = (
            float(
                (((errors**2 / variances - 1) / variances)[:, own].sum() / (variances**-2)[:, own].sum()).abs().sqrt()
            )
            for own in (slice(1, 4), slice(4, 6))
        )
        return PoseErrors(*np.clip([math.degrees(turn), shift], _LEAST_ERRORS, _MOST_ERRORS).tolist())

    def remainder(self, batch: ParticleBatch, noise: torch.Tensor) -> torch.Tensor:
        """Return the `(B, P, 2)` spectra less all that the model explains.

        The `(B, NUISANCES)` normal noise takes the place of what was removed, so that noise alone comes out white.
        """
        slices = self.slices(batch)
        residual = batch.spectra.flatten(1) - slices[:, 0]
        lower, coefficients = orthogonal_fit(slices, residual)
        weights = torch.linalg.solve_triangular(lower.mT, (coefficients - noise)[..., None], upper=True)
        return (residual - (weights.mT @ slices)[:, 0]).view_as(batch.spectra)


def orthogonal_fit(slices: torch.Tensor, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit `(B, n)` images with `(B, K, n)` slices, each made orthogonal to those before it.

    Returns:
        The `(B, K, K)` Cholesky factors of the slices' Gram matrices, and `(B, K)` coefficients to which white noise
        gives a variance of 1.
    """
    gram = slices @ slices.mT
    gram.diagonal(0, 1, 2).mul_(1 + _RIDGE).add_(1e-12)
    lower = torch.linalg.cholesky_ex(gram)[0]
    return lower, torch.linalg.solve_triangular(lower, slices @ images[..., None], upper=False)[..., 0]
