"""Run `nuvit reconstruct` on the particles and mask of reconstruction_peers.py, and score it beside each finished peer.

Run it on one core, as the peers are: OMP_NUM_THREADS=1 python benchmarks/reconstruction_comparison.py
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from cryoem import NUVIT
from measuring import run_measured, write_results
from reconstruction_peers import DATA, MAP_CLASSES, RUNS, keep_latents

from nuvit_hf.cryoem.reconstruction.scores import latent_scores, true_volumes
from nuvit_hf.io import read_particles
from nuvit_hf.io.maps import read_map
from nuvit_hf.metrics.fsc import per_image_fsc_auc

TRUTH = DATA / "truth"
MASK = torch.from_numpy(read_map(TRUTH / "mask.mrc").density)


def run_nuvit(out: Path) -> None:
    """Leave what the peers leave."""
    shutil.rmtree(out, ignore_errors=True)
    fit = run_measured([NUVIT, "reconstruct", DATA, "--mask", TRUTH / "mask.mrc", "--out", out / "work"])
    points = keep_latents(np.load(out / "work" / "z.npy"), out)
    maps = run_measured([NUVIT, "volumes", out / "work", "--z", points, "--out", out / "maps"])
    shutil.copy(out / "work" / "consensus.mrc", out)
    cost = {"fit_cpu_seconds": fit["cpu_seconds"], "maps_cpu_seconds": maps["cpu_seconds"], "peak_gb": fit["peak_gb"]}
    (out / "cost.json").write_text(json.dumps(cost))


def map_scores(paths: Iterable[Path]) -> dict[str, float]:
    """Score a map for each of `MAP_CLASSES`, as it is and under the true mask, which not every method was given."""
    maps, truths = [torch.from_numpy(read_map(path).density) for path in paths], list(true_volumes(TRUTH, MAP_CLASSES))
    masked = ([density * MASK for density in group] for group in (maps, truths))
    return {"fsc_auc": per_image_fsc_auc(maps, truths), "masked_fsc_auc": per_image_fsc_auc(*masked)}


if __name__ == "__main__":
    run_nuvit(RUNS / "nuvit")
    labels, rows = read_particles(DATA).column("rlnClassNumber"), []
    for folder in sorted(RUNS.glob("*/maps*")):
        out = folder.parent
        floor = map_scores([out / "consensus.mrc"] * len(MAP_CLASSES))
        cost, latents = (
            json.loads((out / "cost.json").read_text()),
            latent_scores(np.load(out / "z.npy"), labels, TRUTH),
        )
        rows.append(
            {
                "method": out.name + folder.name.removeprefix("maps"),
                **map_scores(sorted(folder.glob("*.mrc"))),
                **{f"consensus_{name}": value for name, value in floor.items()},
                **{name: latents[name] for name in ("trustworthiness", "continuity", "neighbour_angle")},
                **{name: cost[name] for name in ("fit_cpu_seconds", "maps_cpu_seconds", "peak_gb")},
            }
        )
    write_results("reconstruction_peers", rows, update=True)
