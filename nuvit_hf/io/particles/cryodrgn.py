"""A bare particle stack, with poses and CTF parameters from cryoDRGN's pickles."""

from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import header_pixel_size, open_mrc
from nuvit_hf.io.particles.columns import Columns, row_error
from nuvit_hf.io.particles.stacks import Stacks
from nuvit_hf.io.particles.table import Origin, Particles
from nuvit_hf.io.pickles import read_arrays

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


def read_bare_stack(path: Path, poses: Path | None, ctf: Path | None) -> Particles:
    """Describe every image of a stack, in order. Pickles that are not given are looked for beside it."""
    stacks = Stacks(path, [path.name], None)
    count, box_size = stacks.layout(0).length, stacks.layout(0).box_size
    if path.suffix.lower() == ".mrc" and count == box_size and not (poses or ctf):
        raise InputError(
            f"{path} is a cube of {box_size}³ voxels, so it looks like a map. If it holds particles, rename it .mrcs."
        )
    fields: dict[str, np.ndarray | None] = {}
    labels: dict[str, str] = {}
    if poses := poses or _find_beside(path, "--poses", "poses.pkl", "pose.pkl"):
        rotations, shifts = read_poses(poses)
        _check_length(poses, len(rotations), path, count)
        fields |= {"rotations": rotations, "shifts": None if shifts is None else shifts * box_size}
        labels |= {field: f"{field} in {poses}" for field in ("rotations", "shifts")}
    if ctf := ctf or _find_beside(path, "--ctf", "ctf.pkl"):
        parameters = read_ctf(ctf)
        _check_length(ctf, len(parameters["box_size"]), path, count)
        parameters["pixel_size"] *= parameters.pop("box_size") / box_size  # the stack may have been downsampled
        fields |= parameters
        labels |= {field: f"{field} in {ctf}" for field in parameters}
    else:
        with open_mrc(path) as mrc:
            pixel_size = header_pixel_size(path, mrc, axes=2)
        if pixel_size not in (None, 1.0):  # many programs write 1 Å when they do not know
            fields["pixel_size"] = np.full(count, pixel_size)
    source = Origin(Columns(path, {}), stacks, labels, FIXES)
    return Particles.from_file(source, np.zeros(count, dtype=int), np.arange(count), **fields)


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


def _check_length(pickle_path: Path, rows: int, stack: Path, count: int) -> None:
    if rows != count:
        raise InputError(
            f"{pickle_path} has {rows:,} rows, but {stack} holds {count:,} images. "
            "Give the pickles that were made for this stack, and filter all of them alike."
        )
