"""Store what a release makes, so that every later one can be held to it.

    python tests/support/freeze.py tests/releases/format_N

Run it once for each new format version, with that release's code. It uses only documented calls. The folder gets tiny
made-up data, finished and interrupted runs, and every command's answers. Pages, plots and the checkpoints' copies of
the code are left out, since no command reads them.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import mrcfile
import numpy as np
from mri_files import coil_images, phantom, to_kspace, write_nifti
from particle_projects import write_project
from stripes import write_classes
from transformers import Trainer

from nuvit_hf import workflows

SMALL = {"image_size": 16, "hidden_size": 16, "num_hidden_layers": 1}
STEPS = {"epochs": 8, "batch_size": 8, "precision": "float32"}
RUNS = {  # each run's command, data and recipe
    "images": ("train", "data/images", {"model": SMALL | {"stem_size": 8}, "training": STEPS}),
    "mri": ("train", "data/mri/labels.csv", {"model": SMALL | {"stem_size": 8}, "training": STEPS}),
    "particles": (
        "train",
        "data/particles/particles.star",
        {"model": SMALL | {"num_volumes": 2}, "training": STEPS | {"epochs": 3, "batch_size": 32}},
    ),
    "states": (
        "reconstruct",
        "data/particles/particles.star",
        {
            "model": SMALL | {"num_volumes": 3, "decoder_size": 16},
            "training": STEPS | {"epochs": 12, "batch_size": 64},
            "maps": {"num_changes": 4},
        },
    ),
}
INTERRUPTED = ("images", "states")
ANALYSIS = {"clusters": 2, "frames": 2}


def repeat(name, out):
    """Give the command that made a run, with this `out`."""
    command, data, recipe = RUNS[name]
    return getattr(workflows, command)(data, out, recipe, **({"analysis": False} if name == "states" else {}))


def profile(path):
    return mrcfile.read(path).sum((1, 2)).tolist()


def classifier_answers(name):
    run, data = f"runs/{name}", RUNS[name][1]
    files = [data, "data/mri/kspace.npy"] if name == "mri" else [data]
    rows = workflows.predict(run, files)[-30:]
    return {"predict": rows, "evaluate": workflows.evaluate(run, data)}


def reconstruction_answers(scratch):
    run, star = "runs/states", RUNS["states"][1]
    analysis = workflows.analyze(run, scratch / "analysis", **ANALYSIS)
    workflows.select(star, scratch / "kept.npy", run=run, clusters=[1], max_outlier_score=2)
    subset = workflows.backproject(star, scratch / "subset", run=run, clusters=[2])
    return {
        "embed": workflows.embed(run, star)[:30].tolist(),
        "volumes": [profile(x) for x in workflows.volumes(run, np.load(f"{run}/z.npy")[:3], scratch / "maps")],
        "evaluate": workflows.evaluate(run, star, true_volumes="data/particles/truth"),
        "analyze": {name: analysis[name] for name in ("cluster_sizes", "outliers", "contour_level")},
        "variance": profile(scratch / "analysis" / "variance.mrc"),
        "select": np.load(scratch / "kept.npy").tolist(),
        "backproject": [subset["half_sizes"], subset["resolution_angstrom"], profile(scratch / "subset" / "map.mrc")],
        "fsc": workflows.fsc(*sorted(Path(run).glob("half*.mrc")), mask=f"{run}/mask.mrc")["fsc"],
    }


def answers(name, scratch):
    """Return what the commands make of a run in the current folder. They may write into `scratch`."""
    return reconstruction_answers(scratch) if name == "states" else classifier_answers(name)


def write_data(folder):
    write_classes(folder / "images" / "train", count=8)
    write_classes(folder / "images" / "test", count=2, seed=1)
    (folder / "mri").mkdir()
    for number in range(10):
        volume = phantom((4, 16, 16), number)
        volume[:, 6:10, 6:10] *= 1 + number % 2
        write_nifti(folder / "mri" / f"{number}.nii.gz", volume)
    rows = [f"{n}.nii.gz,{('healthy', 'lesion')[n % 2]},s{n}" for n in range(10)]
    (folder / "mri" / "labels.csv").write_text("\n".join(["path,label,subject", *rows]) + "\n")
    np.save(folder / "mri" / "kspace.npy", to_kspace(coil_images(phantom((1, 32, 32)), 2))[0].astype(np.complex64))
    stack = write_project(folder / "particles", count=400, noise=0.02).with_name("stack.mrcs")
    mrcfile.write(stack, mrcfile.read(stack).astype(np.float16), overwrite=True)


def interrupt(name):
    step = Trainer.training_step

    def stop_halfway(trainer, *arguments):
        if trainer.state.global_step > trainer.state.max_steps // 2:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    with mock.patch.object(Trainer, "training_step", stop_halfway), contextlib.suppress(KeyboardInterrupt):
        repeat(name, f"interrupted/{name}")


def freeze():
    write_data(Path("data"))
    for name in RUNS:
        repeat(name, f"runs/{name}")
    workflows.analyze("runs/states", **ANALYSIS)
    for name in INTERRUPTED:
        interrupt(name)
    Path("answers.json").write_text(json.dumps({name: answers(name, Path("scratch")) for name in RUNS}) + "\n")
    shutil.rmtree("scratch")
    for path in [x for pattern in ("*.py", "*.html", "plots/*.png", "plots/*.svg") for x in Path().rglob(pattern)]:
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]):
        freeze()
