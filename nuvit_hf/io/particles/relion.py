"""RELION 3.0 to 5 particle STAR files."""

from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.particles.columns import Columns, match_rows, row_error
from nuvit_hf.io.particles.rotations import from_euler_angles
from nuvit_hf.io.particles.stacks import Stacks, number_stacks
from nuvit_hf.io.particles.star import Table, read_star
from nuvit_hf.io.particles.table import Origin, Particles

PLAIN_COLUMNS = {
    "defocus_u": "rlnDefocusU",
    "defocus_v": "rlnDefocusV",
    "defocus_angle": "rlnDefocusAngle",
    "voltage": "rlnVoltage",
    "spherical_aberration": "rlnSphericalAberration",
    "amplitude_contrast": "rlnAmplitudeContrast",
    "phase_shift": "rlnPhaseShift",
    "ctf_bfactor": "rlnCtfBfactor",
    "ctf_scale": "rlnCtfScalefactor",
}
LABELS = PLAIN_COLUMNS | {
    "rotations": "rlnAngleRot/rlnAngleTilt/rlnAnglePsi",
    "shifts": "rlnOriginX/rlnOriginY",
    "pixel_size": "rlnImagePixelSize (or rlnDetectorPixelSize and rlnMagnification)",
}
FIXES = {
    "poses": "Use the run_data.star of a 3D refinement or 3D classification, or give cryoDRGN's pickle with --poses.",
    "ctf": "Use a STAR file written after CTF estimation, with its data_optics block, or add the columns.",
    "pixel_size": "Use a STAR file with its data_optics block, or add rlnImagePixelSize in Å.",
}
MAX_TILTS = 200


def read_relion(path: Path, data_dir: Path | None) -> Particles:
    """Read the metadata of a particle STAR file."""
    blocks = read_star(path)
    block = _particle_block(path, blocks)
    columns = _particle_columns(path, blocks, block)
    _refuse_tomography(columns)
    image_index, stack_paths = _split_image_names(columns)
    stack_names, stack_ids = number_stacks(stack_paths)
    stacks = Stacks(path, stack_names, data_dir)

    pixel_size = _pixel_size(columns)
    shifts_angstrom = _shift_pair(columns, "rlnOriginXAngst", "rlnOriginYAngst")
    if shifts_angstrom is None:
        shifts = _shift_pair(columns, "rlnOriginX", "rlnOriginY")
    else:
        with np.errstate(divide="ignore", invalid="ignore"):  # `require` reports a pixel size of 0
            shifts = None if pixel_size is None else shifts_angstrom / pixel_size[:, None]
    angles = columns.vectors("rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi")
    premultiplied = columns.integers("rlnCtfDataAreCtfPremultiplied")
    flipped = columns.integers("rlnCtfDataArePhaseFlipped")
    magnification = columns.vectors("rlnMagMat00", "rlnMagMat01", "rlnMagMat10", "rlnMagMat11")
    random_subset = columns.integers("rlnRandomSubset")
    return Particles.from_file(
        Origin(columns, stacks, LABELS, FIXES, len(stack_ids), shifts_angstrom if shifts is None else None, block),
        stack_ids,
        image_index,
        _originals(columns),
        rotations=None if angles is None else from_euler_angles(angles),
        shifts=shifts,
        pixel_size=pixel_size,
        box_size=columns.integers("rlnImageSize"),
        ctf_premultiplied=None if premultiplied is None else premultiplied != 0,
        ctf_phase_flipped=None if flipped is None else flipped != 0,
        magnification=None if magnification is None else magnification.reshape(-1, 2, 2),
        half_set=None if random_subset is None else random_subset - 1,
        optics_group=columns.integers("rlnOpticsGroup"),
        **{field: columns.numbers(name) for field, name in PLAIN_COLUMNS.items()},
    )


def _particle_block(path: Path, blocks: dict[str, Table]) -> str:
    tables = {name: Columns(path, table) for name, table in blocks.items()}
    with_images = [name for name, table in tables.items() if "rlnImageName" in table]
    if "particles" in with_images:
        with_images = ["particles"]
    if len(with_images) != 1:
        for table in tables.values():
            _refuse_tomography(table)
        raise InputError(
            f"{path} needs exactly one block with the column rlnImageName, and has {len(with_images)} among "
            f"{', '.join(f'data_{name}' for name in blocks)}. Give a particles.star or a refinement's run_data.star."
        )
    return with_images[0]


