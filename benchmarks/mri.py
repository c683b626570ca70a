"""The MRI figures: `nuvit train` with no option on real slices, then that model on their simulated k-space.

    OMP_NUM_THREADS=1 python benchmarks/mri.py BRAIN_TUMOUR

BRAIN_TUMOUR holds Cheng et al.'s slices as parquet files with `image`, `label` and `fold`, with fold 5 as the test
split. The run goes to runs/mri, which must not exist yet.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import run_measured, write_results

from nuvit_hf.io.files import refuse_existing
from nuvit_hf.workflows import evaluate, simulate_mri

RUN = Path(__file__).parents[1] / "runs" / "mri"
ACQUISITIONS = [("cartesian", 1), ("radial", 1), ("cartesian", 4), ("radial", 4)]


def scored(name: str, data: str | Path) -> dict[str, object]:
    start = time.process_time()
    scores = evaluate(RUN, data)
    milliseconds = 1000 * (time.process_time() - start) / scores["count"]
    kept = {metric: scores[metric] for metric in ("count", "accuracy", "balanced_accuracy")}
    return {"input": name, **kept, "cpu_ms_each": milliseconds}


if __name__ == "__main__":
    slices = sys.argv[1]
    refuse_existing(RUN)
    cost = run_measured([sys.executable, "-m", "nuvit_hf", "train", slices, "--out", RUN])
    del cost["seconds"]  # on one thread, the CPU's seconds are an idle machine's wall time
    rows = [scored("images", slices) | {f"training_{name}": value for name, value in cost.items()}]
    for sampling, acceleration in ACQUISITIONS:
        with TemporaryDirectory(dir=RUN.parent) as scratch:
            table = simulate_mri(slices, scratch, split="test", sampling=sampling, acceleration=acceleration)
            rows.append(scored(f"simulated {sampling} k-space, {acceleration}x", table))
    write_results("mri", rows)
