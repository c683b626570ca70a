"""3D volumes that a model holds in the molecule's frame, and their fit to a batch of particles."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from .particle_batch import ParticleBatch, half_disc, polar_patches
from .particle_slicing import Stencil, to_table
from .precision import full_precision

if TYPE_CHECKING:  # commands that run no network use this module, and need not load transformers
    from .configuration_nuvit import NUViTConfig

CONTRAST_DEVIATION = 0.2
NUISANCES = 7  # the consensus's contrast, three turns and three shifts
_CPU_BATCH = 64
ERRORS, BASIS = slice(1, 1 + NUISANCES), slice(1 + NUISANCES, None)  # columns of a design


class SliceFit(NamedTuple):
    """A batch beside the slices of the model's volumes, at P points that are ordered patch by patch.

    Attributes:
        design: `(B, 2P, M)` real vectors, oriented as `stencil` says. The columns are the particles less the
            consensus; its change under a typical error of each kind (`ERRORS`); and the K volumes (`BASIS`).
        patch_grams, gram: Its inner products over each patch, `(B, T, M, M)`, and over all of them, `(B, M, M)`.
        posterior: `(B, M - 1)` the other columns' best weights for the first, under a unit Gaussian prior on each.
        points, ctf: `(P, 2)` and `(B, P)`.
        basis_table: The K volumes' spectra: the only field with a gradient.
    """

    design: torch.Tensor
    patch_grams: torch.Tensor
    gram: torch.Tensor
    posterior: torch.Tensor
    points: torch.Tensor
    ctf: torch.Tensor
    stencil: Stencil
    basis_table: torch.Tensor

    @property
    def contrast(self) -> torch.Tensor:
        """Each particle's `(B,)` contrast relative to the consensus."""
        return (1 + CONTRAST_DEVIATION * self.posterior[:, 0]).clamp(0.3, 3)

    def best_errors(self, matches: torch.Tensor) -> torch.Tensor:
        """Return the `(B, 7)` errors that best explain a misfit, from its `(B, 7)` inner products with theirs."""
        return _solve_with_prior(self.gram[:, ERRORS, ERRORS], matches)

    def normal_equations(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return G, `(B, K, K)`, and b, `(B, K)`, such that a state with coefficients c has the gain b·c - cᵀGc / 2."""
        shared = self.gram[:, ERRORS]
        reduced = self.gram - shared.mT @ _solve_with_prior(shared[..., ERRORS], shared)
        contrast = self.contrast[:, None]
        return reduced[:, BASIS, BASIS] * contrast[:, None] ** 2, reduced[:, 0, BASIS] * contrast

    def gain(self, squares: torch.Tensor, overlaps: torch.Tensor) -> torch.Tensor:
        """Return how much a prediction raises the `(B,)` log likelihood, when errors of contrast and pose are allowed.

        Args:
            squares, overlaps: Its `(B,)` squared norm, and its `(B, 8)` inner products with the first eight columns.
        """
        before = self.gram[:, 0, ERRORS]
        after = before - overlaps[:, ERRORS]
        explained = (after * self.best_errors(after) - before * self.best_errors(before)).sum(1)
        return overlaps[:, 0] + (explained - squares) / 2

    def basis_gain(self, coefficients: torch.Tensor) -> torch.Tensor:
        """Return the `gain` of the K volumes under `(B, K)` coefficients, differentiable in the volumes too."""
        overlaps = (coefficients[:, :, None] * self.gram[:, BASIS]).sum(1)
        gain = self.gain((overlaps[:, BASIS] * coefficients).sum(1), overlaps)
        if not self.basis_table.requires_grad:
            return gain
        errors = self.best_errors(self.gram[:, 0, ERRORS] - overlaps[:, ERRORS].detach())
        weights = torch.cat([torch.ones_like(errors[:, :1]), -errors, -coefficients.detach()], 1)
        return gain + _VolumeGradient.apply(self.basis_table, self, weights)


class _VolumeGradient(torch.autograd.Function):
    """Adds nothing, but sends the gain's gradient to the volumes: the misfit, backprojected with the coefficients."""

    @staticmethod
    def forward(context: Any, table: torch.Tensor, fit: SliceFit, weights: torch.Tensor) -> torch.Tensor:
        context.inputs = (fit.design, fit.stencil, weights, table.shape)
        return weights.new_zeros(len(weights))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        design, stencil, weights, shape = context.inputs
        misfit, table = (weights[:, None] @ design.mT).view(len(design), -1, 2), gradient.new_zeros(shape)
        stencil.spread_products(misfit, -gradient[:, None] * weights[:, BASIS], table)
        return table, None, None


def _solve_with_prior(gram: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    # No check for singular matrices: the prior rules them out, and a diverged model is caught by its loss.
    return torch.linalg.solve_ex(gram + torch.eye(gram.shape[1], device=gram.device), matches).result


class FourierVolumes(nn.Module):
    """A consensus and K further volumes, stored as the voxels inside a mask on a box of `config.image_size`.

    `analysis.model_volumes` fills them. `fixed` holds the consensus's changes under the errors, the first being the
    consensus times `CONTRAST_DEVIATION`. The K volumes are `weight · scale`.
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
        self.register_buffer("fixed", torch.empty(NUISANCES, count, dtype=torch.float32))
        self.register_buffer("scale", torch.empty(count, dtype=torch.float32))
        self.weight = nn.Parameter(torch.empty(config.num_volumes, count))

    def unmask(self, values: torch.Tensor) -> torch.Tensor:
        """Turn `(n, voxels)` values into `(n, D, D, D)` volumes."""
        volumes = values.new_zeros(len(values), self.box_size**3).index_copy(1, self.voxels, values)
        return volumes.unflatten(1, (self.box_size,) * 3)

    def tables(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the spectra of a design's columns, the first a placeholder, and the K volumes' with a gradient."""
        fixed, basis = (
            to_table(self.unmask(x.float()), self.grid_size) for x in (self.fixed, self.weight * self.scale)
        )
        return torch.cat([fixed[..., :1], fixed, basis.detach()], 2), basis

    def forward(self, batch: ParticleBatch, tables: tuple[torch.Tensor, torch.Tensor] | None = None) -> SliceFit:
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
            design = stencil.gather(table)
            spectra = stencil.oriented(batch.spectra.float().index_select(1, order)).flatten(1)
            design[..., 0] = spectra - design[..., 1] / CONTRAST_DEVIATION
            by_patch = design.view(len(design), len(members), -1, design.shape[2])
            patch_grams = by_patch.mT @ by_patch
            gram = patch_grams.sum(1)
            posterior = _solve_with_prior(gram[:, 1:, 1:], gram[:, 0, 1:])
        return SliceFit(design, patch_grams, gram, posterior, points, ctf, stencil, basis_table)

    def fit_all(self, batches: Iterable[ParticleBatch]) -> Iterator[tuple[ParticleBatch, SliceFit]]:
        """Fit particles without training, a few at a time so that their slices stay in the cache."""
        tables, device = self.tables(), self.weight.device
        for batch in batches:
            for part in batch.to(device).split(_CPU_BATCH if device.type == "cpu" else len(batch.ctf)):
                yield part, self(part, tables)
