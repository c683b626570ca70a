"""`nuvit backproject` beside `relion_reconstruct`, on one core each: speed, and agreement on real particles.

    OMP_NUM_THREADS=1 python benchmarks/relion_backprojection.py 1hzh.pdb.gz BETAGAL.star

For speed, 50,000 simulated particles at box 128. RELION makes one map, on one thread, as it has no more. Its times are
the same for any molecule, so D2 is forced on one that lacks it. BETAGAL.star is as for verdicts.py.
"""

import contextlib
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np
from measuring import run_measured, write_results

from nuvit_hf import workflows
from nuvit_hf.io import read_particles

RELION = ["relion_reconstruct", "--i", "particles.star", "--ctf"]


def speed(structure: Path, folder: Path) -> None:
    workflows.simulate_particles(structure, folder, count=50_000, box_size=128, snr=0.03)
    rows = []
    with contextlib.chdir(folder):
        for group in ("C1", "D2"):
            command = ["backproject", "particles.star", "--out", group, "--symmetry", group]
            ours = run_measured([sys.executable, "-m", "nuvit_hf", *command, *["--no-check-poses"] * (group != "C1")])
            theirs = run_measured([*RELION, "--o", f"{group}.mrc", "--sym", group])
            costs = {f"{x}_{name}": cost[name] for x, cost in (("nuvit", ours), ("relion", theirs)) for name in cost}
            rows.append({"symmetry": group, **costs, "ratio": theirs["cpu_seconds"] / ours["cpu_seconds"]})
    write_results("relion_backprojection", rows)


def agreement(star: Path, folder: Path) -> None:
    """Write each program's mean FSC from 12 to 8 Å between half maps with D2, under one mask."""
    workflows.backproject(star, folder, symmetry="D2")
    (folder / "particles.star").write_bytes(star.read_bytes())
    particles, rows = read_particles(star), []
    for name in set(particles.image_path):  # RELION 3.1 reads no float16
        (folder / name).parent.mkdir(exist_ok=True)
        mrcfile.write(folder / name, mrcfile.read(star.parent / name).astype(np.float32))
    for half in "12":
        options = ["--sym", "D2", "--subset", half, "--o", f"relion{half}.mrc"]
        subprocess.run([*RELION, *options], cwd=folder, check=True, capture_output=True)
    for method, stem in (("NUViT", "half"), ("RELION", "relion")):
        curve = np.array(
            workflows.fsc(folder / f"{stem}1.mrc", folder / f"{stem}2.mrc", mask=folder / "mask.mrc")["fsc"]
        )
        resolutions = particles.width_angstrom / np.arange(len(curve)).clip(1)
        rows.append({"method": method, "fsc": float(curve[(resolutions <= 12) & (resolutions >= 8)].mean())})
    write_results("real_symmetry", rows)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        agreement(Path(sys.argv[2]).absolute(), Path(scratch, "real"))
        speed(Path(sys.argv[1]), Path(scratch, "simulated"))
