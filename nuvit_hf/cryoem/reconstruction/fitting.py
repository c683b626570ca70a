"""From a stream of particles and a recipe to a finished reconstruction."""

import logging
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import set_seed

from nuvit_hf.cryoem.consensus import Consensus, backproject_halves
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.pose_checks import POSES_DO_NOT_MATTER, check_sample
from nuvit_hf.cryoem.projection import VolumeStart, nuisance_volumes
from nuvit_hf.cryoem.reconstruction.embedding import add_prototypes, embed_batches
from nuvit_hf.cryoem.reconstruction.recipe import ParticleOptions, ReconstructionRecipe
from nuvit_hf.cryoem.reconstruction.results import write_results
from nuvit_hf.cryoem.reconstruction.state_maps import make_state_maps
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError
from nuvit_hf.io.run_records import Record
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.transform import crop_volume, fourier_resize
from nuvit_hf.train.batches import BatchedArrays, in_chunks
from nuvit_hf.train.examples import Arrays, Rows, sample_rows
from nuvit_hf.train.loop import fit
from nuvit_hf.train.processes import is_main, wait_for
from nuvit_hf.train.run_folder import CHECKPOINTS, finishing
from nuvit_hf.train.stages import save_tensors, spool

_CHECKED_PARTICLES = 2400
_PROTOTYPE_VALUES = 2**27  # half a gigabyte
_START_BOX = 12  # the volumes start as smooth noise, which overlaps real motions far more than white noise does

logger = logging.getLogger(__name__)


def check_particles(stream: ParticleStream, size: int, options: ParticleOptions) -> bool:
    """Stop at a mix-up of poses, shifts or CTFs, and tell whether the particles look like many species."""
    rows = sample_rows(np.arange(len(stream.particles)), _CHECKED_PARTICLES)
    check = check_sample(stream, rows, min(size, 32)) if options.check_poses else None
    if check and check.problem:
        raise InputError(f"{stream.particles.path}: {check.problem} To go on regardless, set data.check_poses: false.")
    if check and not check.poses_matter:
        logger.warning("Warning: %s", POSES_DO_NOT_MATTER)
    return bool(check and check.many_species) if options.many_species is None else options.many_species


def make_consensus(
    stream: ParticleStream, masks: list[torch.Tensor | None], focus_name: object, saved: Path
) -> Consensus:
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


def fit_reconstruction(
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
