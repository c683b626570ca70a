"""Time the particle readers beside cryoDRGN's, and measure peak memory while streaming a stack.

Each measurement runs in a fresh process, with imports done before its clock starts and the file in the page cache.
cryoDRGN is installed in an environment of its own. Needs Linux, and 10 GB of scratch space.
"""

import argparse
import csv
import importlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

HERE = Path(__file__).parent
PEER_PYTHON = HERE / ".peers" / "cryodrgn" / "bin" / "python"
PARTICLES_PER_STACK = 200
STREAM_BOX, STREAM_BATCH = 64, 1000


def stack_names(count: int) -> list[str]:
    return [f"Extract/job012/Movies/FoilHole_{row // PARTICLES_PER_STACK:07d}_Data.mrcs" for row in range(count)]


def write_star(path: Path, count: int) -> None:
    """Write the 18 columns and the padding of a RELION refinement's run_data.star."""
    rng = np.random.default_rng(0)
    ranges = dict.fromkeys(("CoordinateX", "CoordinateY"), (0, 4000))
    ranges |= dict.fromkeys(("DefocusU", "DefocusV"), (8000, 25000))
    ranges |= dict.fromkeys(("DefocusAngle", "AngleRot", "AngleTilt", "AnglePsi"), (0, 180))
    ranges |= dict.fromkeys(("OriginXAngst", "OriginYAngst"), (-9, 9))
    ranges |= dict.fromkeys(("PhaseShift", "NormCorrection", "MaxValueProbDistribution"), (0, 1))
    numbers = rng.uniform(*np.transpose(list(ranges.values())), size=(count, len(ranges)))
    optics = "OpticsGroup Voltage SphericalAberration AmplitudeContrast ImagePixelSize ImageSize"
    others = ["ImageName", "MicrographName", "OpticsGroup", "ClassNumber", "RandomSubset"]

    def heading(block: str, labels: list[str]) -> str:
        return f"\ndata_{block}\n\nloop_\n" + "".join(f"_rln{label} #{n}\n" for n, label in enumerate(labels, 1))

    line = "{:12.6f} " * len(ranges) + "{:06d}@{} {} {:12d} {:12d} {:12d}\n"
    with path.open("w") as file:
        file.write(heading("optics", optics.split()) + "1 300.0 2.7 0.1 1.1 256\n")
        file.write(heading("particles", [*ranges, *others]))
        for row, stack in enumerate(stack_names(count)):
            micrograph = stack.replace("Extract", "MotionCorr").removesuffix("s")
            image = row % PARTICLES_PER_STACK + 1
            file.write(line.format(*numbers[row].tolist(), image, stack, micrograph, 1, 1, row % 2 + 1))


