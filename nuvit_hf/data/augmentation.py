"""Random changes to batches of images, driven by numbers that the caller draws."""

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch.nn.functional import pad

DRAWS = 5


class Augmentation(BaseModel):
    """Which changes leave an image's class as it is.

    Attributes:
        shift: The largest move along each axis, as a fraction of the side. Edges are mirrored to fill the gap.
        flip: Mirror half of the images left to right.
        turn: Turn by random quarter turns, and mirror.
    """

    model_config = ConfigDict(extra="forbid")

    shift: float = Field(default=0.0, ge=0, le=0.5)
    flip: bool = False
    turn: bool = False

    def apply(self, images: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """Change `(B, C, size, size)` images according to `(B, DRAWS)` uniform numbers in [0, 1)."""
        size = images.shape[-1]
        if reach := round(self.shift * size):
            windows = pad(images, (reach,) * 4, "reflect").unfold(2, size, 1).unfold(3, size, 1)
            top, left = (draws[:, :2] * (2 * reach + 1)).long().T
            images = windows[torch.arange(len(images)), :, top, left]
        coins = draws[:, 2:, None, None, None] < 0.5
        if self.flip or self.turn:
            images = torch.where(coins[:, 0], images.flip(-1), images)
        if self.turn:
            images = torch.where(coins[:, 1], images.flip(-2), images)
            images = torch.where(coins[:, 2], images.mT, images)
        return images
