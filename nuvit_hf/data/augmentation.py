"""Random changes to batches of images, driven by numbers that the caller draws."""

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.nn.functional import pad

DRAWS = 10


class Augmentation(BaseModel):
    """Which changes leave an image's class as it is.

    Attributes:
        shift: The largest move along each axis, as a fraction of the side. Edges are mirrored to fill the gap.
        flip: Mirror half of the images left to right.
        turn: Turn by random quarter turns, and mirror.
        erase: Blank a square with this side, as a fraction of the image's, in half of the images.
        contrast: Scale the normalised values by up to this fraction, and offset them by up to this many deviations.
    """

    model_config = ConfigDict(extra="forbid")

    shift: float = Field(default=0.0, ge=0, le=0.5)
    flip: bool = False
    turn: bool = False
    erase: float = Field(default=0.0, ge=0, lt=1)
    contrast: float = Field(default=0.0, ge=0, lt=1)

    def apply(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """Change `(B, C, size, size)` images according to `(B, DRAWS)` uniform numbers in [0, 1)."""
        size = images.shape[-1]
        if reach := round(self.shift * size):
            windows = pad(images, (reach,) * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
            top, left = (draws[:, :2] * (2 * reach + 1)).long().T
            images = windows[torch.arange(len(images)), :, top, left]
        coins = draws[:, 2:6, None, None, None] < 0.5
        if self.flip or self.turn:
            images = torch.where(coins[:, 0], images.flip(-1), images)
        if self.turn:
            images = torch.where(coins[:, 1], images.flip(-2), images)
            images = torch.where(coins[:, 2], images.mT, images)
        if self.contrast:
            gain, offset = ((2 * draws[:, 6:8, None, None, None] - 1) * self.contrast).unbind(1)
            images = torch.addcmul(offset, images, 1 + gain)
        if self.erase:
            rows, columns = (((torch.arange(size) + 0.5) / size - draws[:, 8:10, None]).abs() < self.erase / 2).unbind(
                1
            )
            images = images.masked_fill(coins[:, 3] & rows[:, None, :, None] & columns[:, None, None, :], 0)
        return images
