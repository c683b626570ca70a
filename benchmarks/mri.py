"""The MRI figures: `nuvit train` with no option on real slices, then that model on their simulated k-space.

    OMP_NUM_THREADS=1 python benchmarks/mri.py BRAIN_TUMOUR [pictures] [scans] [phase]

BRAIN_TUMOUR holds Cheng et al.'s slices as parquet files with `image`, `label` and `fold`, with fold 5 as the test
split. "pictures" trains on those files, and "scans" on the same slices as NIfTI files. "phase" trains on the k-space of
some slices, each with a spot whose phase is raised, lowered or left alone.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import nibabel
import numpy as np
import pandas as pd
from measuring import run_measured, write_results

from nuvit_hf.simulate.mri import Acquisition
from nuvit_hf.workflows import evaluate, simulate_mri

ACQUISITIONS = [("cartesian", 1), ("cartesian", 4), ("cartesian", 8), ("radial", 4)]
PHASES = {"lowered": -1.0, "none": 0.0, "raised": 1.0}  # in radians


def as_scans(slices: datasets.DatasetDict, folder: Path) -> Path:
    rows = []
    for split, table in slices.items():
        for row in table:
            voxels, path = np.array(row["image"].convert("L"), np.int16)[::-1, ::-1].T[..., None], f"{len(rows)}.nii"
            nibabel.save(nibabel.Nifti1Image(voxels, np.diag([2.0, 2, 6, 1])), folder / path)
            rows.append({"path": path, "label": row["label"], "fold": row["fold"], "split": split})
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)
    return folder


def with_phase_spots(slices: datasets.DatasetDict, folder: Path, size: int = 64) -> Path:
    rng, (y, x) = np.random.default_rng(0), np.indices((size, size))
    for split, count in (("train", 600), ("test", 300)):
        for number, row in enumerate(slices[split].shuffle(0).select(range(count))):
            image, label = np.array(row["image"].convert("L").resize((size, size)), np.float32), [*PHASES][number % 3]
            centre = rng.choice(np.argwhere(image > np.quantile(image, 0.75)))
            spot = np.exp(-((y - centre[0]) ** 2 + (x - centre[1]) ** 2) / (2 * rng.uniform(2, 3) ** 2))
            exam = Acquisition().draw(1, size, rng)
            coils = np.fft.ifftshift(image * np.exp(1j * PHASES[label] * spot) * exam.sensitivities, (1, 2))
            kspace = np.fft.fftshift(np.fft.fft2(coils), (1, 2)) + exam.noise[0] * image.max()
            (folder / split / label).mkdir(parents=True, exist_ok=True)
            np.save(folder / split / label / f"{number}.npy", kspace.astype(np.complex64))
    return folder


def scored(run: Path, name: str, data: str | Path) -> dict[str, object]:
    start = time.process_time()
    scores = evaluate(run, data)
    milliseconds = 1000 * (time.process_time() - start) / scores["count"]
    kept = {metric: scores[metric] for metric in ("count", "accuracy", "balanced_accuracy")}
    return {"trained_on": run.name, "input": name, **kept, "cpu_ms_each": milliseconds}


def measure(slices: str, case: str, scratch: Path) -> list[dict[str, object]]:
    makers, run = {"scans": as_scans, "phase": with_phase_spots}, scratch / case
    (scratch / "data").mkdir()
    data = makers[case](datasets.load_dataset(slices), scratch / "data") if case in makers else slices
    cost = run_measured([sys.executable, "-m", "nuvit_hf", "train", data, "--out", run])
    del cost["seconds"]  # on one thread, the CPU's seconds are an idle machine's wall time
    rows = [scored(run, "the same kind", data) | {f"training_{name}": value for name, value in cost.items()}]
    for sampling, acceleration in () if case == "phase" else ACQUISITIONS:
        out = scratch / f"{sampling}{acceleration}"
        table = simulate_mri(data, out, split="test", like=run, sampling=sampling, acceleration=acceleration)
        rows.append(scored(run, f"simulated {sampling} k-space, {acceleration}x", table))
    return rows


if __name__ == "__main__":
    for case in sys.argv[2:] or ("pictures", "scans", "phase"):
        with TemporaryDirectory() as scratch:
            write_results("mri", measure(sys.argv[1], case, Path(scratch)), update=True)
