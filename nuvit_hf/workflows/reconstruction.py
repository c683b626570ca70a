"""`nuvit reconstruct`: particles with poses in; their latents and the maps of their states out."""

import hashlib
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from nuvit_hf import workflows
from nuvit_hf.cryoem.image_checksums import ImageChecksums
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.pose_checks import refuse_mix_ups
from nuvit_hf.cryoem.reconstruction.fitting import (
    Problem,
    fit_reconstruction,
)
from nuvit_hf.cryoem.reconstruction.recipe import (
    EXTRA_ROUNDS,
    ReconstructionRecipe,
    reconstruction_defaults,
    reconstruction_needs,
)
from nuvit_hf.cryoem.reconstruction.saved import REPORT, copy_first_report, first_analysis
from nuvit_hf.cryoem.selection import choose_particles
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.cryoem.symmetry import require_symmetry
from nuvit_hf.io import InputError, Particles
from nuvit_hf.io.indices import Indices
from nuvit_hf.io.maps import read_mask
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.io.run_records import Record
from nuvit_hf.models.devices import Device
from nuvit_hf.report.score_notes import describe_recipe
from nuvit_hf.train.examples import content_keys, fingerprint
from nuvit_hf.train.hardware import enough_memory
from nuvit_hf.train.processes import go_on_alone, is_main, on_main, together
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.resources import Needs, release_freed_memory
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.run_folder import begun_recipe, claim
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import held_out

MIN_PARTICLES = 100
MIN_BOX, MAX_BOX = 16, 512
_MIN_HELD_OUT = 10
_CHECKED_PARTICLES, _CHECKED_BOX = 2400, 32
_SMALLER = "Lower maps.box_size or maps.num_changes in a recipe, or extract the particles with a smaller box."

logger = logging.getLogger(__name__)


@enough_memory(_SMALLER)
def reconstruct(
    particles: str | Path,
    out: str | Path,
    recipe: SettingsSource = None,
    *,
    indices: Indices | None = None,
    mask: str | Path | None = None,
    focus_mask: str | Path | None = None,
    symmetry: str | None = None,
    settings: Sequence[str] = (),
    seed: int | None = None,
    analysis: bool = True,
    gradient_accumulation_steps: int | None = None,
    device: Device | None = None,
    **files: Unpack[ParticleFiles],
) -> dict[str, Any]:
    """Reconstruct into the run folder `out`. The same call again resumes it.

    Args:
        indices: The rows of the file to use, from 0, in any form that `io.indices.read_indices` takes.
        mask: An MRC mask around the whole molecule, in place of the automatic one.
        focus_mask: An MRC mask outside which the molecule is held rigid.
        symmetry: A point group, such as "D2". Each particle then gets a latent for each of its equivalent poses.
        analysis: Whether to go on to `analyze` once the run is saved.
        settings, seed, gradient_accumulation_steps: Override the recipe's, as for `train`.
        device: Such as "cpu", "cuda", "cuda:1" or "mps". By default a GPU, if there is one.
        files: The options of `io.read_particles`.
    Returns:
        The results that `run.json` records, among them "variability_found". Under a launcher, only the main process
        gets them.
    """
    out, accumulation = Path(out), {"gradient_accumulation_steps": gradient_accumulation_steps}
    given = read_recipe(recipe, ReconstructionRecipe, settings, seed=seed, training=accumulation)
    group = PointGroup.named(symmetry)
    with together(device) as chosen:
        begun, was_main = begun_recipe(out, "reconstruction", given), is_main()
        found = _open(particles, indices, **files)
        size = min(found.common_box_size, MAX_BOX)
        pixel_size = found.width_angstrom / size
        masks = [None if x is None else torch.from_numpy(read_mask(x, size, pixel_size)) for x in (mask, focus_mask)]
        train, validation = _split(group.expand(found), begun or given)
        checksums = ImageChecksums(found)
        stream = ParticleStream.calibrated(found, np.arange(len(found)), size, chosen).announced()
        resolved = begun or _resolve(given, recipe, stream, group, size, len(train))
        identity = _identity(found, stream, masks) | {"symmetry": group.name if len(group) > 1 else None}
        stream.particles = group.expand(stream.particles)
        with claim(out, identity, given, resolved, chosen) as record:
            checksums.hold_to(out, record)
            if "results" in record:
                logger.info("%s already holds this run, finished.", out)
            else:
                problem, config = Problem(stream, size, train, validation, *masks), resolved.config(recipe)
                needs = reconstruction_needs(len(stream.rows), size, config, resolved.maps, analysis)
                _announce(problem, resolved, needs, out)
                on_main(lambda: needs.require(out, chosen, _SMALLER))
                record = fit_reconstruction(problem, config, resolved, out, record)
            if not was_main:
                return {}
            go_on_alone()
            if analysis:
                _analyze_saved_run(out, stream)
            return record["results"]


