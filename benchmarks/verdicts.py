"""Whether `nuvit reconstruct`, with no option, tells the truth about junk, variability and states.

    OMP_NUM_THREADS=1 python benchmarks/verdicts.py STRUCTURES BETAGAL.star [CASE...]

STRUCTURES holds 1hzh.pdb.gz and complexes/. BETAGAL.star is a refinement of real, rigid particles at box 64, whose
poses used nothing beyond 14 Å. A "planted" case adds a ball of protein of so many kDa to half of its images.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np
from measuring import write_results
from scipy import fft
from sklearn.metrics import f1_score

from nuvit_hf import workflows
from nuvit_hf.io import read_particles
from nuvit_hf.simulate.particles.microscope import contrast_transfer
from nuvit_hf.simulate.particles.table import Junk

FAULTS = {"count": 10_000, "ice": 1.0, "align": True}
TWO_STATES = FAULTS | {"preset": "hinge", "states": 2}
SIMULATED = {
    "rigid": FAULTS | {"snr": 0.05, "pixel_size": 4.0, "junk": 0.2},
    "rigid_pose_errors": FAULTS | {"snr": 0.05, "pixel_size": 4.0, "align": False, "pose_error": 4.5},
    "domain": TWO_STATES | {"moving": "L:1-107,H:1-113", "hinge": "H:113-115", "swing": 60, "shares": (0.6, 0.4)},
    "rare": TWO_STATES | {"swing": 90, "shares": (0.99, 0.01)},
}
REAL = {"real": 0, "planted_100": 100, "planted_30": 30}
SEEDS = (101, 102, 103)  # none was used in tuning


def verdict(star: Path, run: Path, has_state: np.ndarray | None, is_junk: np.ndarray | None) -> dict[str, object]:
    """Run, and score the cluster that is most like the `(N,)` particles that have a state, among those kept."""
    results = workflows.reconstruct(star, run)
    clusters = np.load(run / "analysis" / "clusters.npy")
    names = ("variability_found", "evidence_standard_errors", "latent_axes", "junk_particles", "smallest_change_kda")
    row = {name: results[name] for name in names} | {"states": len(results["states"])}
    row |= dict.fromkeys(("f1", "population", "true_population", "junk_found", "good_lost"), "")
    if has_state is not None and results["states"]:
        counted = clusters > 0 if is_junk is None else ~is_junk
        scores = [f1_score(has_state[counted], clusters[counted] == x) for x in range(1, clusters.max() + 1)]
        state = results["states"][min(int(np.argmax(scores)), len(results["states"]) - 1)]
        row |= {"f1": max(scores), "population": state["population"], "true_population": has_state[counted].mean()}
    if is_junk is not None:
        row |= {"junk_found": (clusters[is_junk] == 0).mean() if is_junk.any() else ""}
        row |= {"good_lost": (clusters[~is_junk] == 0).mean()}
    return row


def simulated(structures: Path, case: str, seed: int, scratch: Path) -> dict[str, object]:
    settings = SIMULATED[case]
    source = structures / ("1hzh.pdb.gz" if "states" in settings else "complexes/2ajf.pdb.gz")
    other = structures / "complexes/1ahw.pdb.gz" if "junk" in settings else None
    star = workflows.simulate_particles(source, scratch / "data", seed=seed, junk_structure=other, **settings)
    classes = read_particles(star).column("rlnClassNumber")
    is_junk = np.isin(np.load(star.parent / "truth" / "particles.npz")["junk_kind"], (Junk.EMPTY, Junk.OTHER_PROTEIN))
    return verdict(star, scratch / "run", classes == 2 if "states" in settings else None, is_junk)


def planted(star: Path, kda: float, chosen: np.ndarray, folder: Path) -> Path:
    """Copy the project, adding to the chosen images a ball beside the molecule, as dense as its map's bright voxels."""
    particles, size = read_particles(star), 64
    workflows.backproject(star, folder / "map", box_size=32)
    density = mrcfile.read(folder / "map" / "map.mrc")
    volume = 1000 * kda / 0.81  # in Å³
    mass = density[density > density.max() / 2].mean() * volume / particles.pixel_size[0] ** 3
    frequencies = (
        np.stack(np.meshgrid(fft.rfftfreq(size), fft.fftfreq(size)), -1).reshape(-1, 2) / particles.pixel_size[0]
    )
    turns = 2 * np.pi * (3 * volume / 4 / np.pi) ** (1 / 3) * np.linalg.norm(frequencies, axis=1) + 1e-3
    shape = 3 * (np.sin(turns) - turns * np.cos(turns)) / turns**3
    places = particles.rotations[:, :2] @ [35.0, 45.0, 55.0] + (size / 2 - particles.shifts) * particles.pixel_size[0]
    defocus = np.stack([particles.defocus_u, particles.defocus_v, particles.defocus_angle], 1)
    optics = (x[0] for x in (particles.voltage, particles.spherical_aberration, particles.amplitude_contrast))
    spectra = (
        mass * shape * contrast_transfer(frequencies, defocus, *optics) * np.exp(-2j * np.pi * places @ frequencies.T)
    )
    images = (
        particles.read_images(particles.rows)
        + fft.irfft2(spectra.reshape(-1, size, size // 2 + 1)) * chosen[:, None, None]
    )
    for name in set(particles.image_path):
        own = particles.image_path == name
        stack = np.zeros((particles.image_index[own].max() + 1, size, size), np.float32)
        stack[particles.image_index[own]] = images[own]
        (folder / name).parent.mkdir(exist_ok=True)
        mrcfile.write(folder / name, stack)
    (folder / star.name).write_bytes(star.read_bytes())
    return folder / star.name


def agreement(star: Path, out: Path, **selection: object) -> float:
    """Return the mean FSC of these particles' half maps from 12 to 8 Å, which their alignment did not see."""
    workflows.backproject(star, out, check_poses=False, **selection)
    curve = np.array(workflows.fsc(*sorted(out.glob("half*.mrc")), mask=out.parent / "run" / "mask.mrc")["fsc"])
    resolutions = read_particles(star).width_angstrom / np.arange(len(curve)).clip(1)
    return float(curve[(resolutions <= 12) & (resolutions >= 8)].mean())


def real(star: Path, kda: float, scratch: Path) -> dict[str, object]:
    if kda:
        chosen = np.random.default_rng(0).random(len(read_particles(star))) < 0.5
        return verdict(planted(star, kda, chosen, scratch), scratch / "run", chosen, None)
    row, kept = verdict(star, scratch / "run", None, None), {"run": scratch / "run", "no_junk": True}
    subsets = {"all": {}, "kept": kept, "junk": kept | {"complement": True}}
    write_results("real_junk", [{"particles": x, "fsc": agreement(star, scratch / x, **y)} for x, y in subsets.items()])
    return row


if __name__ == "__main__":
    for case in sys.argv[3:] or (*REAL, *SIMULATED):
        rows = []
        for seed in SEEDS if case in SIMULATED else ("",):
            with TemporaryDirectory() as folder:
                if isinstance(seed, int):
                    row = simulated(Path(sys.argv[1]), case, seed, Path(folder))
                else:
                    row = real(Path(sys.argv[2]), REAL[case], Path(folder))
            rows.append({"case": case, "seed": seed, **row})
        write_results("verdicts", rows, update=True)