def write_cs(path: Path, count: int) -> None:
    """Write the fields of a cryoSPARC refinement's particles."""
    rng = np.random.default_rng(0)
    floats = {"blob/psize_A": 1.1, "blob/sign": -1, "alignments3D/psize_A": 1.1, "ctf/accel_kv": 300, "ctf/cs_mm": 2.7}
    floats |= {"ctf/amp_contrast": 0.1, "ctf/phase_shift_rad": 0, "ctf/scale": 1, "ctf/bfactor": 0}
    floats |= {f"ctf/{name}": rng.uniform(8000, 25000, count) for name in ("df1_A", "df2_A")}
    floats |= {"ctf/df_angle_rad": rng.uniform(0, np.pi, count)}
    floats |= {f"alignments3D/{name}": rng.normal(size=(count, n)) for name, n in (("pose", 3), ("shift", 2))}
    floats |= {f"alignments3D/{name}": 1 for name in ("error", "resid_pow", "slice_pow", "cross_cor", "alpha")}
    integers = {"blob/idx": np.arange(count) % PARTICLES_PER_STACK, "blob/shape": np.full((count, 2), 256)}
    integers |= {"ctf/exp_group_id": 0, "alignments3D/split": np.arange(count) % 2, "alignments3D/class": 0}
    fields = {"uid": rng.integers(2**64, size=count, dtype="u8"), "blob/path": np.array(stack_names(count), "S")}
    fields |= {name: np.asarray(values, "u4") for name, values in integers.items()}
    fields |= {name: np.asarray(values, "f4") for name, values in floats.items()}
    records = np.zeros(count, [(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
    for name, values in fields.items():
        records[name] = values
    with path.open("wb") as file:
        np.save(file, records)


def write_stack(path: Path, count: int) -> None:
    import mrcfile  # which the peer lacks

    noise = np.random.default_rng(0).standard_normal((STREAM_BATCH, STREAM_BOX, STREAM_BOX), dtype=np.float32)
    with mrcfile.new_mmap(path, (count, STREAM_BOX, STREAM_BOX), mrc_mode=2) as mrc:
        offset = mrc.header.nbytes
    with path.open("r+b") as file:
        file.seek(offset)
        for start in range(0, count, STREAM_BATCH):
            noise[: count - start].tofile(file)


def nuvit_metadata(path: Path) -> Callable[[], object]:
    from nuvit_hf.io import read_particles

    for lazily_imported in ("pandas", "scipy.spatial.transform"):
        importlib.import_module(lazily_imported)
    return partial(read_particles, path)


def nuvit_stream(path: Path, shuffle: bool = False) -> Callable[[], object]:
    from nuvit_hf.io import read_particles

    importlib.import_module("nuvit_hf.models.particle_images")

    def stream() -> None:
        particles = read_particles(path)
        rows = np.random.default_rng(0).permutation(len(particles)) if shuffle else np.arange(len(particles))
        for start in range(0, len(rows), STREAM_BATCH):
            particles.read_spectra(rows[start : start + STREAM_BATCH], STREAM_BOX // 2)

    return stream


def cryodrgn_table(path: Path) -> Callable[[], object]:
    """Parse the table alone, with no poses or CTF parameters worked out."""
    from cryodrgn.starfile import Starfile

    return partial(Starfile, str(path))


def starfile_table(path: Path) -> Callable[[], object]:
    import starfile

    return partial(starfile.read, path)


def cryodrgn_commands(path: Path) -> Callable[[], object]:
    """Run the two commands that turn a .cs file into poses and CTF parameters, throwing their pickles away."""
    calls = []
    for name in ("parse_pose_csparc", "parse_ctf_csparc"):
        command, parser = importlib.import_module(f"cryodrgn.commands.{name}"), argparse.ArgumentParser()
        command.add_args(parser)
        (discard := path.with_name(f"{name}.pkl")).unlink(missing_ok=True)
        discard.symlink_to("/dev/null")
        calls.append(partial(command.main, parser.parse_args([str(path), "-D", "256", "-o", str(discard)])))
    return lambda: [call() for call in calls]


READERS: dict[str, Callable[[Path], Callable[[], object]]] = {
    "nuvit read_particles": nuvit_metadata,
    "nuvit read_spectra in order": nuvit_stream,
    "nuvit read_spectra shuffled": partial(nuvit_stream, shuffle=True),
    "starfile read": starfile_table,
    "cryodrgn Starfile": cryodrgn_table,
    "cryodrgn parse_pose_csparc + parse_ctf_csparc": cryodrgn_commands,
}


def measure_here(reader: str, path: Path) -> dict[str, float]:
    run = READERS[reader](path)
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {"seconds": wall, "cpu_seconds": cpu, "peak_mib": peak_kib / 1024}


def measure(reader: str, path: Path, count: int, repeats: int) -> dict[str, object]:
    command = [PEER_PYTHON if reader.startswith("cryodrgn") else sys.executable, __file__, "--measure", reader, path]
    runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(repeats)]
    row = {"format": path.suffix, "particles": count, "reader": reader, "repeats": repeats}
    row |= {key: round(float(np.median([run[key] for run in runs])), 2) for key in runs[0]}
    row["seconds_range"] = round(float(np.ptp([run["seconds"] for run in runs])), 2) if repeats > 1 else ""
    row["cpu"] = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    print(*row.values(), sep="\t", flush=True)
    return row


def compare(folder: Path, particles: int, images: int) -> list[dict[str, object]]:
    streams = dict.fromkeys(("nuvit read_spectra in order", "nuvit read_spectra shuffled"), 1)
    cases = [
        (".star", write_star, particles, {"nuvit read_particles": 3, "cryodrgn Starfile": 1, "starfile read": 1}),
        (".cs", write_cs, particles, {"nuvit read_particles": 3, "cryodrgn parse_pose_csparc + parse_ctf_csparc": 1}),
        (".mrcs", write_stack, images, streams),
        (".mrcs", write_stack, 10 * images, streams),
    ]
    rows = []
    for suffix, write, count, readers in cases:
        if not (path := folder / f"{count}{suffix}").exists():
            write(path, count)
        rows += [measure(reader, path, count, repeats) for reader, repeats in readers.items()]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=1_000_000, help="rows of the metadata files")
    parser.add_argument("--images", type=int, default=50_000, help="images in the smaller stack")
    parser.add_argument("--inputs", type=Path, help="an existing folder in which to keep the inputs between runs")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "particle_files.csv")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure_here(options.measure[0], Path(options.measure[1]))))
        return
    from reconstruction_peers import install_cryodrgn  # the peer runs this file too, and lacks our package

    install_cryodrgn()
    with TemporaryDirectory() as scratch:
        rows = compare(options.inputs or Path(scratch), options.particles, options.images)
    with options.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
