"""`nuvit simulate particles`: from structure files to a RELION project with its ground truth."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import SCRATCH_PREFIX, free_disk, refuse_existing
from nuvit_hf.simulate.particles.alignment import aligned
from nuvit_hf.simulate.particles.presets import prepare_specimen
from nuvit_hf.simulate.particles.project import STAR_NAME, RelionProject
from nuvit_hf.simulate.particles.settings import ParticleSettings, Preset
from nuvit_hf.simulate.particles.structures import find_structures
from nuvit_hf.simulate.particles.survey import survey_specimen
from nuvit_hf.simulate.particles.table import Junk, draw_table
from nuvit_hf.simulate.particles.writing import (
    PROGRESS_NAME,
    finished_batches,
    mean_volume,
    save_progress,
    write_pixels,
    write_star,
    write_true_map,
    write_truth,
)

logger = logging.getLogger(__name__)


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
    finished = finished_batches(scratch, request)
    if not finished:
        _check_disk(out, count * box_size**2 + (len(specimen.states.molecules) + 1) * box_size**3)
    survey = survey_specimen(specimen, settings)
    table = draw_table(specimen, settings)
    if not finished:
        save_progress(scratch, request, 0)
        project.create_stacks()
    for done in write_pixels(project, specimen, table, settings, survey.scale, finished):
        save_progress(scratch, request, done)

    if settings.align:
        table = aligned(project, table, mean_volume(project, table))
    write_star(project, table, with_micrographs=settings.ice > 0)
    write_truth(scratch / "truth" / "particles.npz", specimen, table)
    write_true_map(project, "mask.mrc", survey.mask)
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


def _check_disk(out: Path, values: int) -> None:
    free = free_disk(out.resolve().parent)
    if (needed := values * np.float32().nbytes) > free:
        raise InputError(
            f"{out} needs {needed / 1e9:,.1f} GB, but its disk has {free / 1e9:,.1f} GB free. "
            "Choose another --out, or a smaller --count or --box-size."
        )
