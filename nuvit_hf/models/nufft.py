"""The non-uniform FFT of images at a fixed set of frequencies."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.nn.functional import pad

from .gridding import SparseSum
from .nufft_plans import KERNEL_WIDTH, Plan, plan_gridding

BACKENDS = ("auto", "torchkbnufft")
_CPU_CHUNK_COPIES = 16  # images times their `Plan.copies`: enough to share the cost of reading the weights
_CPU_CHUNK_BINS = 2**19  # more would leave the cache


def load_torchkbnufft() -> Any:
    """Import the library on first use, so that a checkpoint's own code runs without it."""
    from unittest.mock import patch

    try:
        # It decorates its functions with torch.jit.script, which torch no longer has. They run as plain Python.
        with patch.object(torch.jit, "script", lambda function: function, create=True):
            import torchkbnufft
    except ImportError as error:
        raise ImportError("That NUFFT backend needs: pip install torchkbnufft") from error
    return torchkbnufft


def _transposed(values: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a matrix's contiguous transpose, in `out` if that is given."""
    (rows, columns), parts = values.shape, math.gcd(max(values.shape), 8)
    if out is None and 1 in values.shape:
        return values.reshape(columns, rows)
    out = values.new_empty(columns, rows) if out is None else out
    # Three axes, because torch copies a permuted 3D array on all threads and a transposed matrix on one.
    if rows < columns:
        out.view(parts, -1, rows).copy_(values.reshape(rows, parts, -1).permute(1, 2, 0))
    else:
        out.view(columns, parts, -1).copy_(values.reshape(parts, -1, columns).permute(2, 0, 1))
    return out


def _taken(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return these rows of an `(N, B)` table. A vector's are found several times as fast as a single column's."""
    return table.squeeze(1).index_select(0, rows).view(len(rows), -1)


def _product(matrix: SparseSum, table: torch.Tensor, copies: int = 1) -> torch.Tensor:
    """Multiply each of the `copies` that take turns down the rows of a complex `(N · copies, B)` table."""
    values = matrix.apply(torch.view_as_real(table).view(len(table) // copies, -1))
    return torch.view_as_complex(values.reshape(-1, table.shape[1], 2))


def _window(padded: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Return the part of `(B, *padded_size)` arrays that holds the images."""
    return padded.narrow(1, plan.corner[0], plan.scale.shape[0]).narrow(2, plan.corner[1], plan.scale.shape[1])


def _forward(images: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Transform `(B, H, W)` images to `(B, P)` complex values."""
    step, is_complex = _chunk_size(images, plan), images.is_complex()
    padded = images.new_zeros((step, *plan.padded_size), dtype=torch.complex64 if is_complex else torch.float32)
    out = images.new_empty((len(images), len(plan.places)), dtype=torch.complex64)
    for start in range(0, len(images), step):
        chunk = images[start : start + step]
        _window(padded := padded[: len(chunk)], plan).copy_(chunk * plan.scale)
        spectra = torch.fft.fft2(padded) if is_complex else torch.fft.rfft2(padded)
        table = _taken(_transposed(spectra.flatten(1)), plan.bins)
        if len(plan.conjugated):
            table.index_copy_(0, plan.conjugated, _taken(table, plan.conjugated).conj())
        _transposed(_taken(_product(plan.weights, table, plan.copies), plan.places), out[start : start + step])
    return out


def _adjoint(values: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Transform `(B, P)` complex values to `(B, H, W)` images."""
    step, out = _chunk_size(values, plan), values.new_empty(len(values), *plan.scale.shape)
    to_places, to_bins = plan.sums
    for start in range(0, len(values), step):
        table = _product(to_places, _transposed(values[start : start + step]))
        spectra = _transposed(_product(to_bins, _product(plan.weights, table, plan.copies)))
        padded = torch.fft.ifft2(spectra.view(-1, *plan.padded_size), norm="forward")
        out[start : start + step] = _window(padded, plan) * plan.scale
    return out


def _chunk_size(batch: torch.Tensor, plan: Plan) -> int:
    if batch.device.type != "cpu" or batch.requires_grad:
        return len(batch)
    return min(
        len(batch), max(_CPU_CHUNK_COPIES // plan.copies, _CPU_CHUNK_BINS // math.prod(plan.padded_size) // 8 * 8)
    )


def traceable_transform(images: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Transform real `(B, H, W)` images to `(B, P, 2)` with no loop, buffer or complex arithmetic, for compilers."""
    (top, left), (height, width) = plan.corner, plan.padded_size
    padding = (left, width - left - images.shape[2], top, height - top - images.shape[1])
    table = torch.view_as_real(torch.fft.rfft2(pad(images * plan.scale, padding))).flatten(1, 2).transpose(0, 1)
    signs = table.new_ones(len(plan.bins)).index_fill(0, plan.conjugated, -1)
    table = table[plan.bins] * torch.stack([signs.abs(), signs], 1)[:, None]
    values = plan.weights.apply(table.unflatten(0, (-1, plan.copies)).flatten(1))
    return values.unflatten(1, (plan.copies, -1, 2)).flatten(0, 1)[plan.places].transpose(0, 1)


def _plan_torchkbnufft(points: NDArray[np.float64], image_size: tuple[int, int], device: torch.device) -> tuple:
    """Return its two operators and their arguments. Its sparse matrices are more accurate than its default tables,
    which on a CPU need TorchScript's threads."""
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
        kernel_width: int = KERNEL_WIDTH,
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
        if kernel_width not in (range(3, KERNEL_WIDTH + 1) if backend == "auto" else [KERNEL_WIDTH]):
            raise ValueError(f"kernel_width is {kernel_width}, but must be from 3 to 7, and goes with backend 'auto'.")
        if backend == "torchkbnufft":
            load_torchkbnufft()
        self.image_size = (int(image_size[0]), int(image_size[1]))
        self.backend, self.kernel_width = backend, kernel_width
        self.shape = array.shape[:-1]
        self._points = array.reshape(-1, 2)
        self._plans: dict[tuple[str, torch.device], Any] = {}

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Transform `(..., H, W)` real or complex images to `(..., *points.shape[:-1])` complex64 values."""
        images = torch.as_tensor(images)
        if tuple(images.shape[-2:]) != self.image_size:
            raise ValueError(f"This NUFFT takes images of size {self.image_size}, but got shape {tuple(images.shape)}.")
        flat = images.reshape(-1, *self.image_size)
        if flat.shape[0] == 0:
            values = flat.new_zeros((0, *self.shape), dtype=torch.complex64)
        elif self.backend == "torchkbnufft":
            forward, _, *arguments = self._plan(self.backend, flat.device)
            values = forward(flat.to(torch.complex64)[:, None], *arguments)
        else:
            values = _forward(flat, self._plan("complex" if flat.is_complex() else "real", flat.device))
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
            _, adjoint, *arguments = self._plan(self.backend, flat.device)
            images = adjoint(flat[:, None], *arguments)
        else:
            images = _adjoint(flat.contiguous(), self._plan("adjoint", flat.device))
        return images.reshape((*batch, *self.image_size))

    def _plan(self, kind: str, device: torch.device) -> Any:
        if (kind, device) not in self._plans:
            arguments = (self._points, self.image_size, device)
            with torch.inference_mode(False):  # tables made under inference mode could never be trained through
                self._plans[kind, device] = (
                    _plan_torchkbnufft(*arguments)
                    if kind == "torchkbnufft"
                    else plan_gridding(*arguments, self.kernel_width, kind)
                )
        return self._plans[kind, device]
