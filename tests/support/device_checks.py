"""Commands on a device beside the CPU, on tiny made-up data. The tests and `make gpu-check` both run these.

Each check takes the device's name and an empty folder. It returns the largest difference of each result from the CPU's,
as a fraction of that result's size.
"""

from functools import partial
from itertools import pairwise
from unittest import mock

import mrcfile
import numpy as np
import torch
from particle_projects import particle_arguments, write_project
from stripes import write_classes
from transformers import AutoImageProcessor, Trainer

from nuvit_hf import NUFFT, KSpace, NUViTImageProcessor, polar_grid, workflows
from nuvit_hf.io import read_particles
from nuvit_hf.io.run_records import read_record
from nuvit_hf.simulate.diffraction import Detector, diffraction_pattern
from nuvit_hf.simulate.mri import Acquisition
from nuvit_hf.train import loop

GPU_TOLERANCE = 0.05  # a real GPU adds in another order, and convolves in TF32
MODEL = {"image_size": 16, "hidden_size": 16, "num_hidden_layers": 1}
STEPS = {"epochs": 2, "batch_size": 8, "precision": "float32"}
EVERY_CHANGE = {"shift": 0.1, "turn": True, "tilt": 10, "zoom": 0.1, "contrast": 0.1, "erase": 0.2, "noise": 0.1}
CLASSIFIERS = {  # the data and the recipe
    "spectral": (
        "images",
        {
            "model": {"token_kind": "spectral", "patch_size": 8},
            "augmentation": {"mri": {"coils": 2, "acceleration": 2}},
        },
    ),
    "wave_packets": ("images", {"model": {"stem_size": 8, "num_channels": 3}, "augmentation": EVERY_CHANGE}),
    "spokes": ("images", {"model": {"token_kind": "spokes", "stem_size": 8, "find_centre": True}}),
    "pixels": ("images", {"model": {"token_kind": "pixels"}, "training": {"gradient_accumulation_steps": 2}}),
    "slices": ("particles", {"model": {"num_volumes": 2}, "training": {"batch_size": 64}}),
    "particle_images": ("particles", {"model": {"token_kind": "spectral"}, "training": {"batch_size": 64}}),
}
RECONSTRUCTIONS = {
    "slices": {"maps": {"num_changes": 3, "num_prototypes": 3}},
    "spokes": {"model": {"token_kind": "spokes", "stem_size": 8}},
    "paper": {"model": {"token_kind": "spectral", "decoder_kind": "coordinates", "decoder_size": 8}},
}


def _beside_the_cpu(compute, device, folder):
    found, expected = (compute(name, folder / place) for name, place in [(device, "device"), ("cpu", "host")])
    return {name: float(np.abs(np.subtract(found[name], x)).max() / np.abs(x).max()) for name, x in expected.items()}


def _recipe(own, **usual):
    usual = {"model": MODEL, "training": STEPS} | usual
    return {name: usual.get(name, {}) | own.get(name, {}) for name in usual | own}


def _losses(run):
    return [entry["eval_loss"] for entry in read_record(run)["history"] if "eval_loss" in entry]


def _particles(folder, **settings):
    return write_project(folder / "particles", count=330, noise=0.02, **settings)


def train_classifier(name, device, folder, out, **training):
    """Train one of `CLASSIFIERS` on data in `folder`, and return the path of that data."""
    kind, own = CLASSIFIERS[name]
    if not (data := folder / kind).exists():
        write_classes(data, count=8) if kind == "images" else _particles(folder)
    recipe = _recipe(own)
    workflows.train(data, out, recipe | {"training": recipe["training"] | training}, device=device)
    return data


def run_reconstruction(name, device, folder, out, **training):
    """Run one of `RECONSTRUCTIONS` on particles in `folder`, and return their path and its results."""
    star = folder / "particles" if (folder / "particles").exists() else _particles(folder)
    steps = STEPS | {"batch_size": 64} | training
    recipe = _recipe(RECONSTRUCTIONS[name], model=MODEL | {"num_volumes": 3}, training=steps, maps={"num_changes": 3})
    return star, workflows.reconstruct(star, out, recipe, analysis=False, device=device)


def classifier(device, folder, name):
    """`train`, `evaluate` and `predict`."""

    def compute(device, out):
        data = train_classifier(name, device, folder, out)
        rows = sorted(workflows.predict(out, data, top_k=2, device=device), key=lambda row: (row["file"], row["label"]))
        return {
            "losses": _losses(out),
            "predict": [row["score"] for row in rows],
            "evaluate": workflows.evaluate(out, data, device=device)["count"],
        }

    return _beside_the_cpu(compute, device, folder)


