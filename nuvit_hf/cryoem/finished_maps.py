"""From particles to the maps that go into a paper: half maps, their resolution, and a sharpened map."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from nuvit_hf.cryoem.backprojection import filter_shells, flatten_outside, fsc_gains, wiener_gains
from nuvit_hf.cryoem.consensus import backproject_halves, backprojection_grid
from nuvit_hf.cryoem.masks import automatic_mask, sphere
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.sharpening import apply_b_factor, flip_hand, guinier_b_factor
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io.maps import write_map
from nuvit_hf.metrics.fsc import HalfMapCurves, corrected_fsc, resolution
from nuvit_hf.train.rows import Rows

_LEAST_SIGNAL = 0.04  # the share of a shell's power that counts as signal, however little the halves agree


def memory_needed(size: int) -> float:
    """Return the gigabytes that `FinishedMaps` of this box take to make."""
    return 0.8 + (60 * size**3 + 30 * backprojection_grid(size) ** 3) / 1e9


class FinishedMaps(NamedTuple):
    """`(2, D, D, D)` half maps and the `(D, D, D)` map of them all, on the images' scale, with the FSC under a mask."""

    halves: torch.Tensor
    density: torch.Tensor
    mask: torch.Tensor
    curves: HalfMapCurves
    width_angstrom: float

    @classmethod
    def of(
        cls, stream: ParticleStream, rows: Rows, size: int, mask: torch.Tensor | None, group: PointGroup | None = None
    ) -> "FinishedMaps":
        """Backproject these rows. The corners of the box, which only some views see, are flattened."""
        sums, ball = backproject_halves(stream, rows, size)[0], sphere(size, stream.device)
        if group:
            sums.symmetrise(torch.tensor(group.rotations).to(ball))
        parts = [flatten_outside(half.maps()[0], ball) for half in sums.halves]
        both, halves = sums.merged(), torch.stack(parts).mul_(stream.map_scale(size))
        del parts
        density = flatten_outside(both.maps(1 / wiener_gains(halves).clamp(min=_LEAST_SIGNAL) - 1)[0], ball)
        del both
        mask = automatic_mask(halves) if mask is None else mask
        curves = corrected_fsc(halves, mask)
        return cls(halves, density.mul_(stream.map_scale(size)), mask, curves, stream.particles.width_angstrom)

    @property
    def resolution_angstrom(self) -> float:
        """Where the corrected FSC falls below 0.143."""
        return resolution(self.curves.corrected, self.width_angstrom)

    def filtered(self) -> torch.Tensor:
        """Return the map weighted by its FSC."""
        return filter_shells(self.density, fsc_gains(self.curves.corrected))

    def sharpened(self, filtered: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Sharpen the `filtered` map. Return it and the B-factor in Å² that was found."""
        b_factor = guinier_b_factor(filtered, self.width_angstrom, self.resolution_angstrom)
        return apply_b_factor(filtered, b_factor, self.width_angstrom / len(filtered)), b_factor

    def write(self, folder: Path, others: Mapping[str, torch.Tensor], flip: bool) -> None:
        """Write the half maps, under names that RELION accepts, and some others."""
        for stem, volume in {"half1": self.halves[0], "half2": self.halves[1], **others}.items():
            values = (flip_hand(volume) if flip else volume).numpy(force=True)
            write_map(folder / f"{stem}.mrc", values, self.width_angstrom / len(volume))
