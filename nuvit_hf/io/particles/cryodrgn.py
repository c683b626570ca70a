"""cryoDRGN's files: bare stacks and lists of them, and the pickles that give any particles their poses and CTFs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import first_bytes, read_text
from nuvit_hf.io.particles.columns import Columns, row_error
from nuvit_hf.io.particles.stacks import Stacks, number_stacks
from nuvit_hf.io.particles.table import Origin, Particles
from nuvit_hf.io.pickles import read_arrays

STACK_SUFFIXES, LIST_SUFFIX = (".mrcs", ".mrc"), ".txt"
CTF_COLUMNS = (
    "box_size",
    "pixel_size",
    "defocus_u",
    "defocus_v",
    "defocus_angle",
    "voltage",
    "spherical_aberration",
    "amplitude_contrast",
    "phase_shift",
)
FIXES = {
    "poses": "Give cryoDRGN's pose pickle with --poses, or use the refinement's .star or .cs file.",
    "ctf": "Give cryoDRGN's CTF pickle with --ctf, or use the refinement's .star or .cs file.",
    "pixel_size": "Give cryoDRGN's CTF pickle with --ctf, or set the pixel size in the stack's header.",
}


def is_stack_list(path: Path) -> bool:
    """Tell a text file that names a stack on each line from other text, by its first line."""
    if path.suffix.lower() != LIST_SUFFIX:
        return False
    first = first_bytes(path, 4096).replace(b"\0", b"").decode("latin-1").strip().partition("\n")[0]
    return first.strip().lower().endswith(STACK_SUFFIXES) and "\t" not in first


def read_bare_stacks(path: Path, data_dir: Path | None, poses: Path | None, ctf: Path | None) -> Particles:
    """Describe every image of a stack, or of a list's stacks, in order. Pickles may be left to be found beside it."""
    is_list = path.suffix.lower() == LIST_SUFFIX
    names, listed = number_stacks(_listed_stacks(path) if is_list else [path.name])
    stacks = Stacks(path, names, data_dir if is_list else None)
    lengths, box_size = [stacks.layout(stack).length for stack in listed], stacks.layout(0).box_size
    if path.suffix.lower() == ".mrc" and lengths == [box_size] and not (poses or ctf):
        raise InputError(
            f"{path} is a cube of {box_size}³ voxels, so it looks like a map. If it holds particles, rename it .mrcs."
        )
    source = Origin(Columns(path, {}), stacks, {}, FIXES, sum(lengths))
    particles = Particles.from_file(source, listed.repeat(lengths), np.concatenate([np.arange(n) for n in lengths]))
    poses = poses or _find_beside(path, "--poses", "poses.pkl", "pose.pkl")
    return with_pickles(particles, poses, ctf or _find_beside(path, "--ctf", "ctf.pkl"))


def _listed_stacks(path: Path) -> list[str]:
    names = [line.strip().replace("\\", "/") for line in read_text(path).splitlines() if line.strip()]
    if wrong := next((name for name in names if not name.lower().endswith(STACK_SUFFIXES)), None):
        raise InputError(f"{path} lists '{wrong[:80]}', which is no stack. Name an .mrcs or .mrc file on each line.")
    return names


def with_pickles(particles: Particles, poses: Path | None, ctf: Path | None) -> Particles:
    """Give all the particles of a file the poses and CTFs of any pickles, in place of their own."""
    if not (poses or ctf):
        return particles
    if particles.box_size is None:
        particles.check_stacks()  # says why the first stack could not give it
    box_size, source = np.asarray(particles.box_size), particles.source
    fields: dict[str, Any] = {}
    labels = dict(source.labels)
    if poses:
        rotations, shifts = read_poses(poses)
        _check_length(poses, len(rotations), particles)
        fields |= {"rotations": rotations, "shifts": None if shifts is None else shifts * box_size[:, None]}
        labels |= {field: f"{field} in {poses}" for field in ("rotations", "shifts")}
        source = replace(source, shifts_angstrom=None)
    if ctf:
        parameters = read_ctf(ctf)
        _check_length(ctf, len(parameters["box_size"]), particles)
        parameters["pixel_size"] *= parameters.pop("box_size") / box_size  # the stack may have been downsampled
        fields |= parameters
        labels |= {field: f"{field} in {ctf}" for field in parameters}
    return replace(particles, source=replace(source, labels=labels), **fields)


def read_poses(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `(N, 3, 3)` rotations, and `(N, 2)` shifts (x, y) as a fraction of the box if the pickle has them."""
    rotations, *rest = read_arrays(path)
    if rotations.shape[1:] != (3, 3) or [part.shape for part in rest] not in ([], [(len(rotations), 2)]):
        raise InputError(
            f"{path} holds arrays of shape {', '.join(str(part.shape) for part in [rotations, *rest][:3])}, but poses "
            "are (N, 3, 3) rotations and, optionally, (N, 2) shifts. Check that --poses names the pose pickle."
        )
    with np.errstate(invalid="ignore"):  # `require` reports NaN
        skewed = np.abs(rotations @ rotations.swapaxes(1, 2) - np.eye(3)).max(axis=(1, 2)) > 1e-2
    if skewed.any():
        raise row_error(path, skewed.argmax(), "the matrix is not a rotation. Write the pose pickle again.")
    if rest and (outside := (np.abs(rest[0]) > 1).any(axis=1)).any():
        row = outside.argmax()
        raise row_error(
            path, row, f"the shift {rest[0][row]} is not a fraction of the box. Divide pixels by the box size."
        )
    return rotations, rest[0] if rest else None


def read_ctf(path: Path) -> dict[str, np.ndarray]:
    """Return `(N,)` arrays named and scaled as in `Particles`. Box and pixel size are those before downsampling."""
    table, *rest = read_arrays(path)
    if rest or table.shape[1:] != (len(CTF_COLUMNS),):
        raise InputError(
            f"{path} holds an array of shape {table.shape}, but CTF parameters are one (N, 9) array. "
            "Check that --ctf names the CTF pickle, or write it again with cryoDRGN's parse commands."
        )
    return dict(zip(CTF_COLUMNS, np.ascontiguousarray(table.T), strict=True))


def _find_beside(stack: Path, option: str, *names: str) -> Path | None:
    found = [stack.with_name(name) for name in names if stack.with_name(name).is_file()]
    if len(found) > 1:
        raise InputError(f"{stack} has both {' and '.join(names)} beside it. Choose one with {option}.")
    return found[0] if found else None


def _check_length(pickle_path: Path, rows: int, particles: Particles) -> None:
    if rows != len(particles):
        raise InputError(
            f"{pickle_path} has {rows:,} rows, but {particles.path} holds {len(particles):,} images. "
            "Give the pickles that were made for these particles, and filter all of them alike."
        )