def reconstruction(device, folder, name):
    """`reconstruct`, `embed`, `volumes`, and the processor's route. A latent axis may have either sign."""

    def compute(device, out):
        star, results = run_reconstruction(name, device, folder, out)
        latents, particles = workflows.embed(out, star, device=device), read_particles(star)
        images, arguments = particles.read_images(range(len(particles))), particle_arguments(particles)
        return {
            "losses": _losses(out),
            "latents": np.abs([latents, np.load(out / "z.npy")]),
            "evidence": max(results["evidence_standard_errors"], results["evidence_needed"]),
            "maps": [mrcfile.read(x) for x in workflows.volumes(out, latents[:3], out / "maps", device=device)],
            "processor": AutoImageProcessor.from_pretrained(out)(images, device=device, **arguments)["spectra"].cpu(),
        }

    return _beside_the_cpu(compute, device, folder)


def backprojection(device, folder):
    """`backproject` and `fsc`, on particles with every optional term of the CTF."""
    star = _particles(folder, premultiplied=True, stretch=[[1.02, 0.01], [0, 0.99]], rlnCtfBfactor=100.0)

    def compute(device, out):
        results = workflows.backproject(star, out, b_factor=-50, flip=True, device=device)
        return {
            "maps": [mrcfile.read(out / f"{name}.mrc") for name in ("map", "map_filtered", "half1")],
            "resolution": results["resolution_angstrom"],
            "fsc": workflows.fsc(out / "half1.mrc", out / "half2.mrc", device=device)["fsc"],
        }

    return _beside_the_cpu(compute, device, folder)


def transforms(device, folder):
    """The NUFFT, its adjoint and the processor, which leave their results where their inputs are."""
    images = torch.rand(3, 3, 20, 28, generator=torch.Generator().manual_seed(0))
    nufft, processor = NUFFT(polar_grid(8, 12), (20, 28)), NUViTImageProcessor(16, num_shells=8, num_angles=12)

    rng, x = np.random.default_rng(0), np.arange(32) - 16
    pattern = diffraction_pattern("fcc", Detector.draw(64, rng), rng)[0]
    of_patterns = NUViTImageProcessor(num_shells=8, num_angles=16, full_turn=True, diffraction=True)
    with_phase = NUViTImageProcessor(16, full_turn=True, local_phase=True)
    kspace = KSpace(Acquisition(coils=3, acceleration=2).measure(np.hypot(x, x[:, None])[None] < 12.0, rng))

    def compute(device, _):
        values = nufft(images.to(device))
        results = {
            "nufft": torch.view_as_real(values),
            "adjoint": torch.view_as_real(nufft.adjoint(values)),
            "tensors": processor(images.to(device), value_scale="bright_level", return_tensors="pt")["pixel_values"],
            "arrays": processor(images.numpy(), device=device, return_tensors="pt")["pixel_values"],
            "patterns": of_patterns(pattern, device=device, return_tensors="pt")["pixel_values"],
            "unaliasing": torch.view_as_real(with_phase.prepare_slices(kspace, device=device)),
        }
        assert {x.device.type for x in results.values()} == {torch.device(device).type}
        return {name: x.cpu().numpy() for name, x in results.items()}

    return _beside_the_cpu(compute, device, folder)


def check_on_the_stand_in(name, folder):
    """Return a check's differences, what made each training step after the first wait, and the number of all waits."""
    from stand_in import waits

    step, starts, before = Trainer.training_step, [], len(waits)

    def noted(trainer, *arguments):
        if trainer.args.device.type == "standin":
            starts.append(len(waits))
        return step(trainer, *arguments)

    never = mock.patch.multiple(loop, _LOGS_PER_CHECKPOINT=1, _CHECKPOINTS_PER_RUN=1)  # only the last step is logged
    with never, mock.patch.object(Trainer, "training_step", noted):
        differences = CHECKS[name]("standin", folder)
    return differences, [waits[start:end] for start, end in pairwise(starts[1:])], len(waits) - before


CHECKS = {
    "transforms": transforms,
    **{f"classifier: {name}": partial(classifier, name=name) for name in CLASSIFIERS},
    **{f"reconstruction: {name}": partial(reconstruction, name=name) for name in RECONSTRUCTIONS},
    "backprojection": backprojection,
}
