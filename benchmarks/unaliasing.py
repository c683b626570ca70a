"""Unaliasing beside BART's `pics`, on a real scan that was undersampled in the scanner.

    OMP_NUM_THREADS=1 python benchmarks/unaliasing.py KSPACE.npy

KSPACE.npy is (coils, H, W). No full scan exists to compare with, so a tenth of its samples outside the centre are
hidden, and the error is how far each method's k-space misses them. `pics` is tried with many settings, and keeps its
fastest that is as accurate as ours or, failing that, its most accurate. Its time is its own count, without `ecalib`.
"""

import re
import statistics
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measuring import median_seconds, write_results

from nuvit_hf.cli.main import keep_freed_memory
from nuvit_hf.models.mri_coils import unaliased
from nuvit_hf.models.mri_sampling import Sampling

PENALTIES = [*(("-l2", weight) for weight in (0.001, 0.01, 0.05)), *(("-l1", weight) for weight in (0.001, 0.005))]
STEPS = (4, 6, 8, 12, 16, 24, 36, 60)


def bart(folder: Path, *arguments: object) -> str:
    return subprocess.run(["bart", *map(str, arguments)], cwd=folder, check=True, capture_output=True, text=True).stdout


def main(path: str, folder: Path) -> None:
    scan = np.load(path).astype(np.complex64)
    coils, height, width = scan.shape
    y, x = np.indices((height, width))
    outside = np.maximum(abs(y - height // 2), abs(x - width // 2)) > 13
    hidden = scan.any(0) & outside & (np.random.default_rng(1).random(y.shape) < 0.1)
    given = scan * ~hidden

    def error(images: np.ndarray) -> float:
        kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2))), (1, 2))
        kspace *= (
            np.vdot(kspace[:, given.any(0)], given[:, given.any(0)]) / np.linalg.norm(kspace[:, given.any(0)]) ** 2
        )
        return float(np.linalg.norm((kspace - scan)[:, hidden]) / np.linalg.norm(scan[:, hidden]))

    def ours() -> np.ndarray:
        sampling = Sampling(given.any(0))
        return unaliased(sampling.zero_filled(torch.from_numpy(given)), sampling).numpy()

    def read(name: str) -> np.ndarray:
        return np.fromfile(folder / f"{name}.cfl", np.complex64).reshape(-1, width, height).swapaxes(1, 2)

    def pics(penalty: tuple[str, float], steps: int) -> tuple[float, float]:
        log = bart(folder, "pics", "-S", penalty[0], "-r", penalty[1], "-i", steps, "given", "maps", "image")
        return float(re.findall(r"Total Time: ([\d.]+)", log)[0]), error(read("maps") * read("image"))

    (folder / "given.hdr").write_text(f"# Dimensions\n1 {height} {width} {coils}\n")
    given.swapaxes(1, 2).tofile(folder / "given.cfl")
    start = time.perf_counter()
    bart(folder, "ecalib", "-m1", "given", "maps")
    calibration, target = time.perf_counter() - start, error(ours())
    tried = {settings: pics(*settings) for settings in product(PENALTIES, STEPS)}
    best = min(tried, key=lambda settings: (max(tried[settings][1], target), tried[settings][0]))
    rounds = [(median_seconds({"ours": ours}, 1)["ours"], pics(*best)[0]) for _ in range(9)]
    own, theirs = map(statistics.median, zip(*rounds, strict=True))
    row = {"nuvit_ms": 1000 * own, "nuvit_error": target, "pics_ms": 1000 * theirs, "pics_error": tried[best][1]}
    row |= {"pics_settings": "{} -r {} -i {}".format(*best[0], best[1]), "ratio": theirs / own}
    lowest = min(tried.values(), key=lambda result: result[1])
    row |= {"ecalib_ms": 1000 * calibration, "best_pics_error": lowest[1], "best_pics_ms": 1000 * lowest[0]}
    write_results("unaliasing", [row])


if __name__ == "__main__":
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
