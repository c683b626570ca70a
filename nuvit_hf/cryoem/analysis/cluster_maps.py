"""Each cluster's own maps, from its images alone."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.cryoem.finished_maps import FinishedMaps
from nuvit_hf.cryoem.masks import resize_mask
from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.train.resources import release_freed_memory

BACKPROJECTED = "backprojected"


def write_cluster_maps(
    folder: Path, stream: ParticleStream, clusters: NDArray[np.int64], mask: torch.Tensor, size: int, flip: bool
) -> pd.DataFrame:
    """Backproject the clusters in turn, which reads each image once. `clusters` is `(N,)`, and `mask` is `(D, D, D)`.

    Returns:
        A row for each cluster. It is empty for one whose particles all lie in one half set.
    """
    rows, mask = [], resize_mask(mask.to(stream.device), size)
    for number in tqdm(range(1, clusters.max() + 1), "Backprojecting the clusters", delay=2, leave=False):
        members, row = np.flatnonzero(clusters == number), {}
        if len(np.unique(stream.half_sets(members))) == 2:
            maps = FinishedMaps.of(stream, members, size, mask)
            (sharpened, b_factor), limited = maps.sharpened(maps.filtered()), reaches_nyquist(maps.curves.corrected)
            maps.write(folder / BACKPROJECTED / f"cluster_{number:03d}", {"map_sharpened": sharpened}, flip)
            row = {"resolution_angstrom": maps.resolution_angstrom, "reaches_nyquist": limited, "b_factor": b_factor}
            del maps, sharpened
            release_freed_memory()
        rows.append(row)
    return pd.DataFrame(rows, columns=["resolution_angstrom", "reaches_nyquist", "b_factor"])
