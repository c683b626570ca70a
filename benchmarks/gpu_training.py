"""The paper's own model at full size on a GPU, beside rivals of its size with the same recipe, and beside our default.

    python benchmarks/gpu_training.py lattices|cifar10 DATA [--epochs N] [--seed N] [--only NAME ...] [--out FOLDER]

DATA is the output of `nuvit simulate lattices --seed 21`, or CIFAR-10 in gray. The runs share the card, each in a
process of its own, so their seconds say nothing of speed. Each adds a row to gpu_training_CARD.csv as it ends.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from measuring import RESULTS, card_name, write_results

from nuvit_hf import workflows
from nuvit_hf.io.run_records import read_record
from nuvit_hf.train.hardware import choose_device
from nuvit_hf.train.saved_models import load_any_model

RECIPES = Path(__file__).resolve().parents[1] / "training" / "paper"
_OF_SPECTRA = dict.fromkeys(("representation", "num_shells", "num_angles", "max_frequency"))
# What each changes in the paper's model. None takes a setting away.
ENCODERS: dict[str, dict[str, Any]] = {
    "nuvit_s": {},
    "cartesian_vit_s": {"grid_kind": "cartesian", "max_frequency": 1.0},
    "pixel_vit_s": _OF_SPECTRA | {"token_kind": "pixels"},
    "mlp": _OF_SPECTRA | {"token_kind": "pixels", "patch_size": 128, "pooling": "mean"},
    "packets_s": _OF_SPECTRA | {"token_kind": "wave_packets", "image_size": 32, "patch_size": None},
    "default": {},
}


def recipe_of(study: str, name: str, epochs: float | None) -> dict[str, Any]:
    """Return the paper's recipe for this encoder, in bfloat16. The "default" is what `nuvit train` chooses alone."""
    if name == "default":
        return {}
    recipe = yaml.safe_load((RECIPES / f"{study}.yaml").read_text())
    recipe["model"] = {key: value for key, value in (recipe["model"] | ENCODERS[name]).items() if value is not None}
    recipe["training"] |= {"precision": "bfloat16", "epochs": epochs or recipe["training"]["epochs"]}
    return recipe | {"data": {"refit": False}}


def train(options: argparse.Namespace, name: str) -> dict[str, object]:
    """Train one encoder, and return its row."""
    torch.set_num_threads(2)
    with TemporaryDirectory() as scratch:
        run, start = Path(scratch) / "run", time.perf_counter()
        recipe = recipe_of(options.study, name, options.epochs)
        scores = workflows.train(options.data, run, recipe, seed=options.seed, device=options.device)
        model, record = load_any_model(run)[0], read_record(run)
    return {
        "run": f"{options.study}: {name}, seed {options.seed}",
        "tokens": model.config.token_kind,
        "parameters": model.num_parameters(),
        "epochs": record["recipe"]["training"]["epochs"],
        "last_training_loss": [entry["loss"] for entry in record["history"] if "loss" in entry][-1],
        **{f"{split}_accuracy": scores[split]["accuracy"] for split in ("validation", "test")},
        "seconds": time.perf_counter() - start,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=("lattices", "cifar10"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=float, help="in place of the paper's 100")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    with ProcessPoolExecutor(len(arguments.only), multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(train, arguments, name) for name in arguments.only]
        for done in as_completed(runs):
            if not done.exception():
                write_results(f"gpu_training_{card_name(device)}", [done.result()], True, device, arguments.out)
    for done in runs:
        done.result()  # raises any failure, now that the other rows are safe
