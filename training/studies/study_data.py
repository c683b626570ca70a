"""The studies' data. Each maker takes the folder of sources and a folder of its own, and returns DATA's path."""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
from scipy.ndimage import shift, uniform_filter

from nuvit_hf import workflows
from nuvit_hf.io.files import atomic_path
from nuvit_hf.simulate.diffraction import DEAD

FOLDS = 5


def as_given(sources: Path, folder: Path, name: str) -> Path:
    return sources / name


def lattices(sources: Path, folder: Path, **options: Any) -> Path:
    if not folder.exists():
        workflows.simulate_lattices(folder, **options)
    return folder


def patterns(sources: Path, folder: Path, **options: Any) -> Path:
    """Simulate raw patterns, and beside them in `pictures` what an image model can make the most of."""
    if not folder.exists():
        workflows.simulate_diffraction(folder, **options)
    if not (folder / "pictures").exists():
        table, stacks = pd.read_csv(folder / "labels.csv"), {x.name: np.load(x, "r") for x in folder.glob("*.npy")}
        with atomic_path(folder / "pictures") as staged:
            staged.mkdir()
            for row in table.itertuples():
                counts = stacks[row.path][row.frame]
                logarithm = np.log1p(counts / (np.median(counts) + 1), dtype=np.float32) * (valid := counts < DEAD)
                nearby = uniform_filter(logarithm, 9) / uniform_filter(valid.astype(np.float32), 9).clip(1e-3)
                offset = (len(counts) - 1) / 2 - np.array([row.true_y, row.true_x])
                np.save(staged / f"{row.Index}.npy", shift(np.where(valid, logarithm, nearby), offset, order=1))
            listed = table.assign(path=table.index.map("{}.npy".format))[["path", "label", "split"]]
            listed.to_csv(staged / "labels.csv", index=False)
    return folder


def tumour_slices(sources: Path, folder: Path, test_fold: int, **acquisition: Any) -> Path:
    """Test on one fold, validate on the one before it, and train on the rest; with an `acquisition`, as k-space."""
    if not (folder / "slices").exists():
        slices = datasets.Dataset.from_parquet(
            [str(path) for path in sorted((sources / "brain_tumour").glob("*.parquet"))]
        )
        splits = {test_fold: "test", (test_fold - 2) % FOLDS + 1: "validation"}
        names = [splits.get(fold, "train") for fold in slices["fold"]]
        with atomic_path(folder / "slices") as staged:
            for split in set(names):
                slices.select([row for row, name in enumerate(names) if name == split]).to_parquet(
                    staged / f"{split}.parquet"
                )
    if acquisition and not (folder / "kspace").exists():
        workflows.simulate_mri(folder / "slices", folder / "kspace", **acquisition)
    return folder / ("kspace" if acquisition else "slices")


def particles(sources: Path, folder: Path, structure: str, count: int, test_count: int, **options: Any) -> Path:
    """Simulate the projects "train" and "test", with seeds that no tuning used."""
    for split, size, seed in (("train", count, 21), ("test", test_count, 22)):
        if not (folder / split).exists():
            workflows.simulate_particles(
                sources / "structures" / structure, folder / split, count=size, seed=seed, **options
            )
    return folder
