"""Random changes to batches of images, driven by numbers that the caller draws."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from torch.nn.functional import affine_grid, grid_sample, pad

from nuvit_hf.models.cache import cached_tables
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.mri_coils import root_sum_of_squares, unaliased, with_local_phase
from nuvit_hf.models.mri_images import bright_level, with_bright_level
from nuvit_hf.models.mri_sampling import FULLY_SAMPLED, Sampling, gridding
from nuvit_hf.models.polar import turned_views
from nuvit_hf.models.transform import turned_spectrum
from nuvit_hf.simulate.mri import Acquisition

_NOISE_STARTS = 2**21


class Draws(NamedTuple):
    """The uniform random numbers that decide each change, with one for each image."""

    shift_y: Any
    shift_x: Any
    mirror: Any
    upside_down: Any
    transpose: Any
    erase: Any
    gain: Any
    offset: Any
    erase_y: Any
    erase_x: Any
    tilt: Any
    zoom: Any
    mri: Any
    seed: Any


class MRIAugmentation(Acquisition):
    """Replace this `share` of the images by what the processor makes of their simulated k-space.

    With a `lowest_acceleration`, each has one of three accelerations from that up to `acceleration`.
    """

    share: float = Field(default=0.5, ge=0, le=1)
    lowest_acceleration: float | None = Field(default=None, ge=1, le=64)

    def sparsest(self, size: int) -> float:
        """Return the highest `Sampling.acceleration` that it gives images of this side."""
        highest = max(self.acceleration, self.lowest_acceleration or 1)
        points = self.model_copy(update={"acceleration": highest}).trajectory(size)
        found = highest if points is None else Sampling.along(points.reshape(-1, 2), (size, size)).acceleration
        return max(found, 1.0) if self.share else 1.0

    def apply(self, images: torch.Tensor, draws: Draws) -> torch.Tensor:
        """Change `(B, C, size, size)` images on their device: magnitudes, or complex ones with a local phase.

        The draws are NumPy arrays.
        """
        images, accelerations = (
            images.clone(),
            np.geomspace(self.lowest_acceleration or self.acceleration, self.acceleration, 3),
        )
        for row in np.flatnonzero(draws.mri < self.share).tolist():
            rng = np.random.default_rng(int(draws.seed[row] * 2**24))
            scan = self.model_copy(
                update={"acceleration": accelerations[int(3 * draws.mri[row] / self.share) % 3].round(6)}
            )
            images[row] = with_bright_level(scan.reconstruct(images[row], rng), bright_level(images[row].abs()))
        return images

    def reconstruct(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """Measure and reconstruct `(C, size, size)` images."""
        size, device = images.shape[-1], images.device
        exam, trajectory = self.draw(len(images), size, rng), self.trajectory(size)
        sensitivities, measured, noise = (torch.from_numpy(x).to(device, non_blocking=True) for x in exam)
        coil_images = images[:, None] * sensitivities
        if trajectory is None:
            sampling = Sampling(np.broadcast_to(exam.measured, (size, size)))
            clean = torch.fft.fftshift(torch.fft.fft2(torch.fft.ifftshift(coil_images, (2, 3))), (2, 3))
        else:
            sampling = Sampling.along(points := trajectory.reshape(-1, 2), (size, size))
            clean, noise = gridding(points, (size, size), device)[0](coil_images), noise.flatten(2)
        seen = [sampling.zero_filled(x) for x in (clean + noise * images.abs().max()) * measured]
        if sampling.acceleration > FULLY_SAMPLED:
            seen = [unaliased(x, sampling) for x in seen]
        return torch.stack([with_local_phase(x) if images.is_complex() else root_sum_of_squares(x) for x in seen])


class Augmentation(BaseModel):
    """Which changes leave an image's class as it is.

    Attributes:
        shift: The largest move along each axis, as a fraction of the side. Edges are mirrored to fill the gap.
        flip: Mirror half of the images left to right.
        average_flips: The trained model averages over an image and its mirror image, in twice the time.
        turn: Turn by random quarter turns, and mirror.
        tilt, zoom: Rotate by up to this many degrees, and scale by up to this fraction.
        mirror: Mirror this share of the images left to right. Below a half, a class's handedness still shows.
        erase: Blank a square with this side, as a fraction of the image's, in half of the images.
        contrast: Scale the normalised values by up to this fraction, and offset them by up to this many deviations.
        noise: Add white noise of this many of the images' standard deviations.
        calm_fraction: The last part of a run, which goes without tilt, zoom, mirror and contrast. There a model can
            still learn classes that differ only in angle, size, side or brightness.
        mri: Measure the images as a scanner would.
    """

    model_config = ConfigDict(extra="forbid")

    shift: float = Field(default=0.0, ge=0, le=0.5)
    flip: bool = False
    average_flips: bool = False
    turn: bool = False
    tilt: float = Field(default=0.0, ge=0, le=180)
    zoom: float = Field(default=0.0, ge=0, lt=1)
    mirror: float = Field(default=0.0, ge=0, le=0.5)
    erase: float = Field(default=0.0, ge=0, lt=1)
    contrast: float = Field(default=0.0, ge=0, lt=1)
    noise: float = Field(default=0.0, ge=0, le=10)
    calm_fraction: float = Field(default=0.0, ge=0, le=1)
    mri: MRIAugmentation | None = None

    def at(self, progress: float) -> "Augmentation":
        """Return what holds once this fraction of a run is done."""
        is_calm = progress >= 1 - self.calm_fraction
        return self.model_copy(update=dict.fromkeys(("tilt", "zoom", "mirror", "contrast"), 0)) if is_calm else self

    def apply(self, images: torch.Tensor, numbers: NDArray[np.float32], black: float = 0.0) -> torch.Tensor:
        """Change `(B, C, size, size)` images, in which no signal is `black`, by a row of `Draws` for each."""
        size, device = images.shape[-1], images.device
        draws = Draws(*torch.from_numpy(numbers).to(device, non_blocking=True).T[..., None, None, None])
        if reach := round(self.shift * size):
            windows = pad(images, (reach,) * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
            top, left = ((x.flatten() * (2 * reach + 1)).long() for x in (draws.shift_y, draws.shift_x))
            images = windows[torch.arange(len(images), device=device), :, top, left]
        if mirrored := 0.5 if self.flip or self.turn else self.mirror:
            images = torch.where(draws.mirror < mirrored, images.flip(-1), images)
        if self.turn:
            images = torch.where(draws.upside_down < 0.5, images.flip(-2), images)
            images = torch.where(draws.transpose < 0.5, images.mT, images)
        if self.tilt or self.zoom:
            angle, growth = (2 * x.flatten() - 1 for x in (draws.tilt, draws.zoom))
            images = _warp(images, angle * math.radians(self.tilt), 1 + growth * self.zoom)
        if self.mri:
            images = self.mri.apply(images - black, Draws(*numbers.T)) + black
        if self.contrast:
            gain, offset = ((2 * x - 1) * self.contrast for x in (draws.gain, draws.offset))
            images = torch.addcmul(offset, images, 1 + gain)
        if self.noise:
            images = images + _noise(images, numbers) * self.noise
        if self.erase:
            places = (torch.arange(size, device=device) + 0.5) / size
            rows, columns = (places[:, None] - draws.erase_y).abs(), (places - draws.erase_x).abs()
            images = images.masked_fill((draws.erase < 0.5) & (rows < self.erase / 2) & (columns < self.erase / 2), 0)
        return images


@cached_tables
def _noise_bank(dtype: torch.dtype, device: torch.device, length: int) -> torch.Tensor:
    return torch.randn(length, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(device)


def _noise(images: torch.Tensor, numbers: NDArray[np.float32]) -> torch.Tensor:
    """Return white noise like the images. Each gets a stretch of one long sequence, which is faster than new draws."""
    stretches = _noise_bank(images.dtype, images.device, _NOISE_STARTS + images[0].numel()).unfold(
        0, images[0].numel(), 1
    )
    starts = torch.from_numpy(Draws(*numbers.T).seed * _NOISE_STARTS).long()
    return stretches[starts.to(images.device, non_blocking=True)].view(images.shape)


def at_any_angle(images: torch.Tensor, numbers: NDArray[np.float32], config: NUViTConfig) -> torch.Tensor:
    """Return the polar spectra of `(B, C, size, size)` images, or patterns' views, each turned by its row of `Draws`.

    Spoke tokens ignore turns by a token's angle. This teaches them the angles between, with no interpolation.
    """
    turns = torch.from_numpy(Draws(*numbers.T).tilt.copy()).to(images.device, non_blocking=True)
    if config.diffraction:
        return images if config.fixed_direction else turned_views(images, turns)
    return turned_spectrum(images, config.grid, config.nufft_backend, turns)


def _warp(images: torch.Tensor, angle: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Rotate `(B, C, H, W)` images by `(B,)` radians and enlarge them by `(B,)` factors."""
    if images.is_complex():
        return torch.complex(_warp(images.real, angle, scale), _warp(images.imag, angle, scale))
    cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
    grid = affine_grid(torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3), list(images.shape), False)
    # Bilinear sampling would blur, and so teach the model a spectrum that unchanged images do not have.
    return grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
