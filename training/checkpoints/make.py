"""Train a checkpoint from its recipe, and write it with its card to model_cards/.

    python training/checkpoints/make.py NAME DATA

DATA is the data set for a CIFAR model, and PDB entry 1HZH for a cryo-EM one. The run goes to runs/checkpoints, where
it resumes after a kill. Remove model_cards/NAME first.
"""

import sys
from pathlib import Path

from nuvit_hf import workflows
from nuvit_hf.io.atomic import atomic_path, refuse_existing
from nuvit_hf.report.model_card import About
from nuvit_hf.train.run_folder import read_record
from nuvit_hf.train.settings_files import read_settings
from nuvit_hf.workflows.publishing import write_model

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RUNS = ROOT / "runs" / "checkpoints"
PARTICLES = {"train": {"count": 100_000, "seed": 11}, "test": {"count": 5000, "seed": 12}}


def make(name: str, data: str) -> None:
    run, out = RUNS / name, ROOT / "model_cards" / name
    refuse_existing(out)
    about, particles = read_settings(HERE / f"{name}.about.yaml", About, name), RUNS / "particles"
    if is_simulated := "cryoem" in name:
        for split, settings in PARTICLES.items():
            if not (particles / split).exists():
                workflows.simulate_particles(data, particles / split, preset="hinge", snr=0.03, **settings)
    if "results" not in (read_record(run) or {}):
        fit = workflows.reconstruct if "reconstruction" in name else workflows.train
        fit(particles / "train" if is_simulated else data, run, HERE / f"{name}.yaml")
    if is_simulated:
        scores = workflows.evaluate(run, particles / "test", true_volumes=particles / "test" / "truth")
        about.results = {"test": {metric: value for metric, value in scores.items() if isinstance(value, float)}}
    with atomic_path(out) as folder:
        write_model(run, folder, f"model_cards/{name}", about, with_code=False)


if __name__ == "__main__":
    make(*sys.argv[1:])
