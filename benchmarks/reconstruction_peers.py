"""Run cryoDRGN and RECOVAR on one CPU core, on the same simulated particles.

    python benchmarks/reconstruction_peers.py [cryodrgn|recovar] [--structure 1hzh.pdb.gz]

Each peer is installed from PyPI in an environment of its own. Its consensus map is checked against the truth before
the long run starts. RECOVAR gets the true mask; cryoDRGN takes none. The particles go to runs/peers/data, and
runs/peers/NAME gets:

    z.npy            the latents, in the order of the STAR file's rows
    maps/000.mrc...  the maps at the latent of the first particle of classes 1, 6, 11, ..., 96
    maps-unfiltered  RECOVAR only: the same maps before its local-resolution filter
    consensus.mrc    cryoDRGN's backproject_voxel, or RECOVAR's mean map
    cost.json        CPU seconds (user + system, start-up included) and peak memory, without the consensus check
    work/            the peer's own output, and a log for each stage

Repeat the command to go on after a stop. Finished stages are skipped, and cryoDRGN resumes from its last checkpoint.
Needs Linux and about 10 GB of memory.
"""

import argparse
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import mrcfile
import numpy as np

from nuvit_hf.io import read_particles
from nuvit_hf.io.files import atomic_path
from nuvit_hf.io.maps import read_map, write_map
from nuvit_hf.workflows import simulate_particles

HERE = Path(__file__).resolve().parent
RUNS = HERE.parent / "runs" / "peers"
DATA, INPUTS = RUNS / "data", RUNS / "inputs"
STAR = DATA / "particles.star"
PARTICLES = [INPUTS / "particles.mrcs", "--poses", INPUTS / "poses.pkl", "--ctf", INPUTS / "ctf.pkl"]
MAP_CLASSES = range(1, 101, 5)
MIN_CONSENSUS_CORRELATION = 0.9
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")

CRYODRGN_VERSION, CRYODRGN_EPOCHS = "4.3.1", 25
CRYODRGN_FIT = f"--zdim 8 -n {CRYODRGN_EPOCHS} --enc-dim 256 --dec-dim 256 --no-amp --no-analysis --seed 0"
# The `cryodrgn` script imports every subcommand, and so compiles UMAP at each start. That is no cost of the method.
CRYODRGN_COMMAND = """
import argparse, importlib, logging, sys
logging.basicConfig(level=logging.INFO)
command = importlib.import_module("cryodrgn.commands." + sys.argv[1])
parser = argparse.ArgumentParser()
command.add_args(parser)
command.main(parser.parse_args(sys.argv[2:]))
"""
RECOVAR_VERSION, RECOVAR_ZDIM = "1.0.5", 10
RECOVAR_FIT = "--zdim 4,10,20 --accept-cpu --gpu-budget-gb 8"
RECOVAR_MAPS = "--n-bins 10 --maskrad-fraction 8 --gpu-budget-gb 4"


def install(name: str, *requirements: str) -> Path:
    """Make an environment that holds the requirements, and return its Python."""
    environment = HERE / ".peers" / name
    python, record = environment / "bin" / "python", environment / "installed.txt"
    if not record.exists():
        pip = [python, "-m", "pip"]
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([*pip, "install", *requirements], check=True)
        record.write_bytes(subprocess.check_output([*pip, "freeze"]))
    return python


def install_cryodrgn() -> Path:
    return install("cryodrgn", f"cryodrgn=={CRYODRGN_VERSION}", "torch==2.13.0")


def write_inputs() -> None:
    """Convert the STAR file to a stack and cryoDRGN's pickles, which both peers read. Both mend RELION's sign."""
    particles = read_particles(STAR)
    ctf_columns = (
        *(particles.box_size, particles.pixel_size, particles.defocus_u, particles.defocus_v, particles.defocus_angle),
        *(particles.voltage, particles.spherical_aberration, particles.amplitude_contrast, particles.phase_shift),
    )
    box_fractions = particles.shifts / particles.box_size[:, None]
    poses = particles.rotations.astype(np.float32), box_fractions.astype(np.float32)
    with atomic_path(INPUTS) as folder:
        folder.mkdir()
        with mrcfile.new(folder / "particles.mrcs", particles.read_images(range(len(particles)))) as stack:
            stack.set_image_stack()
            stack.voxel_size = particles.pixel_size[0]
        (folder / "poses.pkl").write_bytes(pickle.dumps(poses))
        (folder / "ctf.pkl").write_bytes(pickle.dumps(np.column_stack(ctf_columns).astype(np.float32)))


