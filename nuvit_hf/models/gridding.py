"""Kaiser-Bessel interpolation between scattered frequencies and a regular grid, as fixed sparse sums."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import embedding_bag


class Kernel(NamedTuple):
    """A kernel `width` bins wide, for `size` pixels whose spectrum is binned as if there were `padded_size`."""

    width: int
    size: int
    padded_size: int

    @property
    def beta(self) -> float:
        """The shape parameter that minimises aliasing (Beatty, Nishimura and Pauly, 2005)."""
        return math.pi * math.sqrt((self.width * (1 - self.size / self.padded_size / 2)) ** 2 - 0.8)

    def taps(self, frequency: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the signed bins near `(P,)` frequencies in radians per pixel and their weights, both `(P, width)`."""
        position = frequency[:, None] * self.padded_size / (2 * math.pi)
        bins = np.ceil(position - self.width / 2) + np.arange(self.width)
        inside = np.maximum(1 - ((bins - position) * 2 / self.width) ** 2, 0)
        return bins.astype(np.int64), np.i0(self.beta * np.sqrt(inside)) / np.i0(self.beta)

    def taper(self, offset: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the factor by which interpolation scales the image at these offsets from its centre, in pixels."""
        z = np.sqrt(self.beta**2 - (math.pi * self.width * offset / self.padded_size) ** 2)
        return self.width * np.sinh(z) / (z * np.i0(self.beta))


class SparseSum(NamedTuple):
    """A sparse matrix in compressed rows, applied by `embedding_bag` with the batch as the feature axis.

    `rows`, each entry's row, is filled only for export.
    """

    rows: torch.Tensor
    columns: torch.Tensor
    weights: torch.Tensor
    starts: torch.Tensor

    def apply(self, table: torch.Tensor) -> torch.Tensor:
        """Multiply a `(columns, features)` table, giving `(rows, features)`."""
        if torch.compiler.is_exporting():  # ONNX has no embedding_bag but a slow loop
            terms = table.index_select(0, self.columns) * self.weights[:, None]
            sums = table.new_zeros(len(self.starts), table.shape[1])
            return sums.scatter_add(0, self.rows[:, None].expand_as(terms), terms)
        return embedding_bag(self.columns, table, self.starts, mode="sum", per_sample_weights=self.weights)


def sparse_sum(
    rows: NDArray[np.int64],
    columns: NDArray[np.int64],
    weights: NDArray[np.float64],
    num_rows: int,
    device: torch.device,
) -> SparseSum:
    """Build a float32 `SparseSum` from its `(entries,)` coordinates and values, given in any order."""
    order = np.argsort(rows, kind="stable")
    return SparseSum(
        torch.tensor(rows[order] if torch.compiler.is_exporting() else [], dtype=torch.int64, device=device),
        torch.tensor(columns[order], dtype=torch.int32, device=device),
        torch.tensor(weights[order], dtype=torch.float32, device=device),
        torch.tensor(np.searchsorted(rows[order], np.arange(num_rows)), dtype=torch.int32, device=device),
    )
