"""`nuvit reconstruct` in one process and in two, and beside another checkout, on 20,000 particles at box 128.

    python benchmarks/reconstruction_processes.py 1hzh.pdb.gz [--other CHECKOUT]

The particles are a simulated hinge. Each time is a whole command's, with start-up and the analysis.
"""

import argparse
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import run_measured, write_results

from nuvit_hf.io.run_records import read_record
from nuvit_hf.workflows import simulate_particles

ROOT = Path(__file__).resolve().parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def measure(checkout: Path, processes: int, threads: int, particles: Path) -> dict[str, object]:
    out = particles.with_name("run")
    shutil.rmtree(out, ignore_errors=True)
    # Python finds the package in the working folder first. torchrun gives each process one thread unless told.
    setting = [f"OMP_NUM_THREADS={threads}"] if processes == 1 else ["--unset=OMP_NUM_THREADS"]
    python = [
        "env",
        f"--chdir={checkout}",
        *setting,
        "CUDA_VISIBLE_DEVICES=",
        sys.executable,
        *(TORCHRUN if processes > 1 else []),
    ]
    cost = run_measured([*python, "-m", "nuvit_hf", "reconstruct", particles, "--out", out])
    loss = [entry["eval_loss"] for entry in read_record(out)["history"] if "eval_loss" in entry][-1]
    code = "this checkout" if checkout == ROOT else checkout.name
    return {"code": code, "processes": processes, "threads_each": threads, **cost, "validation_loss": loss}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structure", type=Path)
    parser.add_argument("--other", type=Path, help="a checkout of another commit, in a folder named after it")
    options = parser.parse_args()
    cases = [(ROOT, 1, 1), (ROOT, 2, 1), (ROOT, 1, 2)]
    if options.other:
        cases += [(options.other.resolve(), 1, threads) for threads in (1, 2)]
    (ROOT / "runs").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=ROOT / "runs") as folder:
        data = Path(folder, "particles")
        simulate_particles(options.structure, data, preset="hinge", states=20, count=20_000, box_size=128, snr=0.05)
        write_results("reconstruction_processes", [measure(*case, data) for case in cases])
