"""Read atomic models from PDB and mmCIF files, and select parts of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError, needs_extra

PDB_SUFFIXES = (".pdb", ".ent")
MODEL_SUFFIXES = (*PDB_SUFFIXES, ".cif", ".mmcif")
PDB_COLUMNS = 78  # Older files number their lines where the charge now goes.
MAP_SUFFIXES = (".mrc", ".map")
HEAVIEST_TABULATED = 98  # The scattering factors stop at californium.
SELECTION_TERM = re.compile(r"(?P<chain>\w+)(?::(?P<first>-?\d+)(?:-(?P<last>-?\d+))?)?")


@dataclass(frozen=True)
class Atoms:
    """The heavy atoms of one model. Every array has one row per atom."""

    path: Path
    positions: np.ndarray  # (atoms, 3) x, y, z in Å
    scattering: np.ndarray  # electron scattering factor at zero angle, in Å
    chains: np.ndarray
    residues: np.ndarray  # the author's residue numbers
    names: np.ndarray

    def select(self, selection: str, option: str) -> np.ndarray:
        """Return an `(atoms,)` mask for a selection such as `L,H:1-230`. Errors name `option` as its source."""
        selected = np.zeros(len(self.positions), bool)
        for term in selection.replace(" ", "").split(","):
            match = SELECTION_TERM.fullmatch(term)
            if match is None:
                raise InputError(f"{option} {selection!r} is not a selection. List chains and residues as L,H:1-230.")
            found = self.chains == match["chain"]
            if match["first"]:
                found &= (self.residues >= int(match["first"])) & (
                    self.residues <= int(match["last"] or match["first"])
                )
            if not found.any():
                raise InputError(
                    f"{self.path}: {term!r} in {option} selects no atoms. Its chains are "
                    f"{', '.join(np.unique(self.chains))}. Give {option} for this structure."
                )
            selected |= found
        return selected


def is_map(path: Path) -> bool:
    """Tell a density map from an atomic model by its name."""
    return _suffix(path) in MAP_SUFFIXES


def find_structures(paths: Sequence[Path]) -> list[Path]:
    """List the named files in the order given, with each folder replaced by its structures in order of name."""
    suffixes = MODEL_SUFFIXES + MAP_SUFFIXES
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name a PDB, mmCIF or MRC file, or a folder of them.")
        candidates = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
        found = [file for file in candidates if _suffix(file) in suffixes]
        if not found:
            raise InputError(
                f"{path} is not a structure or a folder of them. Names must end in {', '.join(suffixes)}. "
                "Atomic models may be gzipped."
            )
        files += found
    return files


def read_atoms(path: Path) -> Atoms:
    """Read the first model of a file, without its waters, hydrogens and alternative conformations."""
    with needs_extra("cryoem"):
        import gemmi

    try:
        if _suffix(path) in PDB_SUFFIXES:
            structure = gemmi.read_pdb(str(path), max_line_length=PDB_COLUMNS)
        else:
            structure = gemmi.read_structure(str(path))
        structure.remove_waters()
        structure.remove_hydrogens()
        structure.remove_alternative_conformations()
        rows = [
            (atom.pos.tolist(), atom.element.atomic_number, chain.name, residue.seqid.num, atom.name)
            for model in list(structure)[:1]
            for chain in model
            for residue in chain
            for atom in residue
        ]
    except (OSError, RuntimeError, ValueError, IndexError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} cannot be read as PDB or mmCIF ({cause}). Download or export it again.") from error
    if not rows:
        raise InputError(f"{path} holds no atoms other than water and hydrogen. Name a file with an atomic model.")
    positions, atomic_numbers, chains, residues, names = (np.array(column) for column in zip(*rows, strict=True))
    if not np.isfinite(positions).all():
        raise InputError(f"{path} has atoms whose coordinates are not numbers. Remove them, or export it again.")
    elements, element_of_atom = np.unique(atomic_numbers.clip(max=HEAVIEST_TABULATED), return_inverse=True)
    scattering = np.array([gemmi.Element(int(number)).c4322.calculate_sf(0) for number in elements])
    return Atoms(path, positions, scattering[element_of_atom], chains, residues, names)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix
