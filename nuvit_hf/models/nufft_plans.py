"""All of a NUFFT that does not depend on the image.

Mirror images of a point share its interpolation weights. So the weights are kept for one wedge of the plane, and the
bins of each of its V images lie side by side, as if they were V images. On a polar grid that makes the sparse matrix
four or eight times smaller, and gives even a single image enough columns to fill the processor's vectors.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .gridding import Kernel, SparseSum, fast_fft_size, sparse_sum

KERNEL_WIDTH = 7
_OVERSAMPLING = 1.5
_NEGLIGIBLE_WEIGHT = 3e-6  # the corners of the 7 × 7 stencil
_MOST_WASTE = 1.3  # the wedge's images may hold this many times the points that were asked for
_SAME_POINT = 1e-9  # radians per pixel


class Plan(NamedTuple):
    """The image, times `scale`, sits at `corner` of an array of `padded_size`, whose FFT is flattened.

    Attributes:
        bins: `(K · V,)` where each of the wedge's K bins lies in that FFT, for each of its V images.
        conjugated: Which of those stand for their conjugates, since a real image's FFT keeps only half of the bins.
        weights: From the K bins to the wedge's C points, or for the adjoint the other way.
        places: `(P,)` where each point lies among the C · V.
        copies: V.
        sums: For the adjoint, the sums into the `places` and into the `bins`.
    """

    scale: torch.Tensor
    padded_size: tuple[int, int]
    corner: tuple[int, int]
    bins: torch.Tensor
    conjugated: torch.Tensor
    weights: SparseSum
    places: torch.Tensor
    copies: int
    sums: tuple[SparseSum, ...]


def _folded(points: NDArray[np.float64], is_square: bool) -> tuple[NDArray[np.float64], NDArray[np.int64], np.ndarray]:
    """Return the wedge's `(C, 2)` points, `Plan.places`, and the `(V, 2, 2)` matrices that give the wedge's images."""
    is_swapped = is_square & (np.abs(points[:, 0]) > np.abs(points[:, 1]))
    wedge = np.where(is_swapped[:, None], np.abs(points[:, ::-1]), np.abs(points))
    rounded = np.round(wedge / _SAME_POINT)
    _, first, rank = np.unique(rounded[:, 0] + 1j * rounded[:, 1], return_index=True, return_inverse=True)
    codes, copy = np.unique((points < 0) @ np.array([1, 2]) + 4 * is_swapped, return_inverse=True)
    if len(first) * len(codes) > _MOST_WASTE * len(points):
        return points, np.arange(len(points)), np.eye(2, dtype=np.int64)[None]
    mirrors = [np.diag([1 - 2 * (code & 1), 1 - (code & 2)])[:, :: -1 if code & 4 else 1] for code in codes]
    return wedge[first], rank * len(codes) + copy, np.stack(mirrors)


def plan_gridding(
    points: NDArray[np.float64],
    image_size: tuple[int, int],
    device: torch.device,
    kernel_width: int = KERNEL_WIDTH,
    kind: str = "real",
) -> Plan:
    """Plan at `(P, 2)` frequencies (ky, kx) in radians per pixel, for "real" or "complex" images or the "adjoint"."""
    height, width = (fast_fft_size(max(size * _OVERSAMPLING, 2 * KERNEL_WIDTH), (2, 3, 5)) for size in image_size)
    kernels = [Kernel(kernel_width, *sizes) for sizes in zip(image_size, (height, width), strict=True)]
    wedge, places, mirrors = _folded(points, image_size[0] == image_size[1])
    (bins_y, weights_y), (bins_x, weights_x) = (kernel.taps(x) for kernel, x in zip(kernels, wedge.T, strict=True))
    products = weights_y[:, :, None] * weights_x[:, None, :]
    point, tap_y, tap_x = np.nonzero(products > _NEGLIGIBLE_WEIGHT)
    y, x = bins_y[point, tap_y], bins_x[point, tap_x]
    # The image sits in the middle of the padded array, which flips the sign of every other bin.
    weights = products[point, tap_y, tap_x] * (1 - 2 * ((y + x) % 2))

    flat, is_used = y % height * width + x % width, np.zeros(height * width, bool)
    is_used[flat] = True
    column, used = is_used.cumsum()[flat] - 1, np.flatnonzero(is_used)
    y, x = np.einsum("vij,jk->ikv", mirrors, np.divmod(used, width)).reshape(2, -1)
    kept = width // 2 + 1 if kind == "real" else width
    sign = np.where(x % width < kept, 1, -1)
    bins = sign * y % height * kept + sign * x % width
    targets, sources, count = (column, point, len(used)) if kind == "adjoint" else (point, column, len(wedge))
    tapers = [axis.taper(np.arange(axis.size, dtype=np.float64) - axis.size // 2) for axis in kernels]
    return Plan(
        scale=torch.tensor(1 / np.outer(*tapers), dtype=torch.float32, device=device),
        padded_size=(height, width),
        corner=(height // 2 - image_size[0] // 2, width // 2 - image_size[1] // 2),
        bins=torch.tensor(bins, device=device),
        conjugated=torch.tensor(np.flatnonzero(sign < 0), device=device),
        weights=sparse_sum(targets, sources, weights, count, device),
        places=torch.tensor(places, device=device),
        copies=len(mirrors),
        sums=tuple(
            sparse_sum(rows, np.arange(len(rows)), np.ones(len(rows)), count, device)
            for rows, count in ((places, len(wedge) * len(mirrors)), (bins, height * width))
            if kind == "adjoint"
        ),
    )
