"""`nuvit simulate lattices`: the paper's crystal lattices, as class folders."""

from pathlib import Path

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from nuvit_hf.io.errors import check_ranges
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.simulate.lattices import LATTICES, lattice_image


def simulate_lattices(
    out: str | Path, *, train: int = 1000, test: int = 250, size: int = 64, disorder: float = 0.3, seed: int = 0
) -> None:
    """Write `out/train/CLASS/*.png` and `out/test/CLASS/*.png`.

    Args:
        train, test: Images of each class.
        size: The images' side in pixels.
        disorder: How far every point is moved, as a fraction of the spacing.
    """
    check_ranges(train=(train, 2, 1_000_000), test=(test, 0, 1_000_000), size=(size, 16, 1024))
    check_ranges(disorder=(disorder, 0, 1), seed=(seed, 0, 2**32))
    refuse_existing(Path(out))
    total = (train + test) * len(LATTICES)
    with atomic_path(Path(out)) as folder, tqdm(total=total, desc="Simulating", unit="", delay=1) as progress:
        for split_number, (split, count) in enumerate([("train", train), ("test", test)]):
            for kind_number, kind in enumerate(LATTICES):
                rng = np.random.default_rng([seed, split_number, kind_number])
                for number in range(count):
                    path = folder / split / kind / f"{number:04d}.png"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(lattice_image(kind, size, disorder, rng)).save(path, compress_level=1)
                    progress.update()
