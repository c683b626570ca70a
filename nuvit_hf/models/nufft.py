"""The non-uniform FFT of images at a fixed set of frequencies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn.functional import pad

from .gridding import Kernel, SparseSum, fast_fft_size, sparse_sum

BACKENDS = ("auto", "torchkbnufft")
_KERNEL_WIDTH = 7
_OVERSAMPLING = 1.5
_NEGLIGIBLE_WEIGHT = 3e-6  # the corners of the 7 × 7 stencil
_CPU_CHUNK_IMAGES = 32  # enough to share the cost of reading the tables; more would leave the cache
_CPU_CHUNK_BINS = 2**19

Plan = TypeVar("Plan")


class GriddingPlan(NamedTuple):
    """All of the transform that does not depend on the image."""

    scale: torch.Tensor
    padded_size: tuple[int, int]
    corner: tuple[int, int]
    mirrored: torch.Tensor
    interpolation: SparseSum


def load_torchkbnufft() -> Any:
    """Import the library on first use: that takes a second, and a checkpoint's own code runs without it."""
    try:
        import torchkbnufft
    except ImportError as error:
        raise ImportError("That NUFFT backend, and non-Cartesian k-space, need: pip install torchkbnufft") from error
    return torchkbnufft


class AdjointPlan(NamedTuple):
    """All of the adjoint that does not depend on the values. `rows` and `columns` find the image in the padded one."""

    scale: torch.Tensor
    padded_size: tuple[int, int]
    rows: torch.Tensor
    columns: torch.Tensor
    spreading: SparseSum


class _Taps(NamedTuple):
    """Every pair of a `point` and a bin (`y`, `x`) near it, with its weight; and the `(H, W)` factors on the image."""

    point: NDArray[np.int64]
    y: NDArray[np.int64]
    x: NDArray[np.int64]
    weights: NDArray[np.float64]
    scale: NDArray[np.float64]
    padded_size: tuple[int, int]


