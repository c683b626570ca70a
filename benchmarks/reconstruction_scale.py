"""Time and peak memory of `nuvit reconstruct` at box 256, as the number of particles grows.

    python benchmarks/reconstruction_scale.py 1hzh.pdb.gz

One simulated stack of 2,000 particles is linked under many names. So the figures leave out reading from a slow disk,
and the maps mean nothing.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd
import starfile
from cryoem import NUVIT, RUNS
from measuring import run_measured, write_results

from nuvit_hf.workflows import simulate_particles

FOLDER, STACK, COUNTS = RUNS / "scale", 2000, (4000, 20_000)


def repeated(count: int) -> Path:
    """Write a STAR file of `count` particles."""
    blocks, copies = starfile.read(FOLDER / "particles.star"), []
    for copy in range(count // STACK):
        link = FOLDER / "stacks" / f"copy_{copy}.mrcs"
        link.unlink(missing_ok=True)
        link.symlink_to("particles_0001.mrcs")
        names = blocks["particles"]["rlnImageName"].str.replace("particles_0001", link.stem)
        copies.append(blocks["particles"].assign(rlnImageName=names))
    starfile.write(blocks | {"particles": pd.concat(copies)}, FOLDER / f"{count}.star")
    return FOLDER / f"{count}.star"


if __name__ == "__main__":
    if not FOLDER.exists():
        simulate_particles(sys.argv[1], FOLDER, preset="hinge", states=3, count=STACK, box_size=256, snr=0.01)
    for count in COUNTS:
        shutil.rmtree(FOLDER / "run", ignore_errors=True)
        cost = run_measured([NUVIT, "reconstruct", repeated(count), "--out", FOLDER / "run"])
        write_results("reconstruction_scale", [{"particles": count, **cost}], update=True)
