"""cryoSPARC `.cs` particle files and their passthrough files."""

import warnings
from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.columns import Columns, match_rows, row_error
from nuvit_hf.io.particles.cs_classes import add_best_class
from nuvit_hf.io.particles.cs_records import read_records
from nuvit_hf.io.particles.rotations import from_rotation_vectors
from nuvit_hf.io.particles.stacks import Stacks, number_stacks
from nuvit_hf.io.particles.table import Origin, Particles

PLAIN_COLUMNS = {
    "defocus_u": "ctf/df1_A",
    "defocus_v": "ctf/df2_A",
    "voltage": "ctf/accel_kv",
    "spherical_aberration": "ctf/cs_mm",
    "amplitude_contrast": "ctf/amp_contrast",
    "ctf_bfactor": "ctf/bfactor",
    "ctf_scale": "ctf/scale",
    "pixel_size": "blob/psize_A",
}
RADIAN_COLUMNS = {"defocus_angle": "ctf/df_angle_rad", "phase_shift": "ctf/phase_shift_rad"}
LABELS = PLAIN_COLUMNS | RADIAN_COLUMNS | {"rotations": "alignments3D/pose", "shifts": "alignments3D/shift"}
PASSTHROUGH_FIX = "Keep the job's passthrough .cs file beside it (or name it with --passthrough), or export the job."
FIXES = {
    "poses": f"Use the particles of a 3D refinement. {PASSTHROUGH_FIX}",
    "ctf": PASSTHROUGH_FIX,
    "pixel_size": PASSTHROUGH_FIX,
}


def read_cryosparc(path: Path, data_dir: Path | None, passthrough: Path | None) -> Particles:
    """Read the metadata of a `.cs` file, taking the fields that it lacks from its passthrough file."""
    table = _read_table(path)
    if not len(table["uid"]):
        raise InputError(f"{path} lists no particles. Check the job that wrote it.")
    columns = Columns(path, table)
    add_best_class(columns)  # the job's own alignments come before those that it passed through
    if passthrough := passthrough or _find_passthrough(columns):
        _join_passthrough(columns, passthrough)
        add_best_class(columns)
    image_index = columns.integers("blob/idx")
    if image_index is None or "blob/path" not in columns:
        raise InputError(f"{path} names no particle images: it has no blob/path and blob/idx. {PASSTHROUGH_FIX}")
    stack_names, stack_ids = number_stacks(columns["blob/path"])

    fields = {field: columns.numbers(name) for field, name in PLAIN_COLUMNS.items()}
    for field, name in RADIAN_COLUMNS.items():
        radians = columns.numbers(name)
        fields[field] = None if radians is None else np.degrees(radians, out=radians)
    if fields["ctf_scale"] is not None and not fields["ctf_scale"].any():
        fields["ctf_scale"] = None  # cryoSPARC fills the fields that a job does not set with zeros
    poses, shape, sign = (
        columns.numbers("alignments3D/pose"),
        columns.integers("blob/shape"),
        columns.numbers("blob/sign"),
    )
    stacks = Stacks(path, stack_names, data_dir)
    return Particles.from_file(
        Origin(columns, stacks, LABELS, FIXES, len(stack_ids), _shifts_angstrom(columns), passthrough=passthrough),
        stack_ids,
        image_index,
        _originals(columns),
        rotations=None if poses is None else from_rotation_vectors(poses),
        shifts=_shifts(columns, fields["pixel_size"]),
        box_size=None if shape is None else shape[:, 0],
        half_set=columns.integers("alignments3D/split"),
        optics_group=columns.integers("ctf/exp_group_id"),
        sign=None if sign is None else np.where(sign < 0, np.float32(-1), np.float32(1)),
        **fields,
    )


def is_passthrough(path: Path) -> bool:
    return path.suffix.lower() == ".cs" and "passthrough" in path.name.lower()


def own_passthrough(path: Path) -> Path:
    """Name the passthrough file that is written with a subset."""
    return path.with_name(f"{path.stem}_passthrough.cs")


