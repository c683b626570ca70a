"""3D volumes that a model holds in the molecule's frame, and their fit to a batch of particles.

Write A(V) for the slice of a volume V on a particle's plane, times its whitened CTF. The particle's spectrum is

    y = A(V₀) + Σⱼ eⱼ A(Nⱼ) + Σₖ cₖ A(Vₖ) + noise of variance 1.

V₀ is the consensus. The seven nuisance volumes Nⱼ are its changes under a typical error of contrast, of rotation about
each axis and of position along each, and their weights eⱼ have unit Gaussian priors. The K basis volumes Vₖ and their
coefficients cₖ make the molecule's state. All is linear, so the likelihood needs only the inner products of the
residual y - A(V₀) and those slices with each other: one small Gram matrix for each particle.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from .devices import full_precision
from .particle_batch import ParticleBatch, half_disc, polar_patches
from .particle_slicing import Stencil, to_table

if TYPE_CHECKING:  # commands that run no network use this module, and need not load transformers
    from .configuration_nuvit import NUViTConfig

CONTRAST_DEVIATION = 0.2
NUM_NUISANCES = 7
# The rows and columns of a Gram matrix. Contrast is the first of the nuisances.
RESIDUAL, CONTRAST, NUISANCE, BASIS = 0, 1, slice(1, 1 + NUM_NUISANCES), slice(1 + NUM_NUISANCES, None)
_SLICES = slice(1, None)  # both kinds
_CPU_BATCH = 64

Tables = tuple[torch.Tensor, torch.Tensor]


class SliceFit(NamedTuple):
    """A batch beside the slices of the model's volumes, at P points that are ordered patch by patch.

    Attributes:
        vectors: `(B, 2P, M)` the `RESIDUAL`, then the `NUISANCE` and `BASIS` slices, oriented as `stencil` says.
        patch_grams, gram: Their inner products over each patch, `(B, T, M, M)`, and over all of them, `(B, M, M)`.
        posterior: `(B, M - 1)` the slices' most probable weights, under a unit Gaussian prior on each.
        points, ctf: `(P, 2)` and `(B, P)`.
        basis_table: The K volumes' spectra: the only field with a gradient.
    """

    vectors: torch.Tensor
    patch_grams: torch.Tensor
    gram: torch.Tensor
    posterior: torch.Tensor
    points: torch.Tensor
    ctf: torch.Tensor
    stencil: Stencil
    basis_table: torch.Tensor

    @property
    def nuisances(self) -> torch.Tensor:
        """The `(B, 7)` most probable weights e."""
        return self.posterior[:, :NUM_NUISANCES]

    @property
    def contrast(self) -> torch.Tensor:
        """Each particle's `(B,)` contrast relative to the consensus."""
        return (1 + CONTRAST_DEVIATION * self.nuisances[:, 0]).clamp(0.3, 3)

    @property
    def coefficients(self) -> torch.Tensor:
        """The `(B, K)` most probable coefficients c, for a contrast of 1."""
        return self.posterior[:, NUM_NUISANCES:] / self.contrast[:, None]

    def consensus_scale(self) -> torch.Tensor:
        """Return the `(B,)` plain least-squares scale of the consensus in each image, with no prior."""
        energy = self.gram[:, CONTRAST, CONTRAST].clamp(min=1e-12)
        return 1 + CONTRAST_DEVIATION * self.gram[:, RESIDUAL, CONTRAST] / energy

    def unexplained(self) -> torch.Tensor:
        """Return the `(B,)` sum of squares that no mixture of the slices explains."""
        return self.gram[:, RESIDUAL, RESIDUAL] - (self.posterior * self.gram[:, RESIDUAL, _SLICES]).sum(1)

    def best_nuisances(self, state_overlaps: torch.Tensor | float = 0.0) -> torch.Tensor:
        """Return the `(B, 7)` most probable weights e, given a state or, by default, a rigid molecule.

        Args:
            state_overlaps: The `(B, 7)` inner products of the state's slice with the nuisances'.
        """
        return _solve_with_prior(self.gram[:, NUISANCE, NUISANCE], self.gram[:, RESIDUAL, NUISANCE] - state_overlaps)

    def normal_equations(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return G, `(B, K, K)`, and b, `(B, K)`, such that a state c has the `log_likelihood_ratio` b·c - cᵀGc / 2."""
        shared = self.gram[:, NUISANCE]
        reduced = self.gram - shared.mT @ _solve_with_prior(shared[..., NUISANCE], shared)
        contrast = self.contrast[:, None]
        return reduced[:, BASIS, BASIS] * contrast[:, None] ** 2, reduced[:, RESIDUAL, BASIS] * contrast

    def log_likelihood_ratio(self, squares: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
        """Return the `(B,)` log likelihood of a state less the consensus's, with the nuisances integrated out.

        Args:
            squares: The `(B,)` squared norm of the slice by which the state differs from the consensus.
            overlaps: That slice's `(B, 8)` inner products with the residual and the nuisances' slices.
        """
        before, moved = self.gram[:, RESIDUAL, NUISANCE], overlaps[:, NUISANCE]
        explained = ((before - moved) * self.best_nuisances(moved) - before * self.best_nuisances()).sum(1)
        return overlaps[:, RESIDUAL] + (explained - squares) / 2

    def basis_likelihood_ratio(self, coefficients: torch.Tensor) -> torch.Tensor:
        """Return the `log_likelihood_ratio` of `(B, K)` coefficients, differentiable in the basis volumes too."""
        overlaps = (coefficients[:, :, None] * self.gram[:, BASIS]).sum(1)
        ratio = self.log_likelihood_ratio((overlaps[:, BASIS] * coefficients).sum(1), overlaps)
        if not self.basis_table.requires_grad:
            return ratio
        nuisances = self.best_nuisances(overlaps[:, NUISANCE].detach())
        weights = torch.cat([torch.ones_like(nuisances[:, :1]), -nuisances, -coefficients.detach()], 1)
        return ratio + _VolumeGradient.apply(self.basis_table, self, weights)

    def marginal_gradient(self, noise: torch.Tensor) -> torch.Tensor:
        """Return `(B,)` zeros that give the basis volumes the gradient of the likelihood with c integrated out.

        That is the gradient at a draw of c from its posterior, made here with `(B, K)` normal noise. It is
        probabilistic PCA, and needs no encoder.
        """
        gram, matches = self.normal_equations()
        lower = torch.linalg.cholesky_ex(gram + torch.eye(gram.shape[1], device=gram.device))[0]
        whitened = torch.linalg.solve_triangular(lower, matches[..., None], upper=False) + noise[..., None]
        drawn = torch.linalg.solve_triangular(lower.mT, whitened, upper=True)[..., 0]
        ratio = self.basis_likelihood_ratio(drawn * self.contrast[:, None])
        return ratio - ratio.detach()


class _VolumeGradient(torch.autograd.Function):
    """Adds nothing, but gives the basis volumes their gradient: the misfit, backprojected with the coefficients."""

    @staticmethod
    def forward(context: Any, table: torch.Tensor, fit: SliceFit, weights: torch.Tensor) -> torch.Tensor:
        context.inputs = (fit.vectors, fit.stencil, weights, table.shape)
        return weights.new_zeros(len(weights))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        vectors, stencil, weights, shape = context.inputs
        misfit, table = (weights[:, None] @ vectors.mT).view(len(vectors), -1, 2), gradient.new_zeros(shape)
        stencil.spread_products(misfit, -gradient[:, None] * weights[:, BASIS], table)
        return table, None, None


def _solve_with_prior(gram: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    # No check for singular matrices: the prior rules them out, and a diverged model is caught by its loss.
    return torch.linalg.solve_ex(gram + torch.eye(gram.shape[1], device=gram.device), matches).result


class FourierVolumes(nn.Module):
    """A consensus and K further volumes, stored as the voxels inside a mask on a box of `config.image_size`.

    `cryoem.projection.VolumeStart` fills them. `fixed` holds the nuisance volumes, of which the first is the
    consensus times `CONTRAST_DEVIATION`. The basis volumes are `weight · scale`.
    """

    voxels: torch.Tensor
    fixed: torch.Tensor
    scale: torch.Tensor

    def __init__(self, config: "NUViTConfig") -> None:
        super().__init__()
        self.box_size, self.grid_size = config.image_size, config.volume_grid_size or 2 * config.image_size
        self.patches = (config.image_size, config.num_rings, config.num_wedges)
        count = config.num_voxels or self.box_size**3
        self.register_buffer("voxels", torch.empty(count, dtype=torch.int64))
        self.register_buffer("fixed", torch.empty(NUM_NUISANCES, count, dtype=torch.float32))
        self.register_buffer("scale", torch.empty(count, dtype=torch.float32))
        self.weight = nn.Parameter(torch.empty(config.num_volumes, count))
        self._kept: tuple[torch.Tensor, int, torch.Tensor] | None = None

    def unmask(self, values: torch.Tensor) -> torch.Tensor:
        """Turn `(n, voxels)` values into `(n, D, D, D)` volumes."""
        volumes = values.new_zeros(len(values), self.box_size**3).index_copy(1, self.voxels, values)
        return volumes.unflatten(1, (self.box_size,) * 3)

    def tables(self) -> Tables:
        """Return the spectra behind a fit's `vectors`, the first a placeholder, and the basis's with a gradient."""
        fixed, basis = self._fixed_table(), self._table(self.weight * self.scale)
        return torch.cat([fixed[..., :1], fixed, basis.detach()], 2), basis

    def _table(self, values: torch.Tensor) -> torch.Tensor:
        return to_table(self.unmask(values.float()), self.grid_size)

    def _fixed_table(self) -> torch.Tensor:
        """Training asks for the same table at every step, so it is kept until `fixed` is replaced or written to."""
        if not self.training or torch.is_inference_mode_enabled():
            return self._table(self.fixed)
        if self._kept is None or self._kept[0] is not self.fixed or self._kept[1] != self.fixed._version:
            self._kept = self.fixed, self.fixed._version, self._table(self.fixed)
        return self._kept[2]

    def forward(self, batch: ParticleBatch, tables: Tables | None = None) -> SliceFit:
        """Fit the batch. Passing `tables` saves transforming volumes that have not changed."""
        all_points = half_disc(self.box_size, batch.ctf.device)
        if batch.spectra.shape[1:] != all_points.shape:
            raise ValueError(f"spectra has shape {tuple(batch.spectra.shape)}, but must be (B, {len(all_points)}, 2).")
        with full_precision(batch.spectra):
            table, basis_table = tables or self.tables()
            members, is_point, _ = polar_patches(*self.patches, batch.ctf.device)
            order = members.flatten()
            points, ctf = all_points[order], batch.ctf.float().index_select(1, order) * is_point.flatten()
            stencil = Stencil.of(batch.rotations, points, self.box_size, self.grid_size).scaled(ctf)
            vectors = stencil.gather(table)
            spectra = stencil.oriented(batch.spectra.float().index_select(1, order)).flatten(1)
            vectors[..., RESIDUAL] = spectra - vectors[..., CONTRAST] / CONTRAST_DEVIATION
            by_patch = vectors.view(len(vectors), len(members), -1, vectors.shape[2])
            patch_grams = by_patch.mT @ by_patch
            gram = patch_grams.sum(1)
            posterior = _solve_with_prior(gram[:, _SLICES, _SLICES], gram[:, RESIDUAL, _SLICES])
        return SliceFit(vectors, patch_grams, gram, posterior, points, ctf, stencil, basis_table)

    def fit_each(self, batch: ParticleBatch, tables: Tables) -> Iterator[tuple[ParticleBatch, SliceFit]]:
        """Fit a large batch without training. A CPU takes a few at a time, so that their slices stay in its cache."""
        for part in batch.split(_CPU_BATCH) if batch.ctf.is_cpu else [batch]:
            yield part, self(part, tables)
