"""`nuvit reconstruct`: particles with poses in; their latents and the maps of their states out."""

import hashlib
import logging
import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import set_seed

from nuvit_hf import workflows
from nuvit_hf.analysis.masks import resize_mask
from nuvit_hf.analysis.model_volumes import VolumeStart, nuisance_volumes
from nuvit_hf.data.batches import BatchedArrays, in_chunks
from nuvit_hf.data.examples import Arrays, Examples, Rows, sample_rows
from nuvit_hf.data.particle_source import ParticleSource
from nuvit_hf.data.particle_stream import ParticleStream, usable_box_size
from nuvit_hf.data.splits import hold_out
from nuvit_hf.io import InputError
from nuvit_hf.io.errors import first_line
from nuvit_hf.io.indices import Indices
from nuvit_hf.io.maps import read_mask
from nuvit_hf.io.particle_files import ParticleFiles
from nuvit_hf.io.run_records import Record
from nuvit_hf.io.saved_tensors import save_tensors
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.half_disc import ParticleBatch
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.resampling import crop_volume, fourier_resize
from nuvit_hf.train.costs import reconstruction_cost
from nuvit_hf.train.defaults import reconstruction_defaults
from nuvit_hf.train.hardware import best_device, keep_freed_memory
from nuvit_hf.train.loop import fit
from nuvit_hf.train.processes import is_main, wait_for
from nuvit_hf.train.recipe import ParticleOptions, ReconstructionRecipe, read_recipe
from nuvit_hf.train.run_folder import CHECKPOINTS, claim, finishing, refuse_foreign
from nuvit_hf.train.settings_files import SettingsSource
from nuvit_hf.train.spooling import spool
from nuvit_hf.workflows.consensus import Consensus, backproject_halves
from nuvit_hf.workflows.embedding import add_prototypes, embed_batches
from nuvit_hf.workflows.pose_checking import POSES_DO_NOT_MATTER, check_sample
from nuvit_hf.workflows.reconstruction_results import write_results
from nuvit_hf.workflows.run_particles import ANALYSIS
from nuvit_hf.workflows.selection import choose_particles
from nuvit_hf.workflows.state_mapping import make_state_maps

MIN_PARTICLES = 100
MIN_BOX, MAX_BOX = 16, 512
_MIN_HELD_OUT = 10
_CHECKED_PARTICLES = 2400
_PROTOTYPE_VALUES = 2**27  # half a gigabyte
_START_BOX = 12  # the volumes start as smooth noise, which overlaps real motions far more than white noise does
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
    many_species = _check(stream, size, given.data)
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
            consensus = _consensus(stream, masks, focus_mask, out / CHECKPOINTS / "half_maps.safetensors")
            _run(stream, {"train": kept.rows, "validation": held.rows}, consensus, config, resolved, out, record)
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


def _check(stream: ParticleStream, size: int, options: ParticleOptions) -> bool:
    """Stop at a mix-up of poses, shifts or CTFs, and tell whether the particles look like many species."""
    rows = sample_rows(np.arange(len(stream.particles)), _CHECKED_PARTICLES)
    check = check_sample(stream, rows, min(size, 32)) if options.check_poses else None
    if check and check.problem:
        raise InputError(f"{stream.particles.path}: {check.problem} To go on regardless, set data.check_poses: false.")
    if check and not check.poses_matter:
        logger.warning("Warning: %s", POSES_DO_NOT_MATTER)
    return bool(check and check.many_species) if options.many_species is None else options.many_species


def _consensus(stream: ParticleStream, masks: list[torch.Tensor | None], focus_name: object, saved: Path) -> Consensus:
    """Backproject all the particles, and keep the half maps for a resumed run. Every image is checked here."""
    if is_main() and not saved.exists():
        rows, size = np.arange(len(stream.particles)), 2 * len(stream.calibration.noise)
        sums = backproject_halves(stream, rows, size, saved.with_stem("consensus_sums"))
        save_tensors({"halves": sums.maps()[:, 0].contiguous()}, saved)
        del sums
    wait_for(saved)
    consensus = Consensus.of(load_file(saved)["halves"], *masks)
    if not consensus.variable.max() > 0.5:
        raise InputError(f"{focus_name} lies outside the molecule's mask. Check that it belongs to these particles.")
    return consensus


def _new_model(config: NUViTConfig, consensus: Consensus, field_of_view_angstrom: float) -> NUViTForReconstruction:
    band = config.image_size
    density = crop_volume(consensus.density, band)
    start = VolumeStart(
        fixed=nuisance_volumes(density, field_of_view_angstrom / band),
        mask=resize_mask(consensus.support, band),
        scale=resize_mask(consensus.variable, band) * density.max(),
        weight=0.1 * fourier_resize(torch.randn(config.num_volumes, *(_START_BOX,) * 3), band, 3),
    )
    config.update(start.settings())
    config.decoder_scale = float(density.norm())  # the RMS of the consensus's spectrum, so the file's units drop out
    model = NUViTForReconstruction(config)
    start.fill(model.volumes.requires_grad_(config.decoder_kind == "grid"))
    return model


def _run(
    stream: ParticleStream,
    splits: dict[str, Rows],
    consensus: Consensus,
    config: NUViTConfig,
    recipe: ReconstructionRecipe,
    out: Path,
    record: Record,
) -> None:
    count, width = len(stream.particles), stream.calibration.field_of_view_angstrom or np.nan
    set_seed(recipe.seed)
    model = _new_model(config, consensus, width)

    def crop(start: int) -> Iterator[Arrays]:
        return (batch.as_arrays() for _, batch in stream.batches(np.arange(start, count), config.image_size))

    arrays = spool(crop, count, out / CHECKPOINTS / "particles", "Cropping")
    train_set, validation_set = (BatchedArrays(arrays, rows=rows) for rows in splits.values())
    record["history"] = fit(model, train_set, validation_set, recipe, out)
    if not is_main():
        return

    if recipe.maps.num_prototypes:
        sample = sample_rows(
            splits["train"], _PROTOTYPE_VALUES // max(config.num_volumes**2, recipe.maps.num_prototypes, 2**12)
        )
        batches = (batch for _, batch in stream.batches(sample, config.image_size))
        add_prototypes(model, batches, recipe.maps.num_prototypes)
    embedding = embed_batches(model, map(ParticleBatch.from_arrays, in_chunks(arrays, 1024)))
    del arrays, train_set, validation_set
    saved = out / CHECKPOINTS / "state_sums.safetensors"
    maps, verdict = make_state_maps(model, stream, splits, embedding, consensus, recipe.maps, saved)
    latents = maps.on_axes(embedding.latents.to(model.device)).cpu()
    processor = NUViTImageProcessor.from_config(config, particle_calibration=asdict(stream.calibration))
    record["results"] = {
        **verdict.summary(),
        "held_out_particles": len(splits["validation"]),
        "band_resolution_angstrom": 2 * width / config.image_size,
        "light_on_dark": stream.stored_light_on_dark,
    }
    with finishing(out, record, recipe, model, processor) as folder:
        write_results(folder, record, embedding._replace(latents=latents), consensus, stream)
