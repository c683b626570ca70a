"""Train a checkpoint from its recipe, and write it with its card to model_cards/.

    python training/checkpoints/make.py NAME DATA

DATA is the data set for a CIFAR model, and PDB entry 1HZH for a cryo-EM one. The run goes to runs/checkpoints, where
it resumes after a kill. Remove model_cards/NAME first. A model with a recipe NAME.first.yaml has two stages.
"""

import sys
from pathlib import Path

from nuvit_hf import workflows
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.run_records import read_record
from nuvit_hf.report.model_card import About, describe_training
from nuvit_hf.train.settings_files import read_settings
from nuvit_hf.workflows.publishing import write_model

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RUNS = ROOT / "runs" / "checkpoints"
PARTICLES = {"train": {"count": 100_000, "seed": 11}, "test": {"count": 5000, "seed": 12}}


def _trained(name: str, data: str | Path, start: Path | None = None) -> Path:
    run, recipe = RUNS / name, HERE / f"{name}.yaml"
    if "results" in (read_record(run) or {}):
        return run
    if "reconstruction" in name:
        workflows.reconstruct(data, run, recipe)
    else:
        workflows.train(data, run, recipe, from_model=start)
    return run


def make(name: str, data: str) -> None:
    out = ROOT / "model_cards" / name
    refuse_existing(out)
    about, particles = read_settings(HERE / f"{name}.about.yaml", About, name), RUNS / "particles"
    if is_simulated := "cryoem" in name:
        for split, settings in PARTICLES.items():
            if not (particles / split).exists():
                workflows.simulate_particles(data, particles / split, preset="hinge", snr=0.03, **settings)
    start = None
    if (HERE / f"{name}.first.yaml").exists():
        start = _trained(f"{name}.first", data)
        about.start = describe_training(read_record(start))
    run = _trained(name, particles / "train" if is_simulated else data, start)
    if is_simulated:
        scores = workflows.evaluate(run, particles / "test", true_volumes=particles / "test" / "truth")
        about.results = {"test": {metric: value for metric, value in scores.items() if isinstance(value, float)}}
    with atomic_path(out) as folder:
        write_model(run, folder, f"model_cards/{name}", about, with_code=False)


if __name__ == "__main__":
    make(*sys.argv[1:])
