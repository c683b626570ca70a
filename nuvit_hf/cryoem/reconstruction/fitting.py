"""From a stream of particles and a recipe to a finished reconstruction."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import set_seed

from nuvit_hf.cryoem.consensus import Consensus, backproject_halves
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.projection import VolumeStart, nuisance_volumes
from nuvit_hf.cryoem.reconstruction.embedding import add_prototypes, embed_cropped
from nuvit_hf.cryoem.reconstruction.recipe import ReconstructionRecipe
from nuvit_hf.cryoem.reconstruction.results import convergence, describe_consensus, write_results
from nuvit_hf.cryoem.reconstruction.saved import describe_file
from nuvit_hf.cryoem.reconstruction.state_maps import StateMapping
from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError
from nuvit_hf.io.run_records import Record
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.transform import crop_volume, fourier_resize
from nuvit_hf.train.batches import Batch, BatchedArrays
from nuvit_hf.train.loop import Task, fit
from nuvit_hf.train.processes import go_on_alone
from nuvit_hf.train.rows import Arrays, Rows
from nuvit_hf.train.run_folder import CHECKPOINTS, finishing
from nuvit_hf.train.stages import Tensors, stage

_START_BOX = 12  # the volumes start as smooth noise, which overlaps real motions far more than white noise does


class Problem(NamedTuple):
    """What is reconstructed: rows of a stream, at `box_size`, within the user's `(D, D, D)` masks if there are any."""

    stream: ParticleStream
    box_size: int
    train: Rows
    validation: Rows
    mask: torch.Tensor | None
    focus_mask: torch.Tensor | None


def reconstruction_task(config: NUViTConfig, guide_volumes: bool) -> Task:
    """Return the task of a variational autoencoder: its own loss, and the random numbers that its model takes."""
    sizes = {"noise": config.latent_size}
    sizes |= {"volume_noise": config.num_volumes} if guide_volumes else {}
    sizes |= {"turns": 1} if config.tokens.turns_with_image else {}

    def draw(rng: np.random.Generator, epoch: int, count: int) -> NDArray[np.float32]:
        return rng.standard_normal((count, sum(sizes.values())), np.float32)

    def add_noise(batch: Batch, draws: NDArray[np.float32], epoch: int) -> Batch:
        numbers = torch.from_numpy(draws).to(batch["spectra"].device, non_blocking=True)
        drawn = dict(zip(sizes, numbers.split(list(sizes.values()), 1), strict=True))
        if "turns" in drawn:
            drawn["turns"] = (drawn["turns"][:, 0] / math.sqrt(2)).erf()  # uniform within ±1
        return batch | drawn

    return Task(lambda outputs, batch: outputs.loss, draw, add_noise)


def first_pass(problem: Problem, training_box: int, folder: Path) -> tuple[Consensus, Arrays]:
    """Read and check every image once. Return the consensus, and the particles cropped to the box of training."""
    stream = problem.stream
    sums, cropped = backproject_halves(
        stream, stream.rows, problem.box_size, folder / "consensus", lambda x: x.cropped(training_box).as_arrays()
    )
    halves = stage(folder / "half_maps.safetensors", lambda: {"halves": sums.maps()[:, 0]}, stream.device)["halves"]
    masks = (None if mask is None else mask.to(stream.device) for mask in (problem.mask, problem.focus_mask))
    consensus = Consensus.of(halves, *masks)
    if not consensus.variable.max() > 0.5:
        raise InputError(
            f"The --focus-mask lies outside the molecule's mask. Check that it belongs to {stream.particles.path}."
        )
    return consensus, cropped


def _new_model(settings: NUViTConfig, consensus: Consensus, width: float, saved: Path) -> NUViTForReconstruction:
    """Return a model on the consensus's device, for a field of view of `width` Å. Its start is kept in `saved`."""
    size, device = settings.image_size, consensus.density.device
    density, noise = crop_volume(consensus.density, size), torch.randn(settings.num_volumes, *(_START_BOX,) * 3)

    def compute() -> Tensors:
        return VolumeStart(
            fixed=nuisance_volumes(density, width / size),
            mask=resize_mask(consensus.support, size),
            scale=resize_mask(consensus.variable, size) * density.max(),
            weight=0.1 * fourier_resize(noise, size, 3),
        )._asdict()

    start = VolumeStart(**stage(saved, compute, device))
    scale = float(density.norm())  # the RMS of the consensus's spectrum, so that the file's units drop out
    config = NUViTConfig(**settings.to_diff_dict() | start.settings() | {"decoder_scale": scale})
    model = NUViTForReconstruction(config).to(device)
    start.fill(model.volumes.requires_grad_(config.decoder_kind == "grid"))
    return model


def fit_reconstruction(
    problem: Problem, config: NUViTConfig, recipe: ReconstructionRecipe, out: Path, record: Record
) -> Record:
    """Do the run in the folder `out`, and return its finished record. Only the main process finishes it."""
    stream, width, folder = problem.stream, problem.stream.particles.width_angstrom, out / CHECKPOINTS
    consensus, cropped = first_pass(problem, config.image_size, folder)

    set_seed(recipe.seed)
    model = _new_model(config, consensus, width, folder / "start.safetensors")
    train_set, validation_set = BatchedArrays(cropped, problem.train), BatchedArrays(cropped, problem.validation)
    history = fit(model, reconstruction_task(config, recipe.guide_volumes), train_set, validation_set, recipe, out)
    if recipe.maps.num_prototypes:
        add_prototypes(model, train_set, recipe.maps.num_prototypes, folder / "prototypes")
    embedding = embed_cropped(model, BatchedArrays(cropped), folder / "embedding")
    del cropped, train_set, validation_set

    mapping = StateMapping(model, stream, embedding, consensus, recipe.maps, folder / "states")
    buffers, verdict = mapping.run(problem.train, problem.validation)
    if not go_on_alone():
        return record

    latents = model.set_state_maps(buffers).on_axes(embedding.latents.to(model.device)).cpu()
    curve, consensus_resolution = describe_consensus(consensus, width)
    results = {
        **verdict.summary(),
        "held_out_particles": len(problem.validation),
        "band_resolution_angstrom": 2 * width / config.image_size,
        "light_on_dark": stream.stored_light_on_dark,
        "latent_axes": latents.shape[1],
        "consensus_resolution_angstrom": consensus_resolution,
        "consensus_reaches_nyquist": reaches_nyquist(curve),
        **convergence(history),
    }
    finished = record | {"history": history, "results": results, "consensus_fsc": curve}
    finished["particle_file"] = describe_file(stream.particles)
    processor = NUViTImageProcessor.from_config(config, particle_calibration=asdict(stream.calibration))
    with finishing(out, finished, recipe, model, processor) as scratch:
        write_results(scratch, embedding._replace(latents=latents), consensus, stream)
    return finished