def _taps(points: NDArray[np.float64], image_size: tuple[int, int], kernel_width: int) -> _Taps:
    along_y, along_x = (
        Kernel(kernel_width, size, fast_fft_size(max(size * _OVERSAMPLING, 2 * _KERNEL_WIDTH), (2, 3, 5)))
        for size in image_size
    )
    (bins_y, weights_y), (bins_x, weights_x) = along_y.taps(points[:, 0]), along_x.taps(points[:, 1])
    weights = weights_y[:, :, None] * weights_x[:, None, :]
    point, tap_y, tap_x = np.nonzero(weights > _NEGLIGIBLE_WEIGHT)
    tapers = [axis.taper(np.arange(axis.size, dtype=np.float64) - axis.size // 2) for axis in (along_y, along_x)]
    return _Taps(
        point,
        bins_y[point, tap_y],
        bins_x[point, tap_x],
        weights[point, tap_y, tap_x],
        1 / np.outer(*tapers),
        (along_y.padded_size, along_x.padded_size),
    )


def plan_gridding(
    points: NDArray[np.float64], image_size: tuple[int, int], device: torch.device, kernel_width: int = _KERNEL_WIDTH
) -> GriddingPlan:
    """Plan the transform at `(P, 2)` frequencies (ky, kx) in radians per pixel."""
    point, y, x, weights, scale, (height, width) = _taps(points, image_size, kernel_width)
    # The image sits in the middle of the padded array, which flips the sign of every other bin.
    weights = weights * (1 - 2 * ((y + x) % 2))

    # rfft2 keeps half of the bins. Those of the other half that are needed are appended as conjugates.
    kept = width // 2 + 1
    omitted = x % width >= kept
    sign = np.where(omitted, -1, 1)
    column = (sign * y % height) * kept + sign * x % width
    mirrored, rank = np.unique(column[omitted], return_inverse=True)
    column[omitted] = height * kept + rank

    top, left = height // 2 - image_size[0] // 2, width // 2 - image_size[1] // 2
    return GriddingPlan(
        scale=torch.tensor(scale, dtype=torch.float32, device=device),
        padded_size=(height, width),
        corner=(top, left),
        mirrored=torch.tensor(mirrored, device=device),
        interpolation=sparse_sum(point, column, weights, len(points), device),
    )


def _grid_real_images(images: torch.Tensor, plan: GriddingPlan, padded: torch.Tensor) -> torch.Tensor:
    """Transform real `(B, H, W)` images to `(P, B)` complex values, through a buffer that is zero around them."""
    padded = padded[: len(images)]
    padded.narrow(1, plan.corner[0], images.shape[1]).narrow(2, plan.corner[1], images.shape[2]).copy_(
        images * plan.scale
    )
    spectra = torch.fft.rfft2(padded)
    count, height, width = spectra.shape
    table = spectra.new_empty(height * width + len(plan.mirrored), count)
    # Three axes, because torch copies a permuted 3D array on all threads and a transposed matrix on one.
    table[: height * width].view(height, width, count).copy_(spectra.permute(1, 2, 0))
    table[height * width :] = table[plan.mirrored].conj()
    values = plan.interpolation.apply(torch.view_as_real(table).flatten(1))
    return torch.view_as_complex(values.unflatten(1, (-1, 2)))


def traceable_transform(images: torch.Tensor, plan: GriddingPlan) -> torch.Tensor:
    """Transform real `(B, H, W)` images to `(B, P, 2)` with no loop, buffer or complex arithmetic, for compilers."""
    (top, left), (height, width) = plan.corner, plan.padded_size
    padding = (left, width - left - images.shape[2], top, height - top - images.shape[1])
    table = torch.view_as_real(torch.fft.rfft2(pad(images * plan.scale, padding))).flatten(1, 2).transpose(0, 1)
    table = torch.cat([table, table[plan.mirrored] * table.new_tensor([1, -1])])
    return plan.interpolation.apply(table.flatten(1)).unflatten(1, (-1, 2)).transpose(0, 1)


def _plan_adjoint(
    points: NDArray[np.float64], image_size: tuple[int, int], device: torch.device, kernel_width: int
) -> AdjointPlan:
    point, y, x, weights, scale, (height, width) = _taps(points, image_size, kernel_width)
    rows, columns = (torch.arange(size, device=device) - size // 2 for size in image_size)
    return AdjointPlan(
        torch.tensor(scale, dtype=torch.float32, device=device),
        (height, width),
        rows,
        columns,
        sparse_sum(y % height * width + x % width, point, weights, height * width, device),
    )


def _plan_torchkbnufft(
    points: NDArray[np.float64], image_size: tuple[int, int], device: torch.device, kernel_width: int
) -> tuple:
    """Return its two operators and their arguments. Its sparse matrices are more accurate than its default tables,
    whose threads hang after a fork."""
    library, omega = load_torchkbnufft(), torch.tensor(points.T.copy(), dtype=torch.float32, device=device)
    with torch.sparse.check_sparse_tensor_invariants(False):
        matrices = library.calc_tensor_spmatrix(omega, image_size)
    return (
        library.KbNufft(image_size, device=device),
        library.KbNufftAdjoint(image_size, device=device),
        omega,
        matrices,
    )


class NUFFT:
    """Evaluate `values(k) = Σₙ images[n] · exp(-i k · (n - size // 2))` at fixed frequencies k.

    The transform is differentiable, runs on the images' device, and works in float32 with a relative error
    of about 1e-5. It is no `nn.Module`: its tables are built on first use and never saved.

    Args:
        points: `(..., 2)` frequencies (ky, kx) in radians per pixel, within ±π.
        image_size: (height, width) in pixels.
        backend: "auto" for the tuned path, or "torchkbnufft", the paper's library.
        kernel_width: For the tuned path, from 3 to 7 bins. Each bin fewer is faster, and about 7 times less accurate.
    """

    def __init__(
        self,
        points: torch.Tensor | ArrayLike,
        image_size: tuple[int, int],
        backend: str = "auto",
        kernel_width: int = _KERNEL_WIDTH,
    ) -> None:
        array = np.asarray(points.detach().cpu() if isinstance(points, torch.Tensor) else points).astype(np.float64)
        if array.ndim == 0 or array.shape[-1] != 2 or array.size == 0:
            raise ValueError(f"points must have shape (..., 2), holding (ky, kx), but have shape {array.shape}.")
        if not np.abs(array).max() <= math.pi * (1 + 1e-6):
            raise ValueError(
                f"points reach {np.abs(array).max():.4g} radians per pixel, past Nyquist (π), where frequencies "
                "wrap round. Scale them to radians per pixel, within ±π."
            )
        if np.shape(image_size) != (2,) or min(image_size) < 1:
            raise ValueError(f"image_size must be (height, width), both at least 1, but is {image_size}.")
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}.")
        if kernel_width not in (range(3, _KERNEL_WIDTH + 1) if backend == "auto" else [_KERNEL_WIDTH]):
            raise ValueError(f"kernel_width is {kernel_width}, but must be from 3 to 7, and goes with backend 'auto'.")
        if backend == "torchkbnufft":
            load_torchkbnufft()
        self.image_size = (int(image_size[0]), int(image_size[1]))
        self.backend, self.kernel_width = backend, kernel_width
        self.shape = array.shape[:-1]
        self._points = array.reshape(-1, 2)
        self._plans: dict[tuple[Callable, torch.device], Any] = {}

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Transform `(..., H, W)` real or complex images to `(..., *points.shape[:-1])` complex64 values."""
        images = torch.as_tensor(images)
        if tuple(images.shape[-2:]) != self.image_size:
            raise ValueError(f"This NUFFT takes images of size {self.image_size}, but got shape {tuple(images.shape)}.")
        flat = images.reshape(-1, *self.image_size)
        if flat.shape[0] == 0:
            values = flat.new_zeros((0, *self.shape), dtype=torch.complex64)
        elif self.backend == "torchkbnufft":
            forward, _, *arguments = self._plan(_plan_torchkbnufft, flat.device)
            values = forward(flat.to(torch.complex64)[:, None], *arguments)
        else:
            values = self._by_gridding(flat)
        return values.reshape((*images.shape[:-2], *self.shape))

    def adjoint(self, values: torch.Tensor) -> torch.Tensor:
        """Evaluate `images[n] = Σₖ values(k) · exp(i k · (n - size // 2))`. It is no inverse: nothing is weighted.

        It maps `(..., *points.shape[:-1])` values to `(..., H, W)` complex64 images.
        """
        values = torch.as_tensor(values)
        batch = values.shape[: max(0, values.ndim - len(self.shape))]
        if values.shape[len(batch) :] != self.shape:
            raise ValueError(f"This NUFFT has points of shape {self.shape}, but got values of {tuple(values.shape)}.")
        flat = values.reshape(-1, len(self._points)).to(torch.complex64).resolve_conj()
        if len(flat) == 0:
            images = flat.new_zeros(0)
        elif self.backend == "torchkbnufft":
            _, adjoint, *arguments = self._plan(_plan_torchkbnufft, flat.device)
            images = adjoint(flat[:, None], *arguments)
        else:
            plan = self._plan(_plan_adjoint, flat.device)
            bins = plan.spreading.apply(torch.view_as_real(flat.T.contiguous()).flatten(1))
            spectra = torch.view_as_complex(bins.reshape(*plan.padded_size, -1, 2)).permute(2, 0, 1)
            images = torch.fft.ifft2(spectra, norm="forward")[:, plan.rows][:, :, plan.columns] * plan.scale
        return images.reshape((*batch, *self.image_size))

    def _plan(self, make: Callable[..., Plan], device: torch.device) -> Plan:
        if (make, device) not in self._plans:
            with torch.inference_mode(False):  # tables made under inference mode could never be trained through
                self._plans[make, device] = make(self._points, self.image_size, device, self.kernel_width)
        return self._plans[make, device]

    def _by_gridding(self, images: torch.Tensor) -> torch.Tensor:
        plan, parts, step = self._plan(plan_gridding, images.device), 2 if images.is_complex() else 1, len(images)
        if images.device.type == "cpu" and not images.requires_grad:
            step = min(step, max(_CPU_CHUNK_IMAGES, _CPU_CHUNK_BINS // math.prod(plan.padded_size)) // parts)
        padded = plan.scale.new_zeros((step * parts, *plan.padded_size))
        out = images.new_empty((len(images), *self.shape), dtype=torch.complex64)
        for start in range(0, len(images), step):
            chunk = images[start : start + step]
            if chunk.is_complex():
                real, imaginary = _grid_real_images(torch.cat([chunk.real, chunk.imag]), plan, padded).chunk(2, 1)
                values = torch.add(real, imaginary, alpha=1j)
            else:
                values = _grid_real_images(chunk, plan, padded)
            out[start : start + step] = values.reshape(*self.shape, -1).movedim(-1, 0)
        return out
