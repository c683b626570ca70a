"""`nuvit mask`: a soft mask from a map, a sphere, chains of a model, or a run's variance."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.masks import contour_level, soft_mask
from nuvit_hf.cryoem.reconstruction.saved import ANALYSIS_RECORD, finished_record, first_analysis
from nuvit_hf.cryoem.sharpening import flip_hand
from nuvit_hf.io import InputError
from nuvit_hf.io.files import refuse_existing
from nuvit_hf.io.maps import map_origin, read_map, write_map
from nuvit_hf.simulate.particles.structures import read_atoms

_EXTENSION, _EDGE = (3.0, 1), (6.0, 3)  # by default: so many Å, and at least so many pixels
_ATOM_RADIUS = 2.0  # Å
_MOST_LOST = 0.1  # of a model's atoms, outside the box


def mask(
    source: str | Path,
    out: str | Path,
    *,
    threshold: float | None = None,
    sphere: str | Sequence[float] | None = None,
    model: str | Path | None = None,
    chains: str | None = None,
    extend: float | None = None,
    soft_edge: float | None = None,
) -> dict[str, Any]:
    """Write a mask to the new MRC file `out`, on the grid of `source`. Lengths are in Å.

    Args:
        source: A map; or a run or an analysis, which stands for its variance map, in the hand of the poses.
        threshold: Keep the voxels above it. By default a quarter of the peak, unless there is a sphere or a model.
        sphere: X, Y, Z and the radius, in the coordinates that ChimeraX shows for the map.
        model, chains: A PDB or mmCIF file that is fitted to the map, and a selection such as `A,B:1-230`.
        extend, soft_edge: How far the mask reaches past all that, and the width of its cosine edge.
    Returns:
        The "threshold" that was used, if any, and the "share" of the box that the mask takes.
    """
    source, out = Path(source).expanduser(), Path(out).expanduser()
    refuse_existing(out)
    if chains and not model:
        raise InputError("--chains selects from an atomic model. Add --model with its file.")
    for name, value in (("extend", extend), ("soft-edge", soft_edge)):
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"--{name} is {value}. Give a length in Å, from 0 up.")
    by_level = threshold is not None or (sphere is None and model is None)
    path, is_flipped = _map_of(source, by_level)
    density, pixel_size = read_map(path, cube=True)
    if pixel_size is None:
        raise InputError(f"{path} has no pixel size in its header. Set its voxel size, and try again.")
    origin, occupied = map_origin(path), np.ones(density.shape, bool)
    if by_level:
        threshold = contour_level(torch.tensor(density)) if threshold is None else threshold
        occupied &= density > threshold
    if sphere is not None:
        *centre, radius = _numbers(sphere)
        x, y, z = (
            (np.arange(len(density)) * pixel_size + start - own) ** 2 for start, own in zip(origin, centre, strict=True)
        )
        occupied &= z[:, None, None] + y[:, None] + x <= radius**2
    if model is not None:
        occupied &= _atoms(Path(model).expanduser(), chains, origin, pixel_size, len(density))
    if not occupied.any():
        raise InputError(
            f"The mask would be empty. {path} has values up to {density.max():.4g}, and spans "
            f"{len(density) * pixel_size:.4g} Å from {origin.tolist()}. Lower --threshold, or move the sphere or the "
            "model."
        )
    margin, edge = (
        max(usual / pixel_size, least) if given is None else given / pixel_size
        for given, (usual, least) in ((extend, _EXTENSION), (soft_edge, _EDGE))
    )
    weights = soft_mask(occupied, margin + _ATOM_RADIUS / pixel_size * (model is not None), max(edge, 1e-6))
    write_map(out, (flip_hand(weights) if is_flipped else weights).numpy(), pixel_size, origin)
    return {"threshold": threshold, "share": float(weights.mean())}


def _map_of(source: Path, needs_variance: bool) -> tuple[Path, bool]:
    """Return the map that a source stands for, and whether it is in the other hand than the poses."""
    if not source.is_dir():
        return source, False
    varies = finished_record(source)["results"]["variability_found"]
    folder = source if (source / ANALYSIS_RECORD).is_file() or not needs_variance else first_analysis(source)
    if needs_variance and not varies:
        raise InputError(f"{source} found no variability, so it has no variance map. Give {source / 'consensus.mrc'}.")
    if not (path := folder / ("variance.mrc" if needs_variance else "consensus.mrc")).is_file():
        raise InputError(f"{path} is missing. Make it with: nuvit analyze {source}")
    return path, bool(finished_record(folder).get("hand_flipped"))


def _numbers(sphere: str | Sequence[float]) -> list[float]:
    try:
        numbers = [float(x) for x in (re.split(r"[,;\s]+", sphere.strip()) if isinstance(sphere, str) else sphere)]
    except ValueError:
        numbers = []
    if len(numbers) != 4 or not np.isfinite(numbers).all() or numbers[3] <= 0:
        raise InputError(f"--sphere is {sphere}. Give X,Y,Z,RADIUS in Å, such as 120,96.5,140,30.")
    return numbers


def _atoms(
    path: Path, chains: str | None, origin: NDArray[np.floating], pixel_size: float, size: int
) -> NDArray[np.bool_]:
    """Mark the `(size,) * 3` voxels that hold an atom."""
    atoms = read_atoms(path)
    voxels = np.rint((atoms.positions[atoms.select(chains, "--chains") if chains else ...] - origin) / pixel_size)
    if (inside := ((voxels >= 0) & (voxels < size)).all(1)).mean() < 1 - _MOST_LOST:
        raise InputError(
            f"{1 - inside.mean():.0%} of the atoms of {path} lie outside the map. Fit the model into it, and save it "
            "relative to the map."
        )
    occupied = np.zeros((size,) * 3, bool)
    occupied[tuple(voxels[inside].astype(int).T[::-1])] = True
    return occupied
