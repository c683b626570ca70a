"""The cryo-EM figures: simulate particles, run the `nuvit` command on them, and score it against the truth.

    python benchmarks/cryoem.py STRUCTURES [CASE ...]

STRUCTURES is a folder with 1hzh.pdb.gz and a folder of 100 complexes. Data and runs go to runs/cryoem, and each case's
row replaces its old one in results/cryoem_classification.csv or results/cryoem_reconstruction.csv.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measuring import run_measured, write_results
from scipy.special import softmax

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import labelled_particles
from nuvit_hf.cryoem.ceiling import ceiling_logits
from nuvit_hf.cryoem.reconstruction.scores import ring_scores
from nuvit_hf.io import read_particles
from nuvit_hf.workflows import evaluate, simulate_particles

ROOT = Path(__file__).parents[1]
RUNS = ROOT / "runs" / "cryoem"
NUVIT = Path(sys.executable).with_name("nuvit")
FAULTS = {"noise_colour": 1.0, "contrast": (0.7, 1.3), "pose_error": 2.0}
HINGE = {"preset": "hinge", "count": 20_000, "snr": 0.03}
SMALL_CHANGE = {"moving": "L:1-107,H:1-113", "hinge": "H:113-115", "swing": 40, "states": 10}
CLASSIFICATION = {f"hinge_snr_{snr}": {"preset": "hinge", "count": 50_000, "snr": snr} for snr in (0.1, 0.01)}
RECONSTRUCTION: dict[str, dict[str, Any]] = {
    "hinge": HINGE,
    "hinge_faults": HINGE | FAULTS,
    "hinge_faults_snr_0.1": HINGE | FAULTS | {"snr": 0.1},
    "rigid_faults": HINGE | FAULTS | {"preset": "mixture", "pixel_size": 6.0},
    "rigid_faults_snr_0.1": HINGE | FAULTS | {"preset": "mixture", "pixel_size": 6.0, "snr": 0.1},
    "small_change": HINGE | SMALL_CHANGE,
    "mixture": {"preset": "mixture", "count": 50_000, "snr": 0.1, "box_size": 48},
}


def simulate(structures: Path, case: str, settings: dict[str, Any]) -> tuple[Path, Path]:
    """Return the folders of the training particles and of unseen ones. Tuning used neither seed."""
    source = structures / ("complexes" if case == "mixture" else "1hzh.pdb.gz")
    folders = RUNS / case / "train", RUNS / case / "unseen"
    for folder, changes in zip(folders, ({"seed": 1}, {"seed": 2, "count": 5000}), strict=True):
        if not folder.exists():
            simulate_particles(source, folder, **settings | changes)
    return folders


def run(case: str, *arguments: object) -> tuple[Path, dict[str, float]]:
    out = RUNS / case / "run"
    shutil.rmtree(out, ignore_errors=True)
    return out, run_measured([NUVIT, *arguments, "--out", out])


def classification(case: str, train: Path, unseen: Path) -> dict[str, object]:
    out, cost = run(case, "train", train)
    scores = evaluate(out, unseen, true_volumes=unseen / "truth")
    kept = {name: scores[name] for name in ("accuracy", "ceiling_accuracy", "top5_accuracy", "ceiling_top5_accuracy")}
    return kept | {"share_of_ceiling": scores["accuracy"] / scores["ceiling_accuracy"]} | cost


def largest_correlation(latents: np.ndarray, values: np.ndarray) -> float:
    """Between any latent axis and any column of `(N, F)` values; 0 if those are constant."""
    if np.ptp(values) == 0:
        return 0.0
    return float(np.abs(np.corrcoef(latents.T, values.T)[: latents.shape[1], latents.shape[1] :]).max())


def ceiling_trustworthiness(folder: Path) -> float | str:
    """The score of a hinge's posterior mean on the true ring, from a matched filter that is given the true volumes."""
    angles = np.load(folder / "truth" / "particles.npz").get("hinge_angle_degrees")
    if angles is None:
        return ""
    examples = labelled_particles(read_particles(folder), ColumnChoice())
    turns = np.radians(angles[np.unique(examples.labels, return_index=True)[1]])
    logits = ceiling_logits(examples.select(np.arange(2000)), folder / "truth", torch.device("cpu"))
    posterior = softmax(logits, 1)
    return ring_scores(posterior @ np.stack([np.cos(turns), np.sin(turns)], 1), angles)["trustworthiness"]


def reconstruction(case: str, train: Path, unseen: Path) -> dict[str, object]:
    out, cost = run(case, "reconstruct", train)
    results = json.loads((out / "run.json").read_text())["results"]
    seen, fresh = (evaluate(out, folder, true_volumes=folder / "truth") for folder in (train, unseen))
    particles, latents = read_particles(train), np.load(out / "z.npy")
    contrast, view = np.load(train / "truth" / "particles.npz")["contrast"], particles.rotations[:, 2]
    nuisances = {
        "defocus": particles.defocus_u[:, None],
        "contrast": contrast[:, None],
        "view": np.column_stack([view, view**2, view * np.roll(view, 1, 1)]),
    }
    return {
        **{name: results[name] for name in ("variability_found", "evidence_standard_errors")},
        "consensus_fsc_auc": seen["consensus_fsc_auc"],
        "fsc_auc": seen["fsc_auc"],
        "unseen_fsc_auc": fresh["fsc_auc"],
        **{name: seen.get(name, "") for name in ("trustworthiness", "continuity", "neighbour_angle", "ari", "ami")},
        "ceiling_trustworthiness": ceiling_trustworthiness(train),
        **{f"{name}_correlation": largest_correlation(latents, values) for name, values in nuisances.items()},
        **cost,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structures", type=Path)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CLASSIFICATION | RECONSTRUCTION)}")
    options = parser.parse_args()
    for case in options.cases or CLASSIFICATION | RECONSTRUCTION:
        task = classification if case in CLASSIFICATION else reconstruction
        row = task(case, *simulate(options.structures, case, (CLASSIFICATION | RECONSTRUCTION)[case]))
        write_results(f"cryoem_{task.__name__}", [{"case": case, **row}], update=True)
