"""RECOVAR's command line, with its CPU path corrected. Run it with the Python of RECOVAR's environment.

RECOVAR 1.0.5's CPU projector does not scale its coordinates on an oversampled grid, as its CUDA projector does, so
its maps come out twice too large. Scaling the rotations by the oversampling mends that. The frequency cut-off is
applied before the rotation, so it needs no change.
"""

from collections.abc import Callable
from typing import Any

from recovar.command_line import main_commands
from recovar.core import relion_interp


def with_scaled_rotations(function: Callable[..., Any]) -> Callable[..., Any]:
    def scaled(values: Any, rotations: Any, image: tuple[int, ...], volume: tuple[int, ...], **options: Any) -> Any:
        return function(values, rotations * (volume[0] // image[0]), image, volume, **options)

    return scaled


if __name__ == "__main__":
    relion_interp.project = with_scaled_rotations(relion_interp.project)
    relion_interp.backproject = with_scaled_rotations(relion_interp.backproject)
    main_commands()
