"""Train a checkpoint from its recipe, and write it with its card to model_cards/.

    python training/checkpoints/make.py NAME DATA

DATA is the data set for a CIFAR model, a folder of 100 PDB files for the mixture, and PDB entry 1HZH for the other
cryo-EM models. The run goes to runs/checkpoints, where it resumes after a kill. Remove model_cards/NAME first.
"""

import sys
from pathlib import Path

from safetensors.torch import load, save

from nuvit_hf import workflows
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.run_records import read_record
from nuvit_hf.report.model_card import About
from nuvit_hf.train.settings_files import read_settings
from nuvit_hf.workflows.publishing import write_model

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RUNS = ROOT / "runs" / "checkpoints"
SPLITS = {"train": {"count": 100_000, "seed": 11}, "test": {"count": 5000, "seed": 12}}
HINGE, MIXTURE = {"preset": "hinge", "snr": 0.03}, {"preset": "mixture", "snr": 0.1, "box_size": 48}
LARGEST_WEIGHTS = 3.9e6  # bytes


def _trained(name: str, data: str | Path) -> Path:
    run, recipe = RUNS / name, HERE / f"{name}.yaml"
    if "results" in (read_record(run) or {}):
        return run
    if "reconstruction" in name:
        workflows.reconstruct(data, run, recipe)
    else:
        workflows.train(data, run, recipe)
    return run


def _halve(weights: Path) -> None:
    """Store the matrices in float16. They still load as float32, which the config names."""
    tensors = {name: x.half() if x.ndim > 1 else x for name, x in load(weights.read_bytes()).items()}
    weights.write_bytes(save(tensors, {"format": "pt"}))


def make(name: str, data: str) -> None:
    out = ROOT / "model_cards" / name
    refuse_existing(out)
    about, simulation = read_settings(HERE / f"{name}.about.yaml", About, name), MIXTURE if "mixture" in name else HINGE
    particles = RUNS / str(simulation["preset"])
    if is_simulated := "cryoem" in name:
        for split, settings in SPLITS.items():
            if not (particles / split).exists():
                workflows.simulate_particles(data, particles / split, **simulation, **settings)
    run = _trained(name, particles / "train" if is_simulated else data)
    if is_simulated:
        truth = particles / "test" / "truth" if simulation is HINGE else None  # its ceiling is one with poses
        scores = workflows.evaluate(run, particles / "test", true_volumes=truth)
        about.results = {"test": {metric: value for metric, value in scores.items() if isinstance(value, float)}}
    with atomic_path(out) as folder:
        write_model(run, folder, name, about, with_code=False)
        if (weights := folder / "model.safetensors").stat().st_size > LARGEST_WEIGHTS:
            _halve(weights)


if __name__ == "__main__":
    make(*sys.argv[1:])
