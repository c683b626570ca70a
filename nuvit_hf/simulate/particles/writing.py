"""Write a simulation's images, STAR file and ground truth, resuming where an earlier attempt stopped."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path
from nuvit_hf.io.maps import read_map, write_map
from nuvit_hf.simulate.particles.conformations import Molecule
from nuvit_hf.simulate.particles.density import sample_volume
from nuvit_hf.simulate.particles.microscope import AMPLITUDE_CONTRAST, SPHERICAL_ABERRATION_MM, VOLTAGE_KV, Microscope
from nuvit_hf.simulate.particles.presets import Specimen
from nuvit_hf.simulate.particles.project import RelionProject, pose_columns
from nuvit_hf.simulate.particles.settings import ParticleSettings
from nuvit_hf.simulate.particles.table import PARTICLES_PER_MICROGRAPH, Junk, ParticleTable

PROGRESS_NAME = "progress.json"


def finished_batches(scratch: Path, request: dict[str, Any]) -> int:
    if not (scratch / PROGRESS_NAME).exists():
        return 0
    progress = json.loads((scratch / PROGRESS_NAME).read_text())
    if progress["request"] != json.loads(json.dumps(request)):
        raise InputError(
            f"{scratch} holds an unfinished simulation with other structures or options. "
            "Repeat its command to finish it, or remove that folder."
        )
    return int(progress["batches"])


def save_progress(scratch: Path, request: dict[str, Any], batches: int) -> None:
    with atomic_path(scratch / PROGRESS_NAME) as staged:
        staged.write_text(json.dumps({"batches": batches, "request": request}))


def write_pixels(
    project: RelionProject,
    specimen: Specimen,
    table: ParticleTable,
    settings: ParticleSettings,
    scale: float,
    finished: int,
) -> Iterator[int]:
    """Write the images and true volumes, skipping `finished` batches. Yield the number of batches done so far.

    A batch shows one molecule, because each NUFFT starts with a 3D FFT of it. Each has its own stream of noise.
    """
    microscope = Microscope(settings.box_size, specimen.field_of_view, settings.noise_colour)
    molecules = specimen.states.molecules
    digits = max(3, len(str(len(molecules))))
    groups: list[tuple[Callable[[], Molecule] | None, np.ndarray, str | None]] = [
        (make, np.flatnonzero(table.state == state), f"volume_{state + 1:0{digits}d}.mrc")
        for state, make in enumerate(molecules)
    ]
    groups.append((specimen.other_protein, np.flatnonzero(table.junk_kind == Junk.OTHER_PROTEIN), None))
    groups.append((None, np.flatnonzero(table.junk_kind == Junk.EMPTY), None))
    batches = [
        (make, rows[start : start + microscope.batch_size], volume_name if start == 0 else None)
        for make, rows, volume_name in groups
        for start in range(0, max(len(rows), 1), microscope.batch_size)
    ]

    @lru_cache(maxsize=1)
    def volume_of(make: Callable[[], Molecule]) -> np.ndarray:
        return scale * sample_volume(make(), settings.box_size, specimen.field_of_view, specimen.b_factor)

    written = sum(len(rows) for _, rows, _ in batches[:finished])
    with tqdm(desc="Imaging", total=settings.count, initial=written, unit="particle", disable=None) as bar:
        for index, (make, rows, volume_name) in enumerate(batches[finished:], finished):
            if volume_name:
                write_true_map(project, volume_name, volume_of(make))
            if len(rows):
                rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(index,)))
                images = microscope.noise(len(rows), rng)
                if make:
                    images += microscope.clean_images(volume_of(make), table.exposures[rows])
                project.write_images(rows, images)
            bar.update(len(rows))
            yield index + 1


def write_true_map(project: RelionProject, name: str, volume: np.ndarray) -> None:
    path = project.folder / "truth" / name
    path.unlink(missing_ok=True)  # A stopped run may have got this far.
    write_map(path, volume, project.pixel_size)


def mean_volume(project: RelionProject, table: ParticleTable) -> np.ndarray:
    """Return the `(D, D, D)` mean of the true volumes that have been written, by their shares of the particles."""
    paths = sorted((project.folder / "truth").glob("volume_*.mrc"))
    counts = np.bincount(table.class_number, minlength=len(paths) + 1)[1:] + 1e-9
    return np.asarray(
        sum(share * read_map(path).density for share, path in zip(counts / counts.sum(), paths, strict=True)),
        np.float32,
    )


def write_star(project: RelionProject, table: ParticleTable, with_micrographs: bool) -> None:
    optics = {
        "rlnVoltage": VOLTAGE_KV,
        "rlnSphericalAberration": SPHERICAL_ABERRATION_MM,
        "rlnAmplitudeContrast": AMPLITUDE_CONTRAST,
    }
    columns = {
        **pose_columns(table.reported_rotations, table.reported_shifts_angstrom),
        **dict(zip(("rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle"), table.exposures.defocus.T, strict=True)),
        "rlnPhaseShift": np.zeros(project.count),
        "rlnClassNumber": table.class_number,
        "rlnRandomSubset": table.half_set,
    }
    if with_micrographs:
        numbers = np.arange(project.count) // PARTICLES_PER_MICROGRAPH + 1
        columns["rlnMicrographName"] = np.strings.mod("micrograph_%05d.mrc", numbers)
    project.write_star(optics, columns)


def write_truth(path: Path, specimen: Specimen, table: ParticleTable) -> None:
    arrays: dict[str, Any] = {
        "rotations": table.exposures.rotations.astype(np.float32),
        "contrast": table.exposures.contrast.astype(np.float32),
        "b_factor": table.exposures.b_factor.astype(np.float32),
        "junk_kind": table.junk_kind,
        "class_number": table.class_number,
    }
    for name, values in specimen.states.coordinates.items():
        arrays[name] = values[table.state]
        arrays[name][table.junk_kind != Junk.NONE] = np.nan
    np.savez(path, **arrays)