def _particle_columns(path: Path, blocks: dict[str, Table], block: str) -> Columns:
    """Return the particle block's columns, joined with those of each particle's optics group."""
    columns = Columns(path, blocks[block])
    if not (count := len(columns["rlnImageName"])):
        raise InputError(f"{path} lists no particles. Check the job that wrote it.")
    if not blocks.get("optics"):
        return columns

    groups, known = columns.integers("rlnOpticsGroup"), Columns(path, blocks["optics"]).integers("rlnOpticsGroup")
    if groups is None or known is None:
        if (group_count := len(next(iter(blocks["optics"].values())))) != 1:
            raise InputError(
                f"{path} has {group_count} optics groups, but no rlnOpticsGroup column to say which particle is in "
                "which. Add it to both data_optics and the particles."
            )
        columns.join(blocks["optics"], np.zeros(count, dtype=int))
        return columns
    if len(set(known)) < len(known):
        raise InputError(f"{path} repeats an rlnOpticsGroup number in data_optics. Give each group its own number.")
    optics_rows = match_rows(groups, known)
    if optics_rows.min() < 0:
        row = optics_rows.argmin()
        raise row_error(
            path, row, f"rlnOpticsGroup is {groups[row]}, but data_optics has only {known.tolist()}. Add that group."
        )
    columns.join(blocks["optics"], optics_rows)
    return columns


def _split_image_names(columns: Columns) -> tuple[np.ndarray, list[str]]:
    """Return each `index@path` as its index from 0 and its path."""
    indices, paths = [], []
    for row, name in enumerate(columns["rlnImageName"].tolist()):
        digits, _, stack = str(name).partition("@")
        if not (stack and digits.isdecimal() and 0 < (number := int(digits)) < 2**31):
            raise row_error(
                columns.path,
                row,
                f"rlnImageName is '{name}'. Write it as index@stack, counting from 1, such as 1@particles.mrcs.",
            )
        indices.append(number - 1)
        paths.append(stack)
    return np.array(indices), paths


def _originals(columns: Columns) -> np.ndarray | None:
    """Return the `(N,)` names of the images from which signal was subtracted. A row without one keeps its own."""
    if "rlnImageOriginalName" not in columns:
        return None
    pairs = zip(columns["rlnImageOriginalName"].tolist(), columns["rlnImageName"].tolist(), strict=True)
    return np.array([(original if "@" in str(original) else own).lstrip("0") for original, own in pairs], object)


def _pixel_size(columns: Columns) -> np.ndarray | None:
    if "rlnImagePixelSize" in columns:
        return columns.numbers("rlnImagePixelSize")
    detector = columns.vectors("rlnDetectorPixelSize", "rlnMagnification")
    with np.errstate(divide="ignore", invalid="ignore"):
        return None if detector is None else 1e4 * detector[:, 0] / detector[:, 1]


def _shift_pair(columns: Columns, x: str, y: str) -> np.ndarray | None:
    if (x in columns) != (y in columns):
        raise InputError(f"{columns.path} has only one of {x} and {y}. Restore the other column.")
    return columns.vectors(x, y)


def _refuse_tomography(columns: Columns) -> None:
    dimensions = columns.integers("rlnImageDimensionality")
    if "rlnTomoName" in columns:
        evidence = "it has the column rlnTomoName"
    elif dimensions is not None and (dimensions == 3).any():
        evidence = "rlnImageDimensionality is 3"
    elif _groups_are_tilts(columns):
        evidence = "rows that share a rlnGroupName are tilts of one particle, each with its own dose weighting"
    else:
        return
    raise InputError(
        f"{columns.path} describes a tilt series or subtomograms ({evidence}). "
        "Only single-particle data can be read: give a STAR file with one 2D image per particle."
    )


def _groups_are_tilts(columns: Columns) -> bool:
    """Tell Warp's tilt series, which have no label of their own, from single particles in named groups.

    Both can have a B-factor and scale per row. But tilts never share them within a group, and either come from
    different micrographs or repeat the same doses in every group.
    """
    weights = [name for name in ("rlnCtfBfactor", "rlnCtfScalefactor") if name in columns]
    if "rlnGroupName" not in columns or not weights:
        return False

    def distinct(*names: str) -> int:
        return len(set(zip(*(columns[name].tolist() for name in names), strict=True)))

    count = len(columns["rlnGroupName"])
    if not 2 <= count / distinct("rlnGroupName") <= MAX_TILTS or distinct("rlnGroupName", *weights) < 0.9 * count:
        return False
    own_micrographs = "rlnMicrographName" in columns and distinct("rlnGroupName", "rlnMicrographName") >= 0.9 * count
    return own_micrographs or 1 < distinct(weights[0]) <= count / 2