def run_stage(out: Path, stage: str, command: Sequence[object], *, resumes: bool = False) -> dict[str, float]:
    """Run a command unless it has finished before, and return its cost. If it `resumes`, earlier tries count too."""
    record, log = out / "work" / f"{stage}.json", out / "work" / f"{stage}.log"
    tries = json.loads(record.read_text()) if record.exists() else []
    if not tries or tries[-1]["exit_code"] != 0:
        print(f"{out.name}: {stage}, logged in {log}", flush=True)
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a") as file:
            child = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, env=os.environ | ONE_THREAD)
        # Outlive the child when stopped, so that its time is recorded.
        stops = signal.SIGINT, signal.SIGTERM
        handlers = [signal.signal(stop, lambda *_: os.kill(child.pid, signal.SIGTERM)) for stop in stops]
        _, status, usage = os.wait4(child.pid, 0)
        for stop, handler in zip(stops, handlers, strict=True):
            signal.signal(stop, handler)
        child.returncode = os.waitstatus_to_exitcode(status)
        cost = {"cpu_seconds": usage.ru_utime + usage.ru_stime, "peak_gb": usage.ru_maxrss * 1024 / 1e9}
        tries = [*(tries if resumes else []), {**cost, "exit_code": child.returncode}]
        record.write_text(json.dumps(tries, indent=2))
        if child.returncode != 0:
            sys.exit(f"{out.name}: {stage} ended with code {child.returncode}. See {log}.")
    return {"cpu_seconds": sum(t["cpu_seconds"] for t in tries), "peak_gb": max(t["peak_gb"] for t in tries)}


def copy_map(source: Path, target: Path) -> None:
    """Copy a peer's map, with the particles' pixel size in its header."""
    target.unlink(missing_ok=True)
    write_map(target, read_map(source).density, read_map(DATA / "truth" / "mask.mrc").pixel_size)


def keep_consensus(source: Path, out: Path) -> None:
    """Stop unless the map matches the mean true volume: a wrong sign, size, hand or shift would void the run."""
    truth = np.mean([read_map(path).density for path in (DATA / "truth").glob("volume_*.mrc")], axis=0)
    correlation = np.corrcoef(read_map(source).density.ravel(), truth.ravel())[0, 1]
    print(f"{out.name}: the consensus correlates {correlation:.3f} with the mean true volume", flush=True)
    if not correlation >= MIN_CONSENSUS_CORRELATION:
        sys.exit(f"{source} does not match the truth. Check the conventions of the files in {INPUTS}.")
    copy_map(source, out / "consensus.mrc")


def keep_latents(latents: np.ndarray, out: Path) -> Path:
    """Save all the latents, and return a text file of those at which maps are made."""
    np.save(out / "z.npy", latents)
    classes = read_particles(STAR).column("rlnClassNumber")
    points = out / "work" / "map_latents.txt"
    np.savetxt(points, latents[[np.flatnonzero(classes == number)[0] for number in MAP_CLASSES]])
    return points


def keep_maps(source: Path, name_format: str, target: Path) -> None:
    for index in range(len(MAP_CLASSES)):
        copy_map(source / name_format.format(index), target / f"{index:03d}.mrc")


def write_cost(out: Path, version: str, fit: dict[str, float], maps: dict[str, float], **settings: str) -> None:
    cost = {
        "version": version,
        "fit_cpu_seconds": fit["cpu_seconds"],
        "maps_cpu_seconds": maps["cpu_seconds"],
        "peak_gb": max(fit["peak_gb"], maps["peak_gb"]),
        "fit_peak_gb": fit["peak_gb"],
        "maps_peak_gb": maps["peak_gb"],
        "settings": settings,
    }
    (out / "cost.json").write_text(json.dumps(cost, indent=2) + "\n")
    print(json.dumps(cost, indent=2))


