"""`nuvit backproject` beside cryoDRGN's `backproject_voxel`, on the same simulated particles of a rigid antibody.

    OMP_NUM_THREADS=1 python benchmarks/backprojection.py 1hzh.pdb.gz

Both run as whole commands with their defaults, on one thread: start-up, the map, two half maps, their FSC and its plot.
cryoDRGN's conversion of the STAR file to pickles is left off the clock. Data and maps go to runs/backprojection.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from measuring import run_measured, write_results
from reconstruction_peers import CRYODRGN_COMMAND, CRYODRGN_VERSION, ONE_THREAD, install_cryodrgn

from nuvit_hf.io.maps import read_map
from nuvit_hf.metrics.fsc import fsc, fsc_auc
from nuvit_hf.models.particle_slicing import taper
from nuvit_hf.workflows import simulate_particles

RUNS = Path(__file__).resolve().parents[1] / "runs" / "backprojection"
NUVIT = Path(sys.executable).with_name("nuvit")
CASES = ((1000, 64), (3000, 128))  # particles, box
FIELD_OF_VIEW_ANGSTROM, SNR = 384, 0.03


def prepare(structure: Path, count: int, box_size: int, cryodrgn: list[object]) -> Path:
    """Return the folder of the simulated particles, with cryoDRGN's pickles in it."""
    data = RUNS / f"{count}_at_{box_size}" / "data"
    if not data.exists():
        settings = {"count": count, "box_size": box_size, "pixel_size": FIELD_OF_VIEW_ANGSTROM / box_size}
        simulate_particles(structure, data, preset="mixture", snr=SNR, seed=1, **settings)
    for name in ("pose", "ctf"):
        if not (pickle := data / f"{name}.pkl").exists():
            subprocess.run([*cryodrgn, f"parse_{name}_star", data / "particles.star", "-o", pickle], check=True)
    return data


def scores(path: Path, truth: Path, is_dimmed: bool) -> dict[str, float]:
    """Return a map's FSC-AUC against the true one, over the whole box and under the true mask.

    Trilinear insertion dims a map, and its noise, away from the centre. NUViT undoes that and cryoDRGN does not, so the
    "dimmed" scores give both maps cryoDRGN's dimming.
    """
    found, true, mask = (
        torch.from_numpy(read_map(file).density) for file in (path, truth / "volume_001.mrc", truth / "mask.mrc")
    )
    maps = {"": found, "dimmed_": found if is_dimmed else found * taper(len(found), len(found), found.device)}
    return {
        f"{dimmed}{masked}fsc_auc": float(fsc_auc(fsc(density * weights, true * weights)))
        for dimmed, density in maps.items()
        for masked, weights in (("", 1), ("masked_", mask))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structure", type=Path, help="PDB entry 1HZH")
    structure = parser.parse_args().structure
    os.environ.update(ONE_THREAD)
    cryodrgn = [install_cryodrgn(), "-P", "-c", CRYODRGN_COMMAND]

    rows = []
    for count, box_size in CASES:
        data = prepare(structure, count, box_size, cryodrgn)
        star, pickles = data / "particles.star", ["--poses", data / "pose.pkl", "--ctf", data / "ctf.pkl"]
        methods = {
            "NUViT": ([NUVIT, "backproject", star, "--out"], "map.mrc"),
            f"cryoDRGN {CRYODRGN_VERSION}": ([*cryodrgn, "backproject_voxel", star, *pickles, "-o"], "backproject.mrc"),
        }
        for method, (command, name) in methods.items():
            out = data.with_name(method.split()[0].lower())
            shutil.rmtree(out, ignore_errors=True)
            cost = run_measured([*command, out])
            del cost["seconds"]  # the wall clock also counts the machine's other jobs
            case = {"method": method, "particles": count, "box_size": box_size, "snr": SNR}
            rows.append(case | cost | scores(out / name, data / "truth", is_dimmed=method != "NUViT"))
    write_results("backprojection", rows)


if __name__ == "__main__":
    main()
