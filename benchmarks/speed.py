"""Time every command and public call on a small input and on one ten times the usual size.

    python benchmarks/speed.py 1hzh.pdb.gz [--sizes small usual large] [--only WORD]

The data are simulated, at sizes and seeds that no tuning used, and need 3 GB in runs/ until the end. Each job is a
fresh process. "call_seconds" is the part inside the Python function, which is all that a running program pays; the
rest is start-up. Training gets one epoch, so that its work grows with its input.
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import numpy as np
import pydicom
from measuring import run_measured, write_results
from scipy.ndimage import gaussian_filter

from nuvit_hf.workflows import simulate_lattices

HERE = Path(__file__).resolve().parent
SIZES = {"small": 0.1, "usual": 1, "large": 10}
Job = tuple[str, int, str]  # a name, a count of items, and the arguments of timed_call.py


def write_scans(count: int) -> None:
    """Write volumes of 48 × 96 × 96 as NIfTI and as DICOM, with a table for each."""
    volume = gaussian_filter(np.random.default_rng(0).random((48, 96, 96)), 2)
    for number in range(count):
        voxels = (1000 * np.roll(volume, number, number % 2) + number).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(voxels.T, np.diag([2, 2, 3, 1])), f"scan{number}.nii.gz")
        Path(f"scan{number}").mkdir()
        for place, pixels in enumerate(voxels):
            file = pydicom.Dataset()
            file.set_pixel_data(pixels, "MONOCHROME2", 16)
            file.SOPClassUID, file.PatientID, file.PixelSpacing = pydicom.uid.MRImageStorage, str(number), [2, 2]
            file.ImageOrientationPatient, file.ImagePositionPatient = [1, 0, 0, 0, 1, 0], [0, 0, 3 * place]
            file.save_as(f"scan{number}/{place}.dcm", enforce_file_format=True)
    for table, suffix in (("nifti.csv", ".nii.gz"), ("dicom.csv", "")):
        Path(table).write_text("path,label\n" + "".join(f"scan{n}{suffix},{n % 2}\n" for n in range(count)))


def write_quantities() -> None:
    """List the training images with a number for each."""
    rows = (
        f"{path},{len(path.parent.name) + number % 7 / 7}\n"
        for number, path in enumerate(Path("images/train").rglob("*.png"))
    )
    Path("quantities.csv").write_text("path,label\n" + "".join(rows))


def image_jobs(scale: float) -> Iterator[Job]:
    count = round(5000 * scale)
    options = f"--train {count // 5} --test {count // 20} --size 40 --seed 77"
    yield "simulate lattices", count, f"simulate lattices --out images {options}"
    yield "train: images", count, "train images --recipe epoch.yaml --out model"
    yield "evaluate: images", count // 5, "evaluate model images"
    yield "predict: images", count, "predict model images"
    yield "embed: images", count, "embed model images --out features.npy"
    write_quantities()
    yield "train: regression", count * 4 // 5, "train quantities.csv --recipe epoch.yaml --task regression --out fit"
    yield "train: 3 folds", count // 5, "train images/test --recipe epoch.yaml --folds 3 --out folds"
    files = [f"images/test/square/{number:04d}.png" for number in range(math.ceil(4 * scale))]
    yield "explain", len(files), f"explain model {' '.join(files)} --out why"
    for call in ("pipeline", "processor_and_model", "nufft"):
        yield f"{call.replace('_', ' ')}: images", count // 5, f"{call} model images/test"
    if scale < 1:  # these have no size of their own
        yield "inspect: an image", 1, "inspect images/test/square/0000.png"
        yield "for scale: import and build transformers' ViT", 1, "stock_vit"
        yield "publish", 1, "publish model --to-dir published"
        yield "export", 1, "export model --out model.onnx"


def pattern_jobs(scale: float) -> Iterator[Job]:
    each = round(40 * scale)
    yield (
        "simulate diffraction",
        16 * each,
        f"simulate diffraction --out frames --train {each} --test {each} --size 200 --seed 77",
    )
    yield "train: patterns", 8 * each, "train frames --diffraction --recipe epoch.yaml --out phases"
    yield "predict: patterns", 8 * each, "predict phases frames/test.npy"
    if scale < 1:
        yield "inspect: a pattern", 1, "inspect frames/test.npy --diffraction"


def mri_jobs(scale: float) -> Iterator[Job]:
    slices, scans = 4 * round(30 * scale), max(4, round(20 * scale))
    write_scans(scans)
    simulate_lattices("slices", train=slices // 4, test=0, size=160, seed=77)
    yield (
        "train: DICOM series",
        scans,
        "train dicom.csv --recipe epoch.yaml --set augmentation.mri.acceleration=4 --out mri",
    )
    for table, name in (("dicom", "DICOM series"), ("nifti", "NIfTI volumes")):
        yield f"predict: {name}", scans, f"predict mri {table}.csv"
    for sampling in ("cartesian", "radial"):
        options = f"--sampling {sampling} --acceleration 2 --coils 4"
        yield f"simulate mri: {sampling}", slices, f"simulate mri slices --out {sampling} {options}"
        yield f"predict: {sampling} k-space", slices, f"predict mri {sampling}"


def particle_jobs(scale: float) -> Iterator[Job]:
    count, maps = round(10_000 * scale), round(20 * scale)
    options = f"--preset linker --states 12 --snr 1 --ice 0.5 --box-size 56 --seed 77 --count {count}"
    yield "simulate particles", count, f"simulate particles 1hzh.pdb.gz --out particles {options}"
    yield "read_particles", count, "read_particles particles"
    yield "inspect: particles", count, "inspect particles"
    yield "train: particles", count, "train particles --recipe epoch.yaml --out classes"
    yield "predict: particles", count, "predict classes particles"
    yield "reconstruct", count, "reconstruct particles --recipe epoch.yaml --no-analysis --out states"
    yield "analyze", count, "analyze states --particles particles"
    yield "embed", count, "embed states particles --out z.npy"
    np.save("few.npy", np.load("states/z.npy")[:maps])
    yield "volumes", maps, "volumes states --z few.npy --out maps"
    yield "select", count, "select particles --run states --no-junk --out kept.star"
    yield "select: each cluster", count, "select particles --run states --each-cluster --out clusters"
    yield "backproject", count, "backproject particles --out map"
    yield "backproject: D2", count, "backproject particles --symmetry D2 --no-check-poses --out symmetric"
    if scale < 1:
        yield "mask", 1, "mask map/map.mrc --out mask.mrc"
        yield "fsc", 1, "fsc map/half1.mrc map/half2.mrc"


def measure(size: str, structure: Path, only: str) -> Iterator[dict[str, object]]:
    (runs := HERE.parent / "runs").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=runs) as folder, contextlib.chdir(folder):
        Path("1hzh.pdb.gz").symlink_to(structure)
        Path("epoch.yaml").write_text("training: {epochs: 1, batch_size: 64}")
        for jobs in (jobs for jobs in (image_jobs, pattern_jobs, mri_jobs, particle_jobs) if only in jobs.__name__):
            for name, count, arguments in jobs(SIZES[size]):
                cost = run_measured([sys.executable, HERE / "timed_call.py", *arguments.split()])
                call = float(Path("call_seconds").read_text())
                Path("call_seconds").unlink()
                row = {"job": f"{name}, {size}", "count": count, **cost, "call_seconds": call}
                yield row | {"call_ms_each": 1000 * call / count}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("structure", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    parser.add_argument("--only", choices=["image", "pattern", "mri", "particle"], default="")
    options = parser.parse_args()
    structure = options.structure.resolve()
    for size in options.sizes:
        for row in measure(size, structure, options.only):
            write_results("speed", [row], update=True)
