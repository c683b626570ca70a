"""Point groups, in RELION's axes."""

import math
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nuvit_hf.io import InputError, Particles
from nuvit_hf.io.particles.rotations import from_rotation_vectors

HIGHEST_FOLD = 120
_GOLDEN = (1 + math.sqrt(5)) / 2
_X, _Y, _Z = np.eye(3)
Generators = list[tuple[int, ArrayLike]]  # each one's fold and axis
_I2: Generators = [(2, _Z), (5, (1, 0, _GOLDEN)), (3, (0, 1, _GOLDEN**2))]
_POLYHEDRA: dict[str, Generators] = {
    "T": [(3, _Z), (2, (0, math.sqrt(2), 1))],
    "O": [(4, _Z), (3, (1, 1, 1))],
    "I": _I2,
    "I1": [(2, _X), (5, (_GOLDEN, 0, -1)), (3, (_GOLDEN**2, 1, 0))],
    "I2": _I2,
    "I3": [(5, _Z), (2, (-1, 0, _GOLDEN))],
    "I4": [(5, _Z), (2, (1, 0, _GOLDEN))],
}


@dataclass(frozen=True)
class PointGroup:
    """A name such as D2, and the `(G, 3, 3)` rotations, the identity first."""

    name: str
    rotations: NDArray[np.float64]

    @classmethod
    def named(cls, name: str | None) -> "PointGroup":
        """Return the group of a name in any letter case. None is C1."""
        clean = (name or "C1").strip().upper()
        match = re.fullmatch(r"C(\d{1,3})|D(\d{1,3})(Y?)", clean)
        if match and 0 < (fold := int(match[1] or match[2])) <= HIGHEST_FOLD:
            generators: Generators = [(fold, _Z), (2, _Y if match[3] else _X)] if match[2] else [(fold, _Z)]
        elif (generators := _POLYHEDRA.get(clean, [])) == []:
            raise InputError(
                f"--symmetry {name} is not a point group. Give Cn or Dn with n up to {HIGHEST_FOLD}, T, O, I, or I1 to "
                "I4, in RELION's axes. DnY has a twofold axis along y."
            )
        steps = from_rotation_vectors(
            np.array([2 * math.pi / n * np.divide(x, np.linalg.norm(x)) for n, x in generators])
        )
        members = [np.eye(3)]
        for member in members:  # which grows until it is closed
            for product in (step @ member for step in steps):
                if np.abs(np.array(members) - product).max((1, 2)).min() > 1e-6:
                    members.append(product)
        return cls(clean, np.array(members))

    def __len__(self) -> int:
        return len(self.rotations)

    def expand(self, particles: Particles) -> Particles:
        """Repeat each particle in a run of rows, once for each of its equivalent poses."""
        if len(self) == 1:
            return particles
        expanded = particles.subset(np.repeat(np.arange(len(particles)), len(self)))
        expanded.rotations = (np.asarray(particles.rotations)[:, None] @ self.rotations).reshape(-1, 3, 3)
        return expanded
