"""`nuvit reconstruct` beside RELION's 3D classification without alignment, which is what one runs without a GPU.

    OMP_NUM_THREADS=1 python benchmarks/relion_classification.py 1hzh.pdb.gz

Both get 12,000 simulated hinge particles with a tenth of junk. A good particle's error is the angle between its true
state and the mean of its class. RELION's result is kept in runs/relion_classification, as it takes long.
"""

import contextlib
import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
from measuring import run_measured, write_results

from nuvit_hf import workflows
from nuvit_hf.io import read_particles

FOLDER = Path(__file__).parents[1] / "runs" / "relion_classification"
RELION = (
    "relion_refine --i particles.star --ref reference/map_filtered.mrc --o relion/class --K 10 --skip_align --iter 25 "
    "--tau2_fudge 4 --ini_high 30 --particle_diameter 300 --ctf --ctf_corrected_ref --flatten_solvent --zero_mask "
    "--norm --scale --preread_images --random_seed 1"
)


def scores(classes: np.ndarray) -> dict[str, float]:
    truth = np.load("truth/particles.npz")
    good = truth["junk_kind"] == 0
    turns = np.exp(2j * np.pi * truth["class_number"] / truth["class_number"].max())
    means = {number: turns[good & (classes == number)].sum() for number in np.unique(classes)}
    errors = np.angle(turns * np.conj([means[number] for number in classes]), deg=True)[good]
    in_junk_class = np.isin(classes, [number for number in means if good[classes == number].mean() < 0.5])
    found = {"median_error_degrees": np.median(np.abs(errors)), "junk_set_apart": in_junk_class[~good].mean()}
    return {"classes": len(means)} | {name: float(value) for name, value in found.items()}


def relion() -> dict[str, object]:
    if not (done := Path("relion/cost.json")).exists():
        done.parent.mkdir(exist_ok=True)
        done.write_text(json.dumps(run_measured(shlex.split(RELION))))
    found, given = read_particles("relion/class_it025_data.star"), read_particles("particles.star")
    classes = dict(zip(found.column("rlnImageName"), found.column("rlnClassNumber"), strict=True))
    ordered = np.array([classes[name] for name in given.column("rlnImageName")])
    return {"method": "RELION", **scores(ordered), **json.loads(done.read_text())}


def nuvit() -> list[dict[str, object]]:
    shutil.rmtree("nuvit", ignore_errors=True)
    cost = run_measured([sys.executable, "-m", "nuvit_hf", "reconstruct", "particles.star", "--out", "nuvit"])
    workflows.analyze("nuvit", "nuvit/nine", clusters=9)  # with the junk, as many classes as RELION has
    folders = {"NUViT": "analysis", "NUViT, --clusters 9": "nine"}
    return [{"method": name, **scores(np.load(f"nuvit/{x}/clusters.npy")), **cost} for name, x in folders.items()]


if __name__ == "__main__":
    if not FOLDER.exists():
        workflows.simulate_particles(sys.argv[1], FOLDER, preset="hinge", count=12_000, junk=0.1, seed=41)
        workflows.backproject(FOLDER / "particles.star", FOLDER / "reference")
    with contextlib.chdir(FOLDER):
        write_results("relion_classification", [relion(), *nuvit()])