def _open(particles: str | Path, indices: Indices | None, **files: Unpack[ParticleFiles]) -> Particles:
    found = choose_particles(particles, indices=indices, **files)
    found.require("poses", "ctf")
    if (count := len(np.unique(found.image_ids))) < MIN_PARTICLES:
        name = found.path if indices is None else f"The selection from {found.path}"
        raise InputError(f"{name} has {count} particles, but a reconstruction needs {MIN_PARTICLES}. Give more.")
    found.check_stacks()
    if (size := found.common_box_size) < MIN_BOX:
        raise InputError(f"{found.path} has a box of {size} pixels, below {MIN_BOX}. Extract it with less binning.")
    return found


def _split(found: Particles, recipe: ReconstructionRecipe) -> tuple[Rows, Rows]:
    held = held_out(found.independent_units, None, recipe.data.validation_fraction, recipe.seed)
    if held.sum() < _MIN_HELD_OUT:
        raise InputError(
            f"Only {held.sum()} particles of {found.path} can be held out, but training needs {_MIN_HELD_OUT}. "
            "Raise data.validation_fraction, or give more particles or filaments."
        )
    return np.flatnonzero(~held), np.flatnonzero(held)


def _resolve(
    given: ReconstructionRecipe,
    origin: SettingsSource,
    stream: ParticleStream,
    group: PointGroup,
    size: int,
    count: int,
) -> ReconstructionRecipe:
    """Complete a new run's recipe for `count` training particles, once their poses have passed the checks."""
    looks_mixed = given.data.check_poses and on_main(lambda: _check_poses(stream, group, size))
    many_species = looks_mixed if given.data.many_species is None else given.data.many_species
    pixel_size = stream.particles.width_angstrom / size
    defaults = reconstruction_defaults(size, pixel_size, count, stream.device, given.model, many_species)
    recipe = given.over(defaults | {"extra_rounds": 0 if "training.epochs" in given.said() else EXTRA_ROUNDS})
    given.refuse_ignored(config := recipe.config(origin), origin)
    if config.image_size > size or config.image_size % 2:
        raise InputError(f"model.image_size is {config.image_size}, but must be even and at most the box, {size}.")
    return recipe


def _check_poses(stream: ParticleStream, group: PointGroup, size: int) -> bool:
    """Stop at wrong poses, shifts, CTFs or symmetry, and tell whether the particles look like many species."""
    check = refuse_mix_ups(stream, _CHECKED_PARTICLES, min(size, _CHECKED_BOX), "set data.check_poses: false")
    require_symmetry(stream, group, "set data.check_poses: false")
    return bool(check and check.many_species)


def _identity(found: Particles, stream: ParticleStream, masks: list[torch.Tensor | None]) -> Record:
    source, rows = ParticleSource(found), stream.rows
    data = fingerprint(content_keys(source, rows), found.independent_units, source.metadata(rows))
    return {
        "task": "reconstruction",
        "data": {"count": len(found), "fingerprint": data},
        "masks": [None if x is None else hashlib.sha256(x.numpy().tobytes()).hexdigest()[:16] for x in masks],
        "phase_flips_corrected": None if stream.particles is found else True,
    }


def _announce(problem: Problem, recipe: ReconstructionRecipe, needs: Needs, out: Path) -> None:
    stream, size, found = problem.stream, problem.box_size, problem.stream.particles
    pixel_size = found.width_angstrom / size
    images = len(np.unique(found.image_ids))
    copies = f" in {len(found):,} poses" if images < len(found) else ""
    logger.info("Data: %s particles%s, box %d at %.3g Å", f"{images:,}", copies, size, pixel_size)
    logger.info("Device: %s. The run needs %s.", stream.device, needs)
    logger.info("%s", describe_recipe(recipe.model_dump(), out / "recipe.yaml"))
    logger.info("The particles are %s.", "light on dark" if stream.stored_light_on_dark else "dark on light")


def _analyze_saved_run(out: Path, stream: ParticleStream) -> None:
    """Make whichever of the first analysis and the copy of its report is missing."""
    if (first_analysis(out) / REPORT).is_file():
        if not (out / REPORT).is_file():
            copy_first_report(out)
        return
    release_freed_memory()
    try:
        workflows.analyze(out, particles=stream, device=stream.device)
    except BaseException:
        logger.warning(
            "The model and latents are saved. To repeat the analysis: nuvit analyze %s --particles %s",
            shlex.quote(str(out)),
            shlex.quote(str(stream.particles.path)),
        )
        raise
