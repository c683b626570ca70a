"""Write a RELION 3.1 project: a STAR file and the stacks that it points to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import mrcfile
import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

STAR_NAME = "particles.star"
IMAGES_PER_STACK = 10_000
FLOAT32_MODE = 2


def pose_columns(rotations: np.ndarray, shifts_angstrom: np.ndarray) -> dict[str, np.ndarray]:
    """Return RELION's columns for `(N, 3, 3)` rotations R, with q = (kx, ky, 0)·R, and `(N, 2)` shifts (x, y)."""
    rot, tilt, psi = Rotation.from_matrix(rotations).inv().as_euler("ZYZ", degrees=True).T
    return {
        "rlnAngleRot": rot,
        "rlnAngleTilt": tilt,
        "rlnAnglePsi": psi,
        "rlnOriginXAngst": shifts_angstrom[:, 0],
        "rlnOriginYAngst": shifts_angstrom[:, 1],
    }


@dataclass(frozen=True)
class RelionProject:
    """A project of one optics group. Its stacks follow the order of the rows, and can be filled in any order."""

    folder: Path
    count: int
    box_size: int
    pixel_size: float  # Å

    def create_stacks(self) -> None:
        """Make every stack at its full size, filled with zeros."""
        for stack, start in enumerate(range(0, self.count, IMAGES_PER_STACK)):
            path = self.folder / _stack_name(stack)
            path.parent.mkdir(exist_ok=True)
            shape = (min(IMAGES_PER_STACK, self.count - start), self.box_size, self.box_size)
            with mrcfile.new_mmap(path, shape, mrc_mode=FLOAT32_MODE, overwrite=True) as file:
                file.set_image_stack()
                file.voxel_size = self.pixel_size

    def write_images(self, rows: np.ndarray, images: np.ndarray) -> None:
        """Store `(n, D, D)` images as those of the `(n,)` rows, counted from 0."""
        stacks, places = np.divmod(rows, IMAGES_PER_STACK)
        for stack in np.unique(stacks):
            with mrcfile.mmap(self.folder / _stack_name(stack), mode="r+") as file:
                # mrcfile drops the first axis of a stack of one image.
                file.data.reshape(-1, self.box_size, self.box_size)[places[stacks == stack]] = images[stacks == stack]

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        """Return the `(n, D, D)` images of rows that lie in one stack."""
        with mrcfile.mmap(self.folder / _stack_name(rows[0] // IMAGES_PER_STACK)) as file:
            return file.data.reshape(-1, self.box_size, self.box_size)[rows % IMAGES_PER_STACK]

    def write_star(self, optics: Mapping[str, float], columns: Mapping[str, np.ndarray]) -> None:
        """Write the microscope's `optics` and the `(count,)` columns, adding what describes the images."""
        group = {
            "rlnOpticsGroupName": "opticsGroup1",
            "rlnOpticsGroup": 1,
            **optics,
            "rlnImagePixelSize": self.pixel_size,
            "rlnImageSize": self.box_size,
            "rlnImageDimensionality": 2,
        }
        labels = ["rlnImageName", "rlnOpticsGroup", *columns]
        with (self.folder / STAR_NAME).open("w", newline="\n") as file:
            file.write(_loop_header("optics", group))
            _write_rows(file, pd.DataFrame([group]))
            file.write(_loop_header("particles", labels))
            for stack, start in enumerate(range(0, self.count, IMAGES_PER_STACK)):
                rows = pd.DataFrame(
                    {name: values[start : start + IMAGES_PER_STACK] for name, values in columns.items()}
                )
                rows["rlnImageName"] = [f"{place + 1:06d}@{_stack_name(stack)}" for place in range(len(rows))]
                rows["rlnOpticsGroup"] = 1
                _write_rows(file, rows[labels])


def _loop_header(block: str, labels: Iterable[str]) -> str:
    numbered = "".join(f"_{label} #{number}\n" for number, label in enumerate(labels, 1))
    return f"\n# version 30001\n\ndata_{block}\n\nloop_\n{numbered}"


def _write_rows(file: TextIO, rows: pd.DataFrame) -> None:
    rows.round(6).to_csv(file, sep="\t", header=False, index=False, lineterminator="\n")


def _stack_name(stack: int) -> str:
    return f"stacks/particles_{stack + 1:04d}.mrcs"
