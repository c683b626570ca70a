"""Central slices of 3D spectra by trilinear interpolation, and the adjoint, which inserts slices.

A *table* holds the spectra of K real volumes on a grid of even side G as `(G · G · (G/2 + 1), 2, K)`: a row for each
frequency (z, y, x) with x ≥ 0 and zero in the middle of z and y, holding K real parts and then K imaginary parts.
With the volumes along the rows, one `embedding_bag` slices them all.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch.nn.functional import embedding_bag

from .devices import constant
from .gridding import fast_fft_size
from .particle_batch import half_disc

_AXES = (-3, -2, -1)
GPU_POINTS = 2**20  # a GPU needs this many points at once to be busy


def table_rows(size: int) -> int:
    """Return the length of a table for a grid of this side."""
    return size * size * (size // 2 + 1)


def taper(size: int, grid_size: int, device: torch.device) -> torch.Tensor:
    """Return the `(size,) * 3` factor by which trilinear interpolation on a larger grid dims a centred volume."""
    axis = torch.sinc((torch.arange(size, device=device) - size // 2) / grid_size) ** 2
    return axis[:, None, None] * axis[:, None] * axis


def to_table(volumes: torch.Tensor, grid_size: int) -> torch.Tensor:
    """Transform `(K, D, D, D)` volumes, indexed [z, y, x] and centred on voxel D // 2, padding them to `grid_size`."""
    size, before = volumes.shape[-1], grid_size // 2 - volumes.shape[-1] // 2
    # Alternating signs in one space move the origin to the middle in the other.
    signs = 1 - 2 * (torch.arange(grid_size, device=volumes.device) % 2)
    centring = (signs[:, None] * signs)[:, :, None]
    inner = slice(before, before + size)
    scaled = volumes * (centring[inner, inner] / taper(size, grid_size, volumes.device))
    spectra = torch.fft.rfftn(torch.nn.functional.pad(scaled, (before, grid_size - size - before) * 3), dim=_AXES)
    table = torch.view_as_real(spectra).permute(1, 2, 3, 4, 0).contiguous()
    return (table * (centring * signs[: grid_size // 2 + 1])[..., None, None]).flatten(0, 2)


class Stencil(NamedTuple):
    """Where the points of a batch fall in a table.

    Attributes:
        cells: `(B · P,)` rows of each point's lowest corner.
        weights: `(8, B · P)` trilinear weights of the corners.
        flipped: `(B, P)`, true where x < 0. Such a point is replaced by its opposite, whose value is the conjugate.
    """

    cells: torch.Tensor
    weights: torch.Tensor
    flipped: torch.Tensor
    grid_size: int

    @classmethod
    def of(cls, rotations: torch.Tensor, points: torch.Tensor, box_size: int, grid_size: int) -> "Stencil":
        """Place `(P, 2)` points of the half disc of `box_size` on the planes of `(B, 3, 3)` rotations."""
        return cls.at(rotations[:, :2].float().permute(2, 0, 1) @ (points.T * (grid_size / box_size)), grid_size)

    @classmethod
    def at(cls, q: torch.Tensor, grid_size: int) -> "Stencil":
        """Place `(3, B, P)` frequencies (x, y, z), which are in the grid's own steps."""
        flipped = q[0] < 0
        middle = grid_size // 2
        q = (q * (1 - 2 * flipped.float())).flatten(1)
        q[0].clamp_(max=middle - 0.001)
        q[1:].add_(middle).clamp_(0, grid_size - 1.001)
        low = q.int()
        high_weight = q - low
        x, y, z = torch.stack([1 - high_weight, high_weight], 1)
        weights = ((z[:, None] * y)[:, :, None] * x).flatten(0, 2)
        return cls((low[2] * grid_size + low[1]) * (middle + 1) + low[0], weights, flipped, grid_size)

    @classmethod
    def by_rings(
        cls, rotations: torch.Tensor, box_size: int, grid_size: int, points_at_once: int
    ) -> Iterator[tuple[slice, "Stencil"]]:
        """Yield runs of the half disc's points with their stencils, for about this many points of all images together.

        The points are sorted by radius, so a run of them falls in one thin shell of the table, which fits the cache.
        """
        points, step = half_disc(box_size, rotations.device), max(1, points_at_once // max(1, len(rotations)))
        for start in range(0, len(points), step):
            ring = slice(start, start + step)
            yield ring, cls.of(rotations, points[ring], box_size, grid_size)

    @property
    def corners(self) -> list[int]:
        """The rows of a cell's corners, counted from its lowest."""
        width = self.grid_size // 2 + 1
        return [(z * self.grid_size + y) * width + x for z, y, x in product((0, 1), repeat=3)]

    def scaled(self, factors: torch.Tensor) -> "Stencil":
        """Multiply each point's value by `(B, P)` factors, at no cost per volume."""
        return self._replace(weights=self.weights * factors.flatten())

    def oriented(self, spectra: torch.Tensor) -> torch.Tensor:
        """Conjugate `(B, P, 2)` values where the stencil is flipped, so that they compare with its slices."""
        return torch.stack([spectra[..., 0], torch.where(self.flipped, -spectra[..., 1], spectra[..., 1])], -1)

    def _by_point(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `(B · P, 8)` rows and weights of each point's corners."""
        weights = self.weights.view(8, *self.flipped.shape).permute(1, 2, 0).contiguous().view(-1, 8)
        return self.cells[:, None] + constant(self.cells.device, self.cells.dtype, *self.corners), weights

    def gather(self, table: torch.Tensor) -> torch.Tensor:
        """Interpolate a `(rows, 2, K)` table, giving `(B, 2P, K)`."""
        rows, weights = self._by_point()
        values = embedding_bag(rows, table.flatten(1), mode="sum", per_sample_weights=weights)
        return values.view(len(self.flipped), -1, table.shape[2])

    def spread(self, *jobs: tuple[torch.Tensor, torch.Tensor]) -> None:
        """Add each job's `(B, P)` real or complex values into its `(rows,)` table: the adjoint of `gather`."""
        rows, weights = self._by_point()
        rows = rows.flatten().long()
        for values, table in jobs:
            table.scatter_add_(0, rows, (values.reshape(-1, 1) * weights).flatten())

    def spread_products(self, values: torch.Tensor, features: torch.Tensor, table: torch.Tensor) -> None:
        """Add `(B, P, 2)` values times their particles' `(B, K)` features into a `(rows, 2, K)` table.

        A CPU sorts the points by cell and sums a bag of features for each, so the products are never formed. A GPU
        adds the products themselves, since it would have to stop and report how many cells there are.
        """
        if not table.is_cpu:
            products = (values[..., None] * features[:, None, None]).flatten(0, 1)
            for corner, weights in zip(self.corners, self.weights, strict=True):
                table[corner:].index_add_(0, self.cells, products * weights[:, None, None])
            return
        cells, order = self.cells.sort(stable=True)
        occupied, counts = cells.unique_consecutive(return_counts=True)
        starts, occupied, particles = counts.cumsum(0) - counts, occupied.long(), order // self.flipped.shape[1]
        parts = [part.flatten().index_select(0, order) for part in values.unbind(2)]
        features, rows = features.contiguous(), table.flatten(1)
        for corner, weights in zip(self.corners, self.weights, strict=True):
            weights = weights.index_select(0, order)
            sums = [
                embedding_bag(particles, features, starts, mode="sum", per_sample_weights=x * weights) for x in parts
            ]
            rows[corner:].index_add_(0, occupied, torch.cat(sums, 1))


def even_size(size: float) -> int:
    """Return the smallest even number from `size` up that the FFT likes: one with no prime factor above 7."""
    return fast_fft_size(size, (2, 3, 5, 7))
