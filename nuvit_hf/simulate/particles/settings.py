"""The options of a particle simulation, with their defaults and limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from nuvit_hf.io.errors import InputError

Preset = Literal["mixture", "hinge", "linker"]

FAB_ARM = "L,H:1-230"
FAB_HINGE = "H:226-232"
FAB_LINKER = "H:232-238"
FAB_STATES = 100

LIMITS = {
    "count": (1, 10_000_000),
    "box_size": (8, 1024),
    "snr": (1e-6, 1e12),
    "seed": (0, 2**63 - 1),
    "pixel_size": (0.1, 1000),
    "b_factor": (0, 10_000),
    "max_shift": (0, 10_000),
    "states": (1, 10_000),
    "swing": (0, 360),
    "noise_colour": (0, 8),
    "noise_box_size": (8, 1024),
    "pose_error": (0, 90),
    "junk": (0, 1),
    "ice": (0, 4),
}
PRESETS_OF_OPTION = {
    "states": ("hinge", "linker"),
    "moving": ("hinge", "linker"),
    "hinge": ("hinge",),
    "swing": ("hinge",),
    "linker": ("linker",),
}


@dataclass(frozen=True, kw_only=True)
class ParticleSettings:
    """What to simulate. `None` leaves a value to the preset and the structures."""

    preset: Preset = "mixture"
    count: int = 10_000
    box_size: int = 64  # pixels
    snr: float = 0.1  # variance of the clean images after the CTF, over that of the noise
    seed: int = 0
    pixel_size: float | None = None  # Å
    b_factor: float | None = None  # Å²
    max_shift: float | None = None  # Å, along each axis
    states: int | None = None
    moving: str | None = None
    hinge: str | None = None
    swing: float | None = None  # degrees
    linker: str | None = None
    noise_colour: float = 0.0  # the exponent with which the noise's power falls with frequency
    noise_box_size: int | None = None  # the box at which `snr` holds, before cropping to `box_size`
    contrast: tuple[float, float] = (1.0, 1.0)  # lowest and highest
    pose_error: float = 0.0  # root mean square, in degrees
    junk: float = 0.0  # share of `count`
    ice: float = 0.0  # how much the ice differs among micrographs
    align: bool = False  # whether the written poses are refined against the mean map
    shares: Sequence[float] | None = None  # of the states

    def __post_init__(self) -> None:
        if self.preset not in get_args(Preset):
            raise InputError(f"--preset is {self.preset!r}. Choose one of {', '.join(get_args(Preset))}.")
        for name, (low, high) in LIMITS.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InputError(f"{_flag(name)} is {value}. Give a value from {low:,} to {high:,}.")
        for name in ("box_size", "noise_box_size"):
            if (getattr(self, name) or 0) % 2:
                raise InputError(f"{_flag(name)} is {getattr(self, name)}. Give an even number of pixels.")
        for name, presets in PRESETS_OF_OPTION.items():
            if getattr(self, name) is not None and self.preset not in presets:
                raise InputError(
                    f"{_flag(name)} does not apply to the {self.preset} preset. "
                    f"Leave it out, or use --preset {' or '.join(presets)}."
                )
        if self.noise_box_size is not None and self.noise_box_size < self.box_size:
            raise InputError(
                f"--noise-box-size is {self.noise_box_size}, which cannot be cropped to {self.box_size}. "
                "Give at least --box-size."
            )
        if self.shares and not all(0 < share < math.inf for share in self.shares):
            raise InputError(f"--share is {list(self.shares)}. Give each state a share above 0.")
        if not 0 < self.contrast[0] <= self.contrast[1] <= 1000:
            raise InputError(
                f"--contrast is {self.contrast}. Give the lowest and the highest, above 0 and up to 1,000."
            )


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