def run_cryodrgn(out: Path) -> None:
    cryodrgn = [install_cryodrgn(), "-P", "-c", CRYODRGN_COMMAND]
    mean, model, states = (out / "work" / stage for stage in ("consensus", "fit", "maps"))

    run_stage(out, "consensus", [*cryodrgn, "backproject_voxel", *PARTICLES, "--no-half-maps", "-o", mean])
    keep_consensus(mean / "backproject.mrc", out)

    # The last epoch's checkpoint cannot be resumed from.
    checkpoints = [path for epoch in range(1, CRYODRGN_EPOCHS) if (path := model / f"weights.{epoch}.pkl").exists()]
    resume = ["--load", checkpoints[-1]] if checkpoints else []
    command = [*cryodrgn, "train_vae", *PARTICLES, *CRYODRGN_FIT.split(), *resume, "-o", model]
    fit = run_stage(out, "fit", command, resumes=bool(resume))
    with (model / "z.pkl").open("rb") as file:
        points = keep_latents(pickle.load(file), out)

    command = [*cryodrgn, "eval_vol", model / "weights.pkl", "-c", model / "config.yaml", "--zfile", points]
    maps = run_stage(out, "maps", [*command, "--vol-start-index", 0, "-o", states])
    keep_maps(states, "vol_{:03d}.mrc", out / "maps")
    write_cost(out, CRYODRGN_VERSION, fit, maps, train_vae=CRYODRGN_FIT, mask="none", consensus="backproject_voxel")


def run_recovar(out: Path) -> None:
    recovar = [install("recovar", f"recovar=={RECOVAR_VERSION}"), "-P", HERE / "corrected_recovar.py"]
    mean, model, states = (out / "work" / stage for stage in ("consensus", "fit", "maps"))
    pipeline = [*recovar, "pipeline", *PARTICLES, "--mask", DATA / "truth" / "mask.mrc", *RECOVAR_FIT.split()]
    # JAX ignores the thread limits, and sizes its pools by the cores that it may use.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    run_stage(out, "consensus", [*pipeline, "--only-mean", "-o", mean])
    keep_consensus(mean / "output" / "volumes" / "mean.mrc", out)

    fit = run_stage(out, "fit", [*pipeline, "-o", model])
    points = keep_latents(np.load(model / "model" / f"zdim_{RECOVAR_ZDIM}" / "latent_coords.npy"), out)

    command = [*recovar, "compute_state", model, "--latent-points", points, *RECOVAR_MAPS.split(), "-o", states]
    maps = run_stage(out, "maps", command)
    keep_maps(states, "state{:03d}.mrc", out / "maps")
    keep_maps(states, "state{:03d}_unfil.mrc", out / "maps-unfiltered")
    write_cost(
        out,
        RECOVAR_VERSION,
        fit,
        maps,
        pipeline=RECOVAR_FIT,
        compute_state=RECOVAR_MAPS,
        latents=f"zdim {RECOVAR_ZDIM}",
        mask="true",
        consensus="mean map",
        correction="rotations scaled by the oversampling in the CPU projector",
    )


def main() -> None:
    peers = {"cryodrgn": run_cryodrgn, "recovar": run_recovar}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", nargs="?", choices=peers, help="default: both, one after the other")
    parser.add_argument("--structure", type=Path, default="1hzh.pdb.gz", help="PDB entry 1HZH, for the first run")
    arguments = parser.parse_args()

    if not DATA.exists():
        simulate_particles(arguments.structure, DATA, preset="hinge", count=6000, box_size=32, snr=0.1, seed=0)
    if not INPUTS.exists():
        write_inputs()
    for name in [arguments.peer] if arguments.peer else peers:
        peers[name](RUNS / name)


if __name__ == "__main__":
    main()
