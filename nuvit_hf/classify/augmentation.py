"""Random changes to batches of images, driven by numbers that the caller draws."""

import math

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.nn.functional import affine_grid, grid_sample, pad

from nuvit_hf.models.mri_data import KSpace
from nuvit_hf.models.mri_images import bright_level, reconstruct
from nuvit_hf.simulate.mri import Acquisition


class MRIAugmentation(Acquisition):
    """Replace this `share` of the images by what the processor makes of their simulated k-space."""

    share: float = Field(default=0.5, ge=0, le=1)

    def apply(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """Change `(B, C, size, size)` magnitude images according to `(B, 2)` uniform numbers."""
        images, size = images.clone(), images.shape[-1]
        trajectory = self.trajectory(size)
        for row in (draws[:, 0] < self.share).nonzero()[:, 0]:
            original = images[row].numpy()
            values = self.measure(original, np.random.default_rng(int(draws[row, 1] * 2**24)))
            if trajectory is not None:
                kspace = KSpace(values.reshape(*values.shape[:2], -1), trajectory.reshape(-1, 2), (size, size))
            measured = reconstruct(KSpace(values) if trajectory is None else kspace).voxels
            images[row] = torch.from_numpy(measured) * (bright_level(original) / (bright_level(measured) or 1))
        return images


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
    calm_fraction: float = Field(default=0.0, ge=0, le=1)
    mri: MRIAugmentation | None = None

    def at(self, progress: float) -> "Augmentation":
        """Return what holds once this fraction of a run is done."""
        is_calm = progress >= 1 - self.calm_fraction
        return self.model_copy(update=dict.fromkeys(("tilt", "zoom", "mirror", "contrast"), 0)) if is_calm else self

    def apply(self, images: torch.Tensor, draws: torch.Tensor, black: float = 0.0) -> torch.Tensor:
        """Change `(B, C, size, size)` images, in which no signal is `black`, by `(B, DRAWS)` uniform numbers."""
        size = images.shape[-1]
        if reach := round(self.shift * size):
            windows = pad(images, (reach,) * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
            top, left = (draws[:, :2] * (2 * reach + 1)).long().T
            images = windows[torch.arange(len(images)), :, top, left]
        coins = draws[:, 3:6, None, None, None] < 0.5
        if mirrored := 0.5 if self.flip or self.turn else self.mirror:
            images = torch.where(draws[:, 2, None, None, None] < mirrored, images.flip(-1), images)
        if self.turn:
            images = torch.where(coins[:, 0], images.flip(-2), images)
            images = torch.where(coins[:, 1], images.mT, images)
        if self.tilt or self.zoom:
            angle, growth = (2 * draws[:, 10:12] - 1).T
            images = _warp(images, angle * math.radians(self.tilt), 1 + growth * self.zoom)
        if self.mri:
            images = self.mri.apply(images - black, draws[:, 12:14]) + black
        if self.contrast:
            gain, offset = ((2 * draws[:, 6:8, None, None, None] - 1) * self.contrast).unbind(1)
            images = torch.addcmul(offset, images, 1 + gain)
        if self.erase:
            distances = ((torch.arange(size) + 0.5) / size - draws[:, 8:10, None]).abs()
            rows, columns = (distances < self.erase / 2).unbind(1)
            images = images.masked_fill(coins[:, 2] & rows[:, None, :, None] & columns[:, None, None, :], 0)
        return images


def _warp(images: torch.Tensor, angle: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Rotate `(B, C, H, W)` images by `(B,)` radians and enlarge them by `(B,)` factors."""
    if images.is_complex():
        return torch.complex(_warp(images.real, angle, scale), _warp(images.imag, angle, scale))
    cos, sin, zero = angle.cos() / scale, angle.sin() / scale, torch.zeros_like(angle)
    grid = affine_grid(torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3), list(images.shape), False)
    # Bilinear sampling would blur, and so teach the model a spectrum that unchanged images do not have.
    return grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
