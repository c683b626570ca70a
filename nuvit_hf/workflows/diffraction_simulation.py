"""`nuvit simulate diffraction`: raw spot and ring patterns, as stacks and a table."""

from pathlib import Path

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from nuvit_hf.io.errors import InputError, check_ranges
from nuvit_hf.io.files import atomic_path, free_disk, refuse_existing
from nuvit_hf.io.tables import write_csv
from nuvit_hf.simulate.diffraction import CLASSES, Detector, diffraction_pattern


def simulate_diffraction(
    out: str | Path, *, kind: str = "both", train: int = 250, test: int = 100, size: int = 256, seed: int = 0
) -> None:
    """Write `train.npy`, `test.npy`, `labels.csv` with each frame's class and true centre, and the stop's `mask.npy`.

    Args:
        kind: "spots" of four lattices, "rings" of four powders, or "both".
        train, test: Frames of each class.
        size: The frames' side in pixels.
    """
    if kind not in (*CLASSES, "both"):
        raise InputError(f"--kind is {kind}, but must be spots, rings or both.")
    check_ranges(train=(train, 2, 100_000), test=(test, 0, 100_000), size=(size, 64, 4096), seed=(seed, 0, 2**32))
    refuse_existing(out := Path(out))
    classes = [name for family, names in CLASSES.items() if kind in (family, "both") for name in names]
    if (needed := 2 * size**2 * (total := (train + test) * len(classes))) > free_disk(out):
        raise InputError(f"{out} would take {needed / 1e9:,.1f} GB, more than its disk has free. Make fewer frames.")
    detector, rows = Detector.draw(size, np.random.default_rng(seed)), []
    with atomic_path(out) as folder, tqdm(total=total, desc="Simulating", unit="", delay=1) as progress:
        folder.mkdir()
        np.save(folder / "mask.npy", detector.stop)
        for number, (split, count) in enumerate([("train", train), ("test", test)][: 1 + bool(test)], 1):
            rng = np.random.default_rng([seed, number])
            stack = np.lib.format.open_memmap(
                folder / f"{split}.npy", "w+", np.uint16, (count * len(classes), size, size)
            )
            for frame, label in enumerate(classes * count):
                stack[frame], (x, y) = diffraction_pattern(label, detector, rng)
                rows.append(
                    {"path": f"{split}.npy", "frame": frame, "label": label, "split": split, "true_x": x, "true_y": y}
                )
                progress.update()
            stack.flush()
        write_csv(folder / "labels.csv", pd.DataFrame(rows))
