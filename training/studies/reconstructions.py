"""One run of a reconstruction study."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from filelock import FileLock
from resnet import ResNetEncoder
from study import Job, Row

from nuvit_hf import workflows
from nuvit_hf.cryoem.consensus import Consensus, backproject_halves
from nuvit_hf.cryoem.reconstruction.fitting import Problem, Survey, survey
from nuvit_hf.cryoem.reconstruction.scores import true_volumes
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import read_particles
from nuvit_hf.io.run_records import read_record
from nuvit_hf.metrics.fsc import per_image_fsc_auc
from nuvit_hf.train.saved_models import load_any_model


def ceiling(data: Path) -> Row:
    """Score each true class's own backprojection, under the mask that the runs' maps have.

    Those are the maps that a perfect encoder would give to unseen particles.
    """
    particles = read_particles(data / "train")
    rows, size, labels = np.arange(len(particles)), particles.common_box_size, particles.column("rlnClassNumber")
    stream = ParticleStream.calibrated(particles, rows, size, torch.device("cpu"))
    mask = Consensus.of(backproject_halves(stream, rows, size)[0].maps()[:, 0]).mask

    def maps() -> Iterator[torch.Tensor]:
        for label in np.unique(labels):
            yield backproject_halves(stream, rows[labels == label], size)[0].merged().maps()[0] * mask

    score = per_image_fsc_auc(maps(), true_volumes(data / "train" / "truth", np.unique(labels)))
    return {"uses_poses": True, "test_fsc_auc": score}


def train(job: Job) -> Row:
    """Train, resuming from the job's folder. Only a final run is scored against the truth."""

    def shared_survey(problem: Problem, training_box: int, many_species: bool, folder: Path) -> Survey:
        """Keep what does not depend on the encoder, and is off the clock, for all the runs on these particles."""
        with FileLock(f"{job.cache}.lock"):
            job.cache.mkdir(parents=True, exist_ok=True)
            return survey(problem, training_box, many_species, job.cache)

    with patch("nuvit_hf.cryoem.reconstruction.fitting.survey", shared_survey):
        # A checkpoint cannot name a ResNet as its encoder, so one stands in while the run is made, loaded and scored.
        encoder = "nuvit_hf.models.modeling_reconstruction.NUViTModel"
        with patch(encoder, lambda config: ResNetEncoder(job.widths)) if job.widths else nullcontext():
            return _train(job)


def _train(job: Job) -> Row:
    data, folder, settings, is_final = job.data, job.folder, job.settings, job.stage == "final"
    epochs = job.examples / (len(read_particles(data / "train")) * (1 - settings["data"]["validation_fraction"]))
    recipe = settings | {"training": settings["training"] | {"epochs": epochs}}
    if not is_final:
        recipe["maps"] = {"num_changes": 1}  # its maps are not looked at
    results = workflows.reconstruct(data / "train", folder, recipe, analysis=False, device="cpu")
    history, model = read_record(folder)["history"], load_any_model(folder)[0]
    row = {
        "uses_poses": model.config.token_kind == "slices",
        "parameters": model.num_parameters(),
        "epochs": epochs,
        "core_seconds": history[-1]["core_seconds"],
        "validation_elbo": -[entry["eval_loss"] for entry in history if "eval_loss" in entry][-1],
    }
    for split in ("train", "test") if is_final else ():
        scores = workflows.evaluate(folder, data / split, true_volumes=data / split / "truth", device="cpu")
        row["variability_found"] = results["variability_found"]
        row |= {f"{split}_{name}": value for name, value in scores.items() if name != "count"}
    return row
