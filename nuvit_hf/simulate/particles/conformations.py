"""Move one part of an atomic model: about a hinge, or on a flexible linker."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from nuvit_hf.io.errors import InputError
from nuvit_hf.simulate.particles.structures import Atoms

CONE_HALF_ANGLE = 0.5  # radians between the hinge's axis and the arm
CLASH_DISTANCE = 2.5  # Å
TOLERATED_CLASHES = 10  # atoms, on top of those in the model as it was read
ATTEMPTS_PER_STATE = 1000


@dataclass(frozen=True)
class Voxels:
    """A cubic map whose pixel size is known."""

    density: np.ndarray  # [z, y, x]
    pixel_size: float  # Å


Molecule = Atoms | Voxels


@dataclass(frozen=True)
class States:
    """One molecule per class, each made when asked for, so that they need not all fit in memory."""

    molecules: list[Callable[[], Molecule]]
    coordinates: dict[str, np.ndarray]  # what tells the states apart, each `(states, ...)`


def centred(atoms: Atoms) -> Atoms:
    """Put the mean of the atoms at the origin."""
    return replace(atoms, positions=atoms.positions - atoms.positions.mean(0))


def hinge_states(atoms: Atoms, moving: str, hinge: str, count: int, swing_degrees: float) -> States:
    """Swing the `moving` part of a centred model on a cone whose tip is the mean of the `hinge` atoms."""
    arm = _select_arm(atoms, moving)
    pivot = atoms.positions[atoms.select(hinge, "--hinge")].mean(0)
    along = atoms.positions[arm].mean(0) - pivot
    across = np.cross(along, pivot)
    if np.linalg.norm(across) < 1e-3:
        raise InputError(
            f"{atoms.path}: the centres of the molecule, --moving and --hinge lie on one line, which leaves the "
            "swing's axis undefined. Choose as --hinge a few residues where the moving part joins the rest."
        )
    axis = np.cos(CONE_HALF_ANGLE) * _unit(along) + np.sin(CONE_HALF_ANGLE) * _unit(across)

    def swung(degrees: float) -> Atoms:
        positions = atoms.positions.copy()
        _turn(positions, arm, pivot, axis * np.radians(degrees))
        return replace(atoms, positions=positions)

    angles = np.linspace(0, swing_degrees, count, endpoint=swing_degrees < 360)
    return States([partial(swung, angle) for angle in angles], {"hinge_angle_degrees": angles})


def linker_states(atoms: Atoms, moving: str, linker: str, count: int) -> States:
    """Give the `linker` random backbone dihedrals, and keep those where the `moving` part clears the rest."""
    in_linker = atoms.select(linker, "--linker")
    arm = _select_arm(atoms, moving, without=in_linker)
    bonds = _rotatable_bonds(atoms, in_linker, arm)
    body = KDTree(atoms.positions[~arm & ~in_linker])

    def twisted(turns: np.ndarray) -> Atoms:
        positions = atoms.positions.copy()
        for (near, far, carried), radians in zip(bonds, turns, strict=True):
            _turn(positions, carried, positions[far].copy(), _unit(positions[far] - positions[near]) * radians)
        return replace(atoms, positions=positions)

    def clashes(arm_positions: np.ndarray) -> int:
        return int(np.isfinite(body.query(arm_positions, distance_upper_bound=CLASH_DISTANCE)[0]).sum())

    allowed = clashes(atoms.positions[arm]) + TOLERATED_CLASHES
    rng = np.random.default_rng(0)  # Not the user's seed: every seed shows the same states.
    molecules: list[Callable[[], Molecule]] = []
    centres = []
    for _ in range(count):
        for _ in range(ATTEMPTS_PER_STATE):
            turns = rng.uniform(-np.pi, np.pi, len(bonds))
            arm_positions = twisted(turns).positions[arm]
            if clashes(arm_positions) <= allowed:
                break
        else:
            raise InputError(
                f"{atoms.path}: the moving part ran into the rest in {ATTEMPTS_PER_STATE:,} conformations in a row. "
                "Give a longer or more exposed --linker, and check that --moving holds the whole part."
            )
        molecules.append(partial(twisted, turns))
        centres.append(arm_positions.mean(0))
    return States(molecules, {"arm_centre_angstrom": np.array(centres)})


def _select_arm(atoms: Atoms, moving: str, without: np.ndarray | np.bool_ = np.False_) -> np.ndarray:
    arm = atoms.select(moving, "--moving") & ~without
    if not arm.any() or (arm | without).all():
        raise InputError(
            f"{atoms.path}: --moving {moving} leaves nothing to move, or nothing to stay in place. "
            "Select one part of the molecule."
        )
    return arm


def _rotatable_bonds(atoms: Atoms, in_linker: np.ndarray, arm: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
    """List the φ and ψ bonds from the body to the arm: their two atoms, and a mask of the atoms that they carry."""
    backbone = np.flatnonzero(in_linker & np.isin(atoms.names, ("N", "CA", "C")))
    members = np.flatnonzero(in_linker)
    chain_of_arm = arm & (atoms.chains == atoms.chains[members[0]])
    arm_before, arm_after = np.pad(chain_of_arm, 1)[[members[0], members[-1] + 2]]
    is_one_peptide = np.ptp(members) + 1 == len(members) and "".join(atoms.names[backbone]).replace("NCAC", "") == ""
    if not len(backbone) or not is_one_peptide or arm_before == arm_after:
        raise InputError(
            f"{atoms.path}: --linker is not a peptide with --moving at one of its ends. "
            "Select consecutive amino acids of one chain, between the moving part and the rest."
        )
    outwards = backbone[::-1] if arm_before else backbone
    residue_of_atom = np.searchsorted(backbone[::3], np.arange(len(arm)), side="right") - 1
    rank = len(backbone) // 3 - 1 - residue_of_atom if arm_before else residue_of_atom
    bonds = []
    for index, (near, alpha_carbon, far) in enumerate(outwards.reshape(-1, 3)):
        bonds.append((near, alpha_carbon, arm | in_linker & (rank >= index)))
        bonds.append((alpha_carbon, far, arm | in_linker & (rank > index)))
    return bonds


def _turn(positions: np.ndarray, part: np.ndarray, pivot: np.ndarray, rotation_vector: np.ndarray) -> None:
    positions[part] = (positions[part] - pivot) @ Rotation.from_rotvec(rotation_vector).as_matrix().T + pivot


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
