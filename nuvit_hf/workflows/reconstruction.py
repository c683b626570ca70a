"""`nuvit reconstruct`: particles with poses in; their latents and the maps of their states out."""

import hashlib
import logging
import shlex
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from nuvit_hf import workflows
from nuvit_hf.cryoem.reconstruction.fitting import (
    check_particles,
    fit_reconstruction,
    make_consensus,
)
from nuvit_hf.cryoem.reconstruction.recipe import (
    ReconstructionRecipe,
    reconstruction_cost,
    reconstruction_defaults,
)
from nuvit_hf.cryoem.reconstruction.saved import ANALYSIS
from nuvit_hf.cryoem.selection import choose_particles
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.cryoem.stream import ParticleStream, usable_box_size
from nuvit_hf.io import InputError
from nuvit_hf.io.errors import first_line
from nuvit_hf.io.indices import Indices
from nuvit_hf.io.maps import read_mask
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.hardware import best_device, keep_freed_memory
from nuvit_hf.train.processes import is_main
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, claim, refuse_foreign
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.splits import hold_out

MIN_PARTICLES = 100
MIN_BOX, MAX_BOX = 16, 512
_MIN_HELD_OUT = 10

logger = logging.getLogger(__name__)


def reconstruct(
    particles: str | Path,
    out: str | Path,
    recipe: SettingsSource = None,
    *,
    indices: Indices | None = None,
    mask: str | Path | None = None,
    focus_mask: str | Path | None = None,
    seed: int | None = None,
    analysis: bool = True,
    **files: Unpack[ParticleFiles],
) -> dict[str, Any]:
    """Reconstruct into the run folder `out`. The same call again resumes it.

    Args:
        indices: The rows of the file to use, from 0, in any form that `io.indices.read_indices` takes.
        mask: An MRC mask around the whole molecule, in place of the automatic one.
        focus_mask: An MRC mask outside which the molecule is held rigid.
        analysis: Whether to go on to `analyze` once the run is saved.
        files: The options of `io.read_particles`.
    Returns:
        The results that `run.json` records, among them "variability_found". Under a launcher, only the main process
        gets them.
    """
    out = Path(out)
    refuse_foreign(out)
    given = read_recipe(recipe, ReconstructionRecipe, seed=seed)
    found = choose_particles(particles, indices=indices, **files)
    found.require("poses", "ctf")
    if (count := len(np.unique(found.image_ids))) < MIN_PARTICLES:
        name = found.path if indices is None else f"The selection from {found.path}"
        raise InputError(f"{name} has {count} particles, but a reconstruction needs {MIN_PARTICLES}. Give more.")
    source, size = ParticleSource(found), min(usable_box_size(found), MAX_BOX)
    if size < MIN_BOX:
        raise InputError(f"{found.path} has a box of {size} pixels, below {MIN_BOX}. Extract it with less binning.")
    pixel_size = (found.field_of_view_angstrom or np.nan) / size
    masks = [None if x is None else torch.from_numpy(read_mask(x, size, pixel_size)) for x in (mask, focus_mask)]

    everything = Examples(source, np.arange(len(found)), np.zeros(len(found), np.int64), ("",), found.independent_units)
    kept, held = hold_out(everything, given.data.validation_fraction, given.seed)
    if len(held) < _MIN_HELD_OUT:
        raise InputError(
            f"Only {len(held)} particles of {found.path} can be held out, but the test needs {_MIN_HELD_OUT}. "
            "Raise data.validation_fraction, or give more particles or filaments."
        )
    keep_freed_memory()
    stream = ParticleStream.calibrated(found, everything.rows, size)
    many_species = check_particles(stream, size, given.data)
    resolved = given.over(
        reconstruction_defaults(size, pixel_size, len(kept), best_device(), given.model, many_species)
    )
    config = resolved.config(recipe)
    if config.image_size > size or config.image_size % 2:
        raise InputError(f"model.image_size is {config.image_size}, but must be even and at most the box, {size}.")
    identity = {
        "task": "reconstruction",
        "data": {"count": len(found), "fingerprint": everything.fingerprint()},
        "masks": [None if x is None else hashlib.sha256(x.numpy().tobytes()).hexdigest()[:16] for x in masks],
    }
    with claim(out, identity, resolved) as record:
        if "results" in record:
            logger.info("%s already holds this run, finished.", out)
        else:
            _announce(stream, size, config, resolved)
            consensus = make_consensus(stream, masks, focus_mask, out / CHECKPOINTS / "half_maps.safetensors")
            fit_reconstruction(
                stream, {"train": kept.rows, "validation": held.rows}, consensus, config, resolved, out, record
            )
        if not is_main():
            return {}
        if analysis and not (out / ANALYSIS).exists():
            _analyze_saved_run(out)
        return record["results"]


def _announce(stream: ParticleStream, size: int, config: NUViTConfig, recipe: ReconstructionRecipe) -> None:
    found = stream.particles
    pixel_size = (found.field_of_view_angstrom or np.nan) / size
    minutes, gigabytes = reconstruction_cost(len(found), found.common_box_size, size, config, recipe)
    logger.info("Data: %s particles, box %d at %.3g Å", f"{len(found):,}", size, pixel_size)
    if size < found.common_box_size - 1 and size < MAX_BOX:
        logger.warning(
            "The maps stop at %.1f Å, where aberrations that are not applied begin to matter.", 2 * pixel_size
        )
    logger.info("Estimate: about %.2g minutes on one CPU core, and %.2g GB of memory", minutes, gigabytes)
    logger.info("Recipe:\n%s", recipe.as_yaml(compact=True).rstrip())
    logger.info("The particles are %s.", "light on dark" if stream.stored_light_on_dark else "dark on light")


def _analyze_saved_run(out: Path) -> None:
    try:
        workflows.analyze(out)
    except Exception as error:
        raise InputError(
            f"The model and latents are saved in {out}, but their analysis failed ({first_line(error)}). "
            f"Try it again with: nuvit analyze {shlex.quote(str(out))}"
        ) from error
