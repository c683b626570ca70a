"""From a stream of particles and a recipe to a finished reconstruction."""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import set_seed

from nuvit_hf.cryoem.backprojection import HalfMaps
from nuvit_hf.cryoem.consensus import Consensus, backproject_halves
from nuvit_hf.cryoem.masks import resize_mask, sphere
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.projection import VolumeStart, nuisance_volumes
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.reconstruction.embedding import add_prototypes, embed_band
from nuvit_hf.cryoem.reconstruction.recipe import ReconstructionRecipe
from nuvit_hf.cryoem.reconstruction.results import convergence, describe_consensus, write_results
from nuvit_hf.cryoem.reconstruction.saved import JUNK, describe_file
from nuvit_hf.cryoem.reconstruction.screening import SURELY_GOOD, Grouping, Imaging, Screener, Screening
from nuvit_hf.cryoem.reconstruction.state_maps import StateMapping
from nuvit_hf.cryoem.reconstruction.states import MOST_CLUSTERS, species_states
from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError
from nuvit_hf.io.run_records import Record
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.transform import crop_volume, fourier_resize
from nuvit_hf.train.batches import Batch, BatchedArrays
from nuvit_hf.train.checkpoints import last_checkpoint
from nuvit_hf.train.loop import History, Task, continued, fit
from nuvit_hf.train.processes import go_on_alone, on_main
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.run_folder import CHECKPOINTS, finishing
from nuvit_hf.train.stages import Tensors, stage

_START = "start.safetensors"
_SPARE_VOLUMES = 0.3  # beside axes of change, the other volumes start this much weaker
_PROTOTYPES_A_STEP = 8
_START_BOX = 12  # the volumes start as smooth noise, which overlaps real motions far more than white noise does
logger = logging.getLogger(__name__)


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


def first_pass(problem: Problem, training_box: int, folder: Path) -> tuple[HalfMaps, Band]:
    """Read and check every image once. Return the sums of the half maps, and the particles on the band."""
    stream = problem.stream
    sums, cropped = backproject_halves(
        stream, stream.rows, problem.box_size, folder / "consensus", lambda x: x.cropped(training_box).as_arrays()
    )
    return sums, Band(cropped, training_box, stream.particles.width_angstrom, stream.device)


class Survey(NamedTuple):
    """What is known before training. The consensus is that of the particles that are no junk."""

    band: Band
    groups: Grouping
    imaging: Imaging
    consensus: Consensus
    screening: Screening


def survey(problem: Problem, training_box: int, many_species: bool, folder: Path) -> Survey:
    """Make the consensus, take the junk out of it, and test whether the molecule varies."""
    stream, size, groups = problem.stream, problem.box_size, Grouping.of(problem.stream)
    sums, band = first_pass(problem, training_box, folder)
    mask, focus = (None if x is None else x.to(stream.device) for x in (problem.mask, problem.focus_mask))

    def merged(name: str) -> Consensus:
        halves = stage(folder / f"{name}.safetensors", lambda: {"halves": sums.maps()[:, 0]}, stream.device)["halves"]
        return Consensus.of(halves, mask, focus)

    consensus = merged("half_maps")
    if not consensus.variable.max() > 0.5:
        raise InputError(
            f"The --focus-mask lies outside the molecule's mask. Check that it belongs to {stream.particles.path}."
        )
    imaging = Imaging.of(band, consensus, groups, not many_species, folder)
    if len(junk := np.flatnonzero(imaging.junk > JUNK)):
        for total, part in zip(
            sums.totals, backproject_halves(stream, junk, size, folder / "junk")[0].totals, strict=True
        ):
            total -= part
        consensus = merged("clean_half_maps")
    sums.halves.clear()

    region = math.prod((x for x in (mask, focus) if x is not None), start=sphere(size, stream.device))
    screening = Screener(band, consensus.density, imaging, groups, folder).run(region, not many_species)
    if screening.states:
        consensus = Consensus.of(consensus.halves, mask, focus, screening.axes)
    return Survey(band, groups, imaging._replace(junk=screening.junk), consensus, screening)


def _new_model(settings: NUViTConfig, found: Survey, many_species: bool, saved: Path) -> NUViTForReconstruction:
    """Return a model on the consensus's device. Its start is kept in `saved`.

    With slice tokens its first volumes are the axes of change. They stay as they are unless the molecule moves along
    several, since training would only add noise to them, and could lose a rare state.
    """
    (band, _, _, consensus, screening), size = found, settings.image_size
    density, noise = crop_volume(consensus.density, size), torch.randn(settings.num_volumes, *(_START_BOX,) * 3)
    is_warm = settings.tokens.needs_poses and not many_species
    is_fixed = settings.decoder_kind != "grid" or (is_warm and not screening.moves)

    def compute() -> Tensors:
        variable = resize_mask(consensus.variable, size)
        weight = 0.1 * fourier_resize(noise, size, 3).to(band.device)
        if is_warm:
            axes = screening.axes[: len(weight)]
            weight *= _SPARE_VOLUMES * screening.moves
            weight[: len(axes)] = axes / (variable.clamp(min=0.3) * density.max())
        return VolumeStart(
            fixed=nuisance_volumes(density, band.width_angstrom / size, screening.pose_errors),
            mask=resize_mask(consensus.support, size),
            scale=variable * density.max(),
            weight=weight,
        )._asdict()

    start = VolumeStart(**stage(saved, compute, band.device))
    scale = float(density.norm())  # the RMS of the consensus's spectrum, so that the file's units drop out
    config = NUViTConfig(**settings.to_diff_dict() | start.settings() | {"decoder_scale": scale})
    model = NUViTForReconstruction(config).to(band.device)
    start.fill(model.volumes.requires_grad_(not is_fixed))
    return model


