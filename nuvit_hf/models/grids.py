"""Where the spectrum is sampled. Frequencies are (ky, kx) in radians per pixel; Nyquist is π."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray


class Grid(NamedTuple):
    """A sampling grid for square images. Hashable, so that it keys the tables derived from it.

    On a Cartesian grid, `num_shells` counts rows and `num_angles` columns. With `in_disc`, the image fades out towards
    the circle that its square encloses, and the phases' origin is that circle's centre, so that no direction is marked.
    """

    kind: str
    num_shells: int
    num_angles: int
    max_frequency: float
    full_turn: bool
    image_size: int
    in_disc: bool = False

    def points(self) -> NDArray[np.float64]:
        """Return the `(num_shells, num_angles, 2)` frequencies."""
        if self.kind == "cartesian":
            axes = [(np.arange(n) - n // 2) * 2 / n for n in (self.num_shells, self.num_angles)]
            return np.stack(np.meshgrid(*axes, indexing="ij"), -1) * math.pi * self.max_frequency
        radius = (np.arange(self.num_shells) + 0.5) / self.num_shells * math.pi * self.max_frequency
        angle = (np.arange(self.num_angles) + 0.5) / self.num_angles * self.span - math.pi / 2
        return radius[:, None, None] * np.stack([np.sin(angle), np.cos(angle)], -1)

    def areas(self) -> NDArray[np.float64]:
        """Return the `(num_shells, num_angles)` areas that the points stand for, in (radians per pixel)²."""
        reach, count = math.pi * self.max_frequency, self.num_shells * self.num_angles
        if self.kind == "cartesian":
            return np.full((self.num_shells, self.num_angles), (2 * reach) ** 2 / count)
        return np.linalg.norm(self.points(), axis=-1) * reach * self.span / count

    @property
    def span(self) -> float:
        """The angle that the grid covers, in radians."""
        return 2 * math.pi if self.full_turn or self.kind == "cartesian" else math.pi

    def descriptor(self) -> list[int]:
        """Return what a processor and a model must agree on: all but the resolution.

        The entries are integers because pipelines cast floating-point inputs to the model's dtype.
        """
        layout = 2 if self.in_disc else int(self.kind == "cartesian")
        return [layout, round(self.max_frequency * 1e6), int(self.full_turn), self.image_size]


def describe_descriptor(descriptor: list[int]) -> str:
    """Put a `Grid.descriptor` into words."""
    layout, band, full_turn, image_size = descriptor
    kind = ("polar", "cartesian", "polar (for spoke tokens)")[layout]
    return f"grid_kind={kind}, max_frequency={band / 1e6:g}, full_turn={bool(full_turn)}, image_size={image_size}"


def check_grid(num_shells: int, num_angles: int, max_frequency: float) -> None:
    """Refuse a grid that is empty or reaches past Nyquist."""
    if not 0 < max_frequency <= 1:
        raise ValueError(
            f"max_frequency is {max_frequency}, but it is a fraction of Nyquist and frequencies past Nyquist "
            "wrap round. Choose a value above 0 and at most 1."
        )
    if min(num_shells, num_angles) < 1:
        raise ValueError(f"num_shells is {num_shells} and num_angles is {num_angles}, but both must be at least 1.")


def polar_grid(
    num_shells: int = 128, num_angles: int = 128, max_frequency: float = 1.0, full_turn: bool = False
) -> torch.Tensor:
    """Return the centres of equal steps in radius and angle.

    Args:
        num_shells: Steps from the origin to `max_frequency`.
        num_angles: Steps in angle, starting from the -ky axis and passing through +kx.
        max_frequency: The outer edge, as a fraction of Nyquist.
        full_turn: Cover the whole disc, as complex images need. Half of it determines a real image's spectrum.
    Returns:
        `(num_shells, num_angles, 2)` float32 frequencies (ky, kx) in radians per pixel.
    """
    check_grid(num_shells, num_angles, max_frequency)
    return torch.from_numpy(Grid("polar", num_shells, num_angles, max_frequency, full_turn, 0).points()).float()
