"""From a slice's coils to one image: their maps, unaliasing by CG-SENSE, and the local phase."""

import math

import numpy as np
import torch

from .cache import cached_tables
from .devices import widest_float
from .mri_sampling import Sampling

_MAP_LINES = 24  # the most central lines that the coils' maps are made from
_PHASE_LINES = 12  # and those whose phase is taken away: what is wider than about a sixth of the image
_STEPS = 8
_DENSITY_CELLS, _SPARSEST = 8, 0.2  # the samples' density is a mean over about so many cells, plus this
_PRIOR = 0.004  # the noise's power over that of the signal where the blurred image is brightest
_DIMMEST = 0.03  # of that brightness: signal that is expected anywhere


def root_sum_of_squares(images: torch.Tensor) -> torch.Tensor:
    """Combine `(coils, H, W)` complex images into one `(H, W)` magnitude image."""
    parts = torch.view_as_real(images).to(widest_float(images.device))  # raw values' squares can outrange float32
    squares = parts.square().sum(0)
    return (squares[..., 0] + squares[..., 1]).sqrt_().float()


@cached_tables
def _low_pass(side: int, lines: range, softness: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(lines, side)` transform to these lines of k-space, and its `(side, lines)` tapered inverse."""
    waves = np.exp(2j * math.pi * np.outer(np.arange(side), lines) / side)
    taper = np.cos(math.pi / 2 * np.array(lines) / (max(-lines[0], lines[-1]) + 1)) ** softness
    forward, inverse = (torch.tensor(x, dtype=torch.complex64, device=device) for x in (waves.T.conj(), waves * taper))
    return forward, inverse / side


def _blurred(images: torch.Tensor, rows: range, columns: range, softness: int = 2) -> torch.Tensor:
    """Keep these central rows and columns of the k-space of `(coils, H, W)` images, under this power of a cosine."""
    (down, up), (across, back) = (
        _low_pass(side, lines, softness, images.device)
        for side, lines in zip(images.shape[1:], (rows, columns), strict=True)
    )
    return up @ (down @ (images @ across.T)) @ back.T


def _dot(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(first).flatten() @ torch.view_as_real(second).flatten()


def unaliased(images: torch.Tensor, sampling: Sampling, steps: int = _STEPS) -> torch.Tensor:
    """Fill in the unmeasured k-space of `(coils, H, W)` zero-filled images. What was measured stays as it is.

    It is CG-SENSE (Pruessmann and others, 2001), with a prior that expects signal where the blurred image has some.
    """
    scale = torch.view_as_real(images).abs().amax().clamp(min=1e-37)
    images = images / scale
    rows, columns = sampling.central_lines(_MAP_LINES)
    blurred = _blurred(images, rows, columns, softness=1)
    brightness = torch.linalg.vecdot(blurred, blurred, dim=0).real.sqrt().clamp(min=1e-12)
    expected = (brightness / brightness.max() + _DIMMEST).sqrt()
    maps, alias = blurred * (expected / brightness), sampling.aliasing(images.device)
    conjugates = maps.conj().resolve_conj()
    # Dividing by the local density of the samples lets the sparse outer k-space converge as fast as the centre.
    cells = torch.from_numpy(np.fft.ifftshift(sampling.cells)).to(images.device, images.dtype)
    rows, columns = (range(-(reach := max(1, side // _DENSITY_CELLS)), reach + 1) for side in cells.shape)
    evening = 1 / (_blurred(cells[None], rows, columns)[0].real.clamp(min=0) + _SPARSEST)
    residual, aliased_solution = (conjugates * images).sum(0), torch.zeros_like(images)
    direction, solution, before = torch.zeros_like(residual), torch.zeros_like(residual), torch.ones_like(scale)
    for _ in range(steps):
        evened = torch.fft.ifft2(torch.fft.fft2(residual) * evening)
        power = _dot(residual, evened)
        direction, before = evened + power / before.clamp(min=1e-30) * direction, power
        aliased = alias(maps * direction)
        product = torch.add((conjugates * aliased).sum(0), direction, alpha=_PRIOR)
        length = power / _dot(direction, product).clamp(min=1e-30)
        solution, residual = solution + length * direction, residual - length * product
        aliased_solution += aliased.mul_(length)
    return torch.addcmul(images - aliased_solution, maps, solution) * scale


def with_local_phase(images: torch.Tensor) -> torch.Tensor:
    """Combine `(coils, H, W)` images into one, whose magnitude is their root sum of squares.

    Its phase is what differs from the blurred images'. So flow and susceptibility show, and the coils' phases do not.
    """
    unit = images / torch.view_as_real(images).abs().amax().clamp(min=1e-37)
    rows, columns = (range(-(reach := min(_PHASE_LINES, side) // 2 - 1), reach + 1) for side in images.shape[1:])
    return torch.linalg.vecdot(_blurred(unit, rows, columns), unit, dim=0).sgn() * root_sum_of_squares(images)