def filter_cs(path: Path, keep: np.ndarray, out: Path) -> None:
    """Copy the records for which the `(N,)` mask `keep` is true, byte for byte."""
    records = read_records(path)
    kept = records.view(f"V{records.itemsize}")[keep].view(records.dtype)  # as bytes: faster, and keeps any padding
    # NumPy warns whenever a table has enough fields to need version 2 of its format.
    with out.open("wb") as file, warnings.catch_warnings(action="ignore", category=UserWarning):
        np.lib.format.write_array(file, kept, allow_pickle=False)


def filter_passthrough(path: Path, uids: np.ndarray, out: Path) -> None:
    """Copy the records that have these `uid`s."""
    filter_cs(path, np.isin(read_records(path)["uid"], uids), out)


def _read_table(path: Path) -> dict[str, np.ndarray]:
    records = read_records(path)
    return {name: records[name] for name in records.dtype.names or ()}


def _find_passthrough(columns: Columns) -> Path | None:
    """Return the smallest passthrough file in the same folder that lists every particle.

    Of equal ones, a subset takes that which was written with it, and another subset's comes last.
    """
    path, uids = columns.path, columns["uid"]
    if is_passthrough(path):
        return None
    needed = not all(name in columns for name in ("blob/path", "ctf/df1_A", "alignments3D/pose"))
    owners = {own_passthrough(file): file for file in path.parent.glob("*.cs")}
    ranks = {}
    for candidate in sorted(filter(is_passthrough, path.parent.glob("[!.]*"))):
        try:
            candidate_uids = _read_table(candidate)["uid"]
        except InputError:
            if needed:
                raise
            continue
        if match_rows(uids, candidate_uids).min() >= 0:
            ranks[candidate] = len(candidate_uids), owners.get(candidate) != path, candidate in owners
    best = [candidate for candidate, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1 and needed:
        raise InputError(
            f"{path} has several passthrough files that fit it: {', '.join(candidate.name for candidate in best)}. "
            "Choose one with --passthrough."
        )
    return best[0] if len(best) == 1 else None


def _join_passthrough(columns: Columns, passthrough: Path) -> None:
    table, uids = _read_table(passthrough), columns["uid"]
    rows = match_rows(uids, table["uid"])
    if rows.min() < 0:
        row = rows.argmin()
        raise row_error(
            columns.path, row, f"uid {uids[row]} is not in {passthrough}. Give the passthrough file of the same job."
        )
    columns.join(table, rows)


def _originals(columns: Columns) -> np.ndarray | None:
    """Return the `(N,)` uids that the particles had before symmetry expansion."""
    if "sym_expand/src_uid" not in columns:
        return None
    return np.where(columns["sym_expand/src_uid"] == 0, columns["uid"], columns["sym_expand/src_uid"])


def _aligned(columns: Columns) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the `(N, 2)` shifts of a refinement, or else of a 2D classification, and their `(N,)` pixel sizes."""
    job = "alignments3D" if "alignments3D/pose" in columns or "alignments3D/shift" in columns else "alignments2D"
    return columns.numbers(f"{job}/shift"), columns.numbers(f"{job}/psize_A")


def _shifts_angstrom(columns: Columns) -> np.ndarray | None:
    """Return the `(N, 2)` shifts in Å, if the file lacks the pixel size that would turn them into pixels."""
    if "blob/psize_A" in columns:
        return None
    shifts, aligned_pixel_size = _aligned(columns)
    return None if shifts is None or aligned_pixel_size is None else shifts * aligned_pixel_size[:, None]


def _shifts(columns: Columns, pixel_size: np.ndarray | None) -> np.ndarray | None:
    """Return `(N, 2)` shifts in the images' pixels. The alignment may have been made at another binning."""
    shifts, aligned_pixel_size = _aligned(columns)
    if shifts is None or aligned_pixel_size is None:
        return shifts
    if pixel_size is None:
        return None
    with np.errstate(divide="ignore", invalid="ignore"):  # `require` reports a pixel size of 0
        return shifts * np.where(aligned_pixel_size == 0, 1, aligned_pixel_size / pixel_size)[:, None]
