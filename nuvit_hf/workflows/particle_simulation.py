"""`nuvit simulate particles`: from structure files to a RELION project with its ground truth."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from nuvit_hf.io.atomic import SCRATCH_PREFIX, atomic_path, refuse_existing
from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.maps import write_map
from nuvit_hf.io.relion_project import STAR_NAME, RelionProject, pose_columns
from nuvit_hf.io.structures import find_structures
from nuvit_hf.simulate.conformations import Molecule
from nuvit_hf.simulate.density import sample_volume
from nuvit_hf.simulate.microscope import AMPLITUDE_CONTRAST, SPHERICAL_ABERRATION_MM, VOLTAGE_KV, Microscope
from nuvit_hf.simulate.particle_presets import Specimen, prepare_specimen
from nuvit_hf.simulate.particle_settings import ParticleSettings, Preset
from nuvit_hf.simulate.particle_survey import survey_specimen
from nuvit_hf.simulate.particle_table import Junk, ParticleTable, draw_table

logger = logging.getLogger(__name__)

PROGRESS_NAME = "progress.json"


def simulate_particles(
    structures: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    preset: Preset = ParticleSettings.preset,
    count: int = ParticleSettings.count,
    box_size: int = ParticleSettings.box_size,
    snr: float = ParticleSettings.snr,
    seed: int = ParticleSettings.seed,
    junk_structure: str | Path | None = None,
    **options: Any,
) -> Path:
    """Simulate particle images, and write them to the new folder `out`. The same call resumes a stopped run.

    Args:
        structures: PDB, mmCIF or MRC files, or folders of them.
        junk_structure: The other protein among the junk. Without it, junk is empty boxes and wrong poses.
        options: The other fields of `ParticleSettings`.
    Returns:
        The path of the STAR file.
    """
    settings = ParticleSettings(preset=preset, count=count, box_size=box_size, snr=snr, seed=seed, **options)
    out = Path(out)
    refuse_existing(out)
    with needs_extra("cryoem"):
        import starfile  # noqa: F401  It is used last, and its absence should not cost the whole run.
    named = [structures] if isinstance(structures, str | Path) else structures
    files = find_structures([Path(path) for path in named])
    junk_file = Path(junk_structure) if junk_structure else None
    if junk_file and find_structures([junk_file]) != [junk_file]:
        raise InputError(f"{junk_file} is a folder. Name one file as --junk-structure.")
    specimen = prepare_specimen(files, junk_file, settings)
    if settings.junk and not junk_file:
        logger.warning("Without --junk-structure, the junk is half empty boxes and half wrong poses.")

    request = {
        "settings": asdict(settings),
        "structures": [_describe(file) for file in files],
        "junk_structure": _describe(junk_file) if junk_file else None,
    }
    scratch = out.resolve().with_name(SCRATCH_PREFIX + out.resolve().name)
    project = RelionProject(scratch, count, box_size, specimen.field_of_view / box_size)
    finished = _finished_batches(scratch, request)
    if not finished:
        _check_disk(out, count * box_size**2 + (len(specimen.states.molecules) + 1) * box_size**3)
    survey = survey_specimen(specimen, settings)
    table = draw_table(specimen, settings)
    if not finished:
        _save_progress(scratch, request, 0)
        project.create_stacks()
    for done in _write_pixels(project, specimen, table, settings, survey.scale, finished):
        _save_progress(scratch, request, done)

    _write_star(project, table)
    _write_truth(scratch / "truth" / "particles.npz", specimen, table)
    _write_true_map(project, "mask.mrc", survey.mask)
    record = {
        "simulated": True,
        "description": "Simulated particles from `nuvit simulate particles`. They are not experimental data.",
        "classes": len(specimen.states.molecules),
        "pixel_size": project.pixel_size,
        "max_shift": specimen.max_shift,
        "b_factor": specimen.b_factor,
        "stack_snr": survey.snr,
        "junk_kinds": [kind.name.lower() for kind in Junk],
        **request,
    }
    (scratch / "simulation.json").write_text(json.dumps(record, indent=2) + "\n")
    refuse_existing(out)
    scratch.replace(out.resolve())
    (out / PROGRESS_NAME).unlink()
    return out / STAR_NAME


def _describe(file: Path) -> dict[str, str]:
    with file.open("rb") as stream:
        return {"name": file.name, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def _finished_batches(scratch: Path, request: dict[str, Any]) -> int:
    if not (scratch / PROGRESS_NAME).exists():
        return 0
    progress = json.loads((scratch / PROGRESS_NAME).read_text())
    if progress["request"] != json.loads(json.dumps(request)):
        raise InputError(
            f"{scratch} holds an unfinished simulation with other structures or options. "
            "Repeat its command to finish it, or remove that folder."
        )
    return int(progress["batches"])


def _save_progress(scratch: Path, request: dict[str, Any], batches: int) -> None:
    with atomic_path(scratch / PROGRESS_NAME) as staged:
        staged.write_text(json.dumps({"batches": batches, "request": request}))


def _check_disk(out: Path, values: int) -> None:
    free = shutil.disk_usage(next(folder for folder in out.resolve().parents if folder.exists())).free
    if (needed := values * np.float32().nbytes) > free:
        raise InputError(
            f"{out} needs {needed / 1e9:,.1f} GB, but its disk has {free / 1e9:,.1f} GB free. "
            "Choose another --out, or a smaller --count or --box-size."
        )


def _write_pixels(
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
                _write_true_map(project, volume_name, volume_of(make))
            if len(rows):
                rng = np.random.default_rng(np.random.SeedSequence(settings.seed, spawn_key=(index,)))
                images = microscope.noise(len(rows), rng)
                if make:
                    images += microscope.clean_images(volume_of(make), table.exposures[rows])
                project.write_images(rows, images)
            bar.update(len(rows))
            yield index + 1


def _write_true_map(project: RelionProject, name: str, volume: np.ndarray) -> None:
    path = project.folder / "truth" / name
    path.unlink(missing_ok=True)  # A stopped run may have got this far.
    write_map(path, volume, project.pixel_size)


def _write_star(project: RelionProject, table: ParticleTable) -> None:
    optics = {
        "rlnVoltage": VOLTAGE_KV,
        "rlnSphericalAberration": SPHERICAL_ABERRATION_MM,
        "rlnAmplitudeContrast": AMPLITUDE_CONTRAST,
    }
    columns = {
        **pose_columns(table.reported_rotations, table.exposures.shifts_angstrom),
        **dict(zip(("rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle"), table.exposures.defocus.T, strict=True)),
        "rlnPhaseShift": np.zeros(project.count),
        "rlnClassNumber": table.class_number,
        "rlnRandomSubset": table.half_set,
    }
    project.write_star(optics, columns)


def _write_truth(path: Path, specimen: Specimen, table: ParticleTable) -> None:
    arrays: dict[str, Any] = {
        "rotations": table.exposures.rotations.astype(np.float32),
        "contrast": table.exposures.contrast.astype(np.float32),
        "junk_kind": table.junk_kind,
        "class_number": table.class_number,
    }
    for name, values in specimen.states.coordinates.items():
        arrays[name] = values[table.state]
        arrays[name][table.junk_kind != Junk.NONE] = np.nan
    np.savez(path, **arrays)
