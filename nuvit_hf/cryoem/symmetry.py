"""Which symmetry a molecule has: the turns of its map that predict the images as well as the map itself does."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from nuvit_hf.cryoem.backprojection import HalfMaps, filter_shells, wiener_gains
from nuvit_hf.cryoem.masks import sphere
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.projection import Projector
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError
from nuvit_hf.train.rows import sample_rows

_PARTICLES, _BOX = 1200, 32
_REFUSED, _SUGGESTED, _SURE = 0.2, 0.08, 4.0  # shares of the signal that a turn may cost, and standard errors
_TRIED_MEMBERS, _HIGHEST_SUGGESTED_FOLD = 6, 17
_GENERAL_TURNS = Rotation.random(3, rng=np.random.default_rng(0)).as_matrix()


class SymmetryCheck:
    """Predicts each half of a sample of the particles from turned copies of the other half's map."""

    def __init__(self, stream: ParticleStream) -> None:
        rows, size = sample_rows(stream.rows, _PARTICLES), min(_BOX, stream.particles.common_box_size)
        batch, halves = (
            stream.batch(rows, size),
            np.unique(stream.particles.independent_units[rows], return_inverse=True)[1] % 2,
        )
        sums = HalfMaps(size, 2 * size, stream.device)
        sums.add(batch, halves)
        maps = sums.maps()[:, 0] * sphere(size, stream.device)
        maps = filter_shells(maps, wiener_gains(maps))
        self.parts = [
            (Projector(maps[1 - half, None], 2 * size), batch.select(torch.from_numpy(np.flatnonzero(halves == half))))
            for half in (0, 1)
        ]
        self.unturned = self._matches(np.eye(3))
        self.signal = max(float(np.mean([self.unturned - self._matches(x) for x in _GENERAL_TURNS])), 1e-12)

    def _matches(self, turn: NDArray[np.floating]) -> NDArray[np.floating]:
        turned = [x._replace(rotations=x.rotations @ torch.tensor(turn).to(x.rotations)) for _, x in self.parts]
        products = (projector(x)[..., 0] * x.spectra for (projector, _), x in zip(self.parts, turned, strict=True))
        return torch.cat([x.sum((1, 2)) for x in products]).numpy(force=True)

    def cost(self, turn: NDArray[np.floating]) -> tuple[float, float]:
        """Return the share of the view-dependent signal that a `(3, 3)` turn loses, and its standard error."""
        losses = (self.unturned - self._matches(turn)) / self.signal
        return float(losses.mean()), float(losses.std() / math.sqrt(len(losses) / 2))

    def lacks(self, group: PointGroup) -> bool:
        """Tell whether the molecule surely lacks the symmetry."""
        return any(cost > max(_REFUSED, _SURE * error) for cost, error in map(self.cost, _some_members(group)))

    def suggestion(self) -> PointGroup | None:
        """Return the largest group that the molecule plainly has, in RELION's axes, if any."""

        def has(name: str) -> bool:
            costs = map(self.cost, _some_members(PointGroup.named(name)))
            return all(cost < _SUGGESTED + error and error < _SUGGESTED for cost, error in costs)

        def shows_its_steps(fold: int) -> bool:  # a smooth cylinder would pass for any fold
            cost, error = self.cost(Rotation.from_rotvec([0, 0, math.pi / fold]).as_matrix())
            return cost > max(_SUGGESTED, _SURE * error)

        fold = next((n for n in range(_HIGHEST_SUGGESTED_FOLD, 1, -1) if has(f"C{n}") and shows_its_steps(n)), 1)
        larger = {2: ["I", "I1"], 3: ["T"], 4: ["O"], 5: ["I3", "I4"]}.get(fold, [])
        names = [*larger, f"D{fold}", f"D{fold}Y", f"C{fold}"] if fold > 1 else []
        return next((PointGroup.named(name) for name in names if has(name)), None)


def _some_members(group: PointGroup) -> NDArray[np.float64]:
    """Return the generators, which come first, and a few of the other turns."""
    others = np.random.default_rng(0).permutation(group.rotations[4:])
    return np.concatenate([group.rotations[1:4], others])[:_TRIED_MEMBERS]


def require_symmetry(stream: ParticleStream, group: PointGroup, override: str) -> None:
    """Refuse a group that the particles' map lacks."""
    if len(group) > 1 and (check := SymmetryCheck(stream)).lacks(group):
        seen = check.suggestion()
        raise InputError(
            f"The map of {stream.particles.path} does not have {group.name} symmetry in RELION's axes. "
            f"{f'It has {seen.name}: give that' if seen else 'Leave out --symmetry'}, or refine against a map that is "
            f"aligned to the axes. To go on regardless, {override}."
        )
