"""Turn structure files and a preset into states, and fill in the settings that depend on them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import read_map
from nuvit_hf.simulate.particles.conformations import Molecule, States, Voxels, centred, hinge_states, linker_states
from nuvit_hf.simulate.particles.settings import FAB_ARM, FAB_HINGE, FAB_LINKER, FAB_STATES, LIMITS, ParticleSettings
from nuvit_hf.simulate.particles.structures import Atoms, is_map, read_atoms

FAB_FIELD_OF_VIEW = 384.0  # Å
ATOM_B_FACTOR = 200.0  # Å²
SHIFT_SHARE = 20 / 256  # of the field of view, as in CryoBench
SOLVENT_MARGIN = 10.0  # Å


@dataclass(frozen=True)
class Specimen:
    """The molecules to image, and the frame that holds them."""

    states: States
    other_protein: Callable[[], Molecule] | None
    field_of_view: float  # Å
    max_shift: float  # Å
    b_factor: float  # Å²


def prepare_specimen(files: Sequence[Path], junk_file: Path | None, settings: ParticleSettings) -> Specimen:
    """Read the structures, and refuse those that do not suit the preset or the box."""
    _check_files(files, junk_file, settings)
    states = _states(files, settings)
    other_protein = _rigid(junk_file) if junk_file else None
    field_of_view = settings.box_size * settings.pixel_size if settings.pixel_size else _field_of_view(states, settings)
    max_shift = field_of_view * SHIFT_SHARE if settings.max_shift is None else settings.max_shift
    if not is_map(files[0]):
        for make in filter(None, [*states.molecules, other_protein]):
            _check_fit(make(), field_of_view, max_shift)
    default_b_factor = 0.0 if is_map(files[0]) else ATOM_B_FACTOR
    b_factor = default_b_factor if settings.b_factor is None else settings.b_factor
    return Specimen(states, other_protein, field_of_view, max_shift, b_factor)


def _check_files(files: Sequence[Path], junk_file: Path | None, settings: ParticleSettings) -> None:
    fewest, most = LIMITS["states"]
    if not fewest <= len(files) <= most:
        raise InputError(f"{len(files):,} structures were given. Name from {fewest} to {most:,}.")
    if settings.preset != "mixture" and (len(files) > 1 or is_map(files[0])):
        raise InputError(
            f"{files[-1]}: the {settings.preset} preset moves the atoms of one PDB or mmCIF file. "
            "Name one such file, or use --preset mixture."
        )
    if junk_file and not settings.junk:
        raise InputError(f"{junk_file} would not be used, because --junk is 0. Give a share such as --junk 0.1.")
    for file in filter(None, [*files, junk_file]):
        if is_map(file) != is_map(files[0]):
            raise InputError(
                f"{files[0]} and {file} are a map and an atomic model, which have no common density scale. "
                "Give only maps or only models."
            )


def _states(files: Sequence[Path], settings: ParticleSettings) -> States:
    if settings.preset == "mixture":
        return States([_rigid(file) for file in files], {})
    atoms, moving, count = centred(read_atoms(files[0])), settings.moving or FAB_ARM, settings.states or FAB_STATES
    if settings.preset == "linker":
        return linker_states(atoms, moving, settings.linker or FAB_LINKER, count)
    swing = 360.0 if settings.swing is None else settings.swing
    return hinge_states(atoms, moving, settings.hinge or FAB_HINGE, count, swing)


def _rigid(file: Path) -> Callable[[], Molecule]:
    """Parse a model once. A map is large and quick to read, so it is read whenever it is needed."""
    return partial(_read_density, file) if is_map(file) else partial(centred, read_atoms(file))


def _read_density(file: Path) -> Molecule:
    density, pixel_size = read_map(file, cube=True)
    if pixel_size is None:
        raise InputError(f"{file} has no pixel size in its header. Set its voxel size, and try again.")
    if density.max() <= 0:
        raise InputError(f"{file} has no positive density. Give a map in which the molecule is light on dark.")
    return Voxels(density, pixel_size)


def _field_of_view(states: States, settings: ParticleSettings) -> float:
    """Return a width in Å that holds every state at every shift."""
    widths = [0.0 if settings.preset == "mixture" else FAB_FIELD_OF_VIEW]
    for make in states.molecules:
        molecule = make()
        if isinstance(molecule, Atoms):
            diameter = 2 * (_radius(molecule) + SOLVENT_MARGIN)
            width = max(diameter / (1 - 2 * SHIFT_SHARE), diameter + 2 * (settings.max_shift or 0))
            widths.append(8.0 * math.ceil(width / 8))
        else:
            widths.append(len(molecule.density) * molecule.pixel_size)
    return max(widths)


def _check_fit(molecule: Molecule, field_of_view: float, max_shift: float) -> None:
    if isinstance(molecule, Atoms) and (needed := 2 * (_radius(molecule) + max_shift)) > field_of_view:
        raise InputError(
            f"{molecule.path} needs a box {needed:.0f} Å wide with its shifts, but the box is {field_of_view:.0f} Å. "
            "Give a larger --pixel-size or --box-size, or a smaller --max-shift."
        )


def _radius(atoms: Atoms) -> float:
    return float(np.linalg.norm(atoms.positions, axis=1).max())
