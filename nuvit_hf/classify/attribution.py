"""Which frequencies drove a prediction, by integrated gradients (Sundararajan, Taly and Yan, 2017).

The path runs from a blank input to the real one. What is explained is a class's logit less the mean of all logits, and
the contributions add up to its change along that path. By Parseval's theorem, that one sum can be split over the
pixels or over the frequencies.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.examples import FieldOfView

SHELLS, ANGLES = 32, 48  # of an image's polar map, at most
_IMAGES_AT_ONCE = 32


class Attribution(NamedTuple):
    """Contributions to a class's logit. Positive ones speak for the class.

    Attributes:
        polar: `(shells, angles)`, over a whole turn that starts at -y and passes through +x. The last shell takes in
            the corners of an image's spectrum.
        radii: `(shells,)` the shells' middles, in `unit`.
        image, local: `(side, side)` the gray input or the middle slice of it, and its pixels' contributions.
    """

    polar: NDArray[np.float32]
    radii: NDArray[np.float64]
    unit: str
    image: NDArray[np.float32]
    local: NDArray[np.float32]

    @property
    def profile(self) -> NDArray[np.float32]:
        """Each shell's contribution."""
        return self.polar.sum(1)


def _mean_gradient(
    model: NUViTForImageClassification, blank: torch.Tensor, change: torch.Tensor, label: int, steps: int
) -> torch.Tensor:
    """Average the gradient along the path to one example's `(S, C, H, W)` rows.

    The steps are closer near the blank, where the logarithms of amplitudes change fastest.
    """
    places, total = (torch.arange(steps, device=change.device) + 0.5) / steps, torch.zeros_like(change)
    for chunk in places.split(max(1, _IMAGES_AT_ONCE // len(change))):
        inputs = (blank + chunk.view(-1, 1, 1, 1, 1) ** 3 * change).requires_grad_()
        counts = torch.full((len(chunk),), len(change), device=change.device)
        logits = model(inputs.flatten(0, 1), slice_counts=counts).logits.float()
        margins = logits[:, label] - (logits.mean(1) if logits.shape[1] > 1 else 0)
        total += torch.autograd.grad(margins @ (3 * chunk**2 / steps), inputs)[0].sum(0)
    return total


def _on_polar_grid(spectrum: NDArray[np.float32], view: FieldOfView) -> tuple[NDArray[np.float32], float]:
    """Sum `(side, side)` values, in the FFT's order, into polar cells. Return those and their outer radius."""
    cycles, shells = np.fft.fftfreq(side := len(spectrum), 1 / side), min(SHELLS, side // 2)
    reach, values = side / 2 / min(view.height, view.width), np.zeros((shells, ANGLES))
    for up, right in np.ndindex(4, 4):  # a frequency stands for a square, which near the origin spans many cells
        y, x = (cycles[:, None] + (up - 1.5) / 4) / view.height, (cycles + (right - 1.5) / 4) / view.width
        shell = np.minimum(np.hypot(y, x) / reach * shells, shells - 1).astype(int)
        angle = ((np.arctan2(y, x) / (2 * math.pi) + 0.25) % 1 * ANGLES).astype(int) % ANGLES
        np.add.at(values, (shell, angle), spectrum / 16)
    return values.astype(np.float32), reach


def on_detector(polar: NDArray[np.float32], side: int = 256) -> NDArray[np.float32]:
    """Draw `(shells, angles)` values as the `(side, side)` square about their disc, with 0 outside it."""
    y, x = (np.indices((side, side)) + 0.5) * 2 / side - 1
    shell = (np.hypot(y, x) * len(polar)).astype(int)
    angle = ((np.arctan2(y, x) / (2 * math.pi) + 0.25) % 1 * polar.shape[1]).astype(int) % polar.shape[1]
    return np.where(shell < len(polar), polar[shell.clip(max=len(polar) - 1), angle], 0).astype(np.float32)


@torch.inference_mode(False)
@torch.enable_grad()
def attribute(
    model: NUViTForImageClassification, pixel_values: torch.Tensor, label: int, view: FieldOfView, steps: int = 32
) -> Attribution:
    """Explain a class for one example's `(S, C, H, W)` normalised slices, or for a pattern's polar view.

    The blank has the input's mean value throughout.
    """
    values = pixel_values.to(model.device).clone()
    blank = values.mean((2, 3), keepdim=True)
    gradient = _mean_gradient(model, blank, values - blank, label, steps).cpu()
    change = (values - blank).cpu()
    local, shown = (gradient.conj() * change).real.sum(1).numpy(), values[len(values) // 2].cpu()
    image = (shown.abs() if shown.is_complex() else shown).mean(0).numpy()
    if model.config.diffraction:
        polar, reach, unit = local[0], view.width / 2, "pixels from the beam"
        image, local = on_detector(image - image.min()), on_detector(polar)
    else:
        spectrum = (torch.fft.fft2(gradient, norm="ortho").conj() * torch.fft.fft2(change, norm="ortho")).real
        (polar, reach), unit = _on_polar_grid(spectrum.sum((0, 1)).numpy(), view), f"cycles per {view.unit}"
        local = local[len(local) // 2]
    return Attribution(polar, (np.arange(len(polar)) + 0.5) / len(polar) * reach, unit, image, local)
