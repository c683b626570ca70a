"""What a reconstruction keeps of each particle, so that it can be analysed without the particle files."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, first_line

INDICES = "indices.npy"
_LATENTS, _TABLE, _THUMBNAILS = "z.npy", "particles.parquet", "thumbnails.npz"


class Thumbnails(NamedTuple):
    """Pictures of some particles, on one gray scale.

    Attributes:
        positions, images: `(T,)` rows of the latents, and their `(T, d, d)` images. The worst outliers come first.
        expected: `(W, d, d)` the consensus, as those W outliers should show it.
    """

    positions: NDArray[np.int64]
    images: NDArray[np.uint8]
    expected: NDArray[np.uint8]


class ParticleResults(NamedTuple):
    """`(N, L)` latents, and a table of N rows whose column "index" holds the rows of the original particle file."""

    latents: NDArray[np.float32]
    table: pd.DataFrame
    thumbnails: Thumbnails

    def save(self, folder: Path) -> None:
        """Write the files into a run folder."""
        np.save(folder / _LATENTS, self.latents)
        np.save(folder / INDICES, self.table["index"])
        self.table.to_parquet(folder / _TABLE)
        np.savez(folder / _THUMBNAILS, **self.thumbnails._asdict())

    @classmethod
    def load(cls, folder: Path) -> "ParticleResults":
        """Read what `save` wrote."""
        fix = "Restore the run's own file, or reconstruct again."
        try:
            with np.load(folder / _THUMBNAILS) as pictures:
                results = cls(np.load(folder / _LATENTS), pd.read_parquet(folder / _TABLE), Thumbnails(**pictures))
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InputError(f"{folder} is incomplete or damaged ({first_line(error)}). {fix}") from error
        if len(results.latents) != len(results.table) or not np.isfinite(results.latents).all():
            raise InputError(f"{folder / _LATENTS} does not hold the {len(results.table):,} latents of the run. {fix}")
        return results