def _train(
    model: NUViTForReconstruction, sets: list[BatchedArrays], recipe: ReconstructionRecipe, varies: bool, out: Path
) -> tuple[History, dict[str, Any]]:
    """Train, and again while there is something to learn and the recipe allows. Return the log and its verdict."""
    task, history = reconstruction_task(model.config, recipe.guide_volumes), History()
    for number in range(1 + recipe.extra_rounds):
        folder = out / CHECKPOINTS / f"round_{number + 1}" if number else out
        log = fit(model, task, sets[0], sets[1], recipe.model_copy(update={"seed": recipe.seed ^ number}), folder)
        history = continued(history, log)
        verdict = convergence(log) | {"training_rounds": number + 1}
        if not varies or verdict["convergence"] != "improving":
            break
        if number < recipe.extra_rounds:
            logger.info("Training is still improving. Round %d of at most %d:", number + 2, recipe.extra_rounds + 1)
    return history, verdict


def fit_reconstruction(
    problem: Problem, config: NUViTConfig, recipe: ReconstructionRecipe, out: Path, record: Record
) -> Record:
    """Do the run in the folder `out`, and return its finished record. Only the main process finishes it."""
    stream, width, folder = problem.stream, problem.stream.particles.width_angstrom, out / CHECKPOINTS
    many_species = bool(recipe.data.many_species)
    band, groups, imaging, consensus, screening = found = survey(problem, config.image_size, many_species, folder)
    varies, is_good = screening.results["variability_found"], imaging.junk < SURELY_GOOD
    train, validation = (rows[is_good[rows]] if is_good[rows].any() else rows for rows in problem[2:4])

    set_seed(recipe.seed)
    if begun := on_main(lambda: None if (folder / _START).exists() else last_checkpoint(folder)):
        model = NUViTForReconstruction.from_pretrained(begun).to(band.device)  # by release 0.1.0, on all the rows
        model.volumes.requires_grad_(config.decoder_kind == "grid")
        sets = [BatchedArrays(band.arrays, rows) for rows in (problem.train, problem.validation)]
    else:
        model = _new_model(config, found, many_species, folder / _START)
        sets = [BatchedArrays(band.arrays, rows) for rows in (train, validation)]
    history, progress = _train(model, sets, recipe, varies, out)
    if (prototypes := recipe.maps.num_prototypes) is None and screening.states and config.tokens.needs_poses:
        steps = screening.states.clusters
        prototypes = _PROTOTYPES_A_STEP * int(steps.sum()) * (screening.moves and int(steps.max()) < MOST_CLUSTERS)
    if prototypes:
        add_prototypes(model, band, train, prototypes, folder / "prototypes")
    embedding = embed_band(model, band, folder / "embedding")
    measures = imaging.measures(groups)
    del band, found, sets

    mapping = StateMapping(model, stream, embedding, consensus, recipe.maps, folder / "states")
    buffers = mapping.run(train, validation, screening)
    if not go_on_alone():
        return record

    latents = model.set_state_maps(buffers).on_axes(embedding.latents.to(model.device)).cpu()
    states = species_states(latents.numpy(), is_good) if varies and many_species else screening.states
    copies = len(PointGroup.named(record.get("symmetry")))
    curve, consensus_resolution = describe_consensus(consensus, width)
    results = {
        **screening.results,
        "tested_particles": screening.results["tested_particles"] // copies,
        "junk_particles": round((imaging.junk > JUNK).sum() / copies),
        "states": states.summary(imaging.good, int(groups.units.max()) + 1) if states else [],
        "band_resolution_angstrom": 2 * width / config.image_size,
        "light_on_dark": stream.stored_light_on_dark,
        "latent_axes": latents.shape[1],
        "changes_kept": len(buffers["changes"]),
        "consensus_resolution_angstrom": consensus_resolution,
        "consensus_reaches_nyquist": reaches_nyquist(curve),
        **progress,
    }
    finished = record | {"history": history, "results": results, "consensus_fsc": curve}
    finished["particle_file"] = describe_file(stream.particles.subset(stream.rows[::copies]))
    processor = NUViTImageProcessor.from_config(config, particle_calibration=asdict(stream.calibration))
    with finishing(out, finished, recipe, model, processor) as scratch:
        write_results(scratch, embedding._replace(latents=latents), measures, states, consensus, stream)
    return finished
