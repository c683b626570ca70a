"""Kaiser-Bessel interpolation between scattered frequencies and a regular grid, as fixed sparse sums."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import embedding_bag


def fast_fft_size(size: float, primes: tuple[int, ...]) -> int:
    """Return the smallest even number from `size` up that has no prime factors but these."""
    candidate = 2 * math.ceil(size / 2)
    while math.prod(primes) ** candidate.bit_length() % candidate:  # only such a number divides this high a power
        candidate += 2
    return candidate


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
        if len(self.rows):  # ONNX has no embedding_bag but a slow loop
            terms = table.index_select(0, self.columns) * self.weights[:, None]
            sums = table.new_zeros(len(self.starts) - 1, table.shape[1])
            return sums.scatter_add(0, self.rows[:, None].expand_as(terms), terms)
        if not torch.compiler.is_compiling() and _suits_mkl(table):
            with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
                shape = (len(self.starts) - 1, len(table))
                return (
                    torch.sparse_csr_tensor(self.starts, self.columns, self.weights, shape, check_invariants=False)
                    @ table
                )
        return embedding_bag(
            self.columns, table, self.starts, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )


def _suits_mkl(table: torch.Tensor) -> bool:
    """For a table of few columns, MKL's sparse product is several times faster than `embedding_bag`."""
    is_plain = table.is_cpu and not table.requires_grad and not torch.is_autocast_enabled("cpu")
    return table.shape[1] < 8 and is_plain and torch.backends.mkl.is_available()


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
        torch.tensor(np.searchsorted(rows[order], np.arange(num_rows + 1)), dtype=torch.int32, device=device),
    )
