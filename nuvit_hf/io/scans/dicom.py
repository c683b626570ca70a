"""A DICOM series, from a folder or from one file, as a volume."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import check_size
from nuvit_hf.io.images import IMAGE_SUFFIXES
from nuvit_hf.io.scans.dicom_frames import Frame, is_dicom, normal_of, read_header, read_pixels
from nuvit_hf.io.scans.orientation import oriented_scan
from nuvit_hf.models.mri_data import Scan

SAME_POSITION_MM = 0.01
SAME_DIRECTION = 0.01  # of a cosine
STEP_TOLERANCE = 0.25  # of the usual step between slices

_CONVERT = "Give each volume a folder of its own, or convert to NIfTI (dcm2niix) and list the volume you want."


def dicom_candidates(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a DICOM file, or the DICOM files directly in it."""
    files = path.iterdir() if path.is_dir() else [path]
    return (file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES and file.is_file() and is_dicom(file))


def dicom_files(path: Path) -> list[Path]:
    """Return the files that `read_dicom` takes pixels from, in the order of their slices."""
    return list(dict.fromkeys(frame.file for frame in _series(path)))


def read_dicom(path: Path) -> Scan:
    """Read the one volume in a file or folder, leaving out localisers, phase images and copies beside it."""
    frames = _series(path)
    steps_mm = _steps_mm(path, frames)
    check_size(path, (len(frames), *frames[0].shape))
    pixels = {file: read_pixels(file) for file in dict.fromkeys(frame.file for frame in frames)}
    voxels = np.stack([pixels[f.file][f.index].astype(np.float32) * f.slope + f.intercept for f in frames])
    if not np.isfinite(voxels).all():
        raise InputError(f"{path} has pixel values or rescale factors that are not finite. Export it again.")
    if frames[0].is_inverted:
        voxels = voxels.max() - voxels
    return Scan(voxels) if steps_mm is None else oriented_scan(voxels, steps_mm)


def _series(path: Path) -> list[Frame]:
    """Return the frames of the volume, in order along their normal."""
    files = sorted(dicom_candidates(path), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name))
    frames = list(dict.fromkeys(frame for file in files for frame in read_header(file).frames))  # copies are equal
    if not frames:
        raise InputError(f"{path} holds no DICOM image. Give the folder that directly holds the slices of one series.")
    frames = _main_stack(path, [frame for frame in frames if not frame.is_secondary] or frames)
    if frames[0].is_mosaic:
        raise InputError(f"{path} is a Siemens mosaic, with a volume tiled in each image. Convert it with dcm2niix.")
    if any(frame.position is None or frame.directions is None for frame in frames):
        return sorted(frames, key=lambda frame: frame.number)
    normal = _normal(frames[0])
    frames.sort(key=lambda frame: float(np.dot(frame.position or (), normal)))
    if (np.diff(_positions(frames) @ normal) < SAME_POSITION_MM).any():
        echoes = len({frame.echo_ms for frame in frames})
        cause = f"{echoes} echoes" if echoes > 1 else "time points, diffusion directions or duplicates"
        raise InputError(f"{path} has several images at one position ({cause}). {_CONVERT}")
    return frames


def _main_stack(path: Path, frames: list[Frame]) -> list[Frame]:
    """Group by series, plane and size. Lone images and series in all three planes are localisers, beside a stack."""
    stacks, planes = defaultdict(list), defaultdict(set)
    for frame in frames:
        plane = int(np.abs(_normal(frame)).round(2).argmax()) if frame.directions else None
        stacks[frame.series, plane, frame.shape].append(frame)
        planes[frame.series].add(plane)
    main = [stack for (series, *_), stack in stacks.items() if len(stack) > 1 and len(planes[series]) < 3]
    if sum(map(len, main)) <= sum(len(stack) == 1 for stack in stacks.values()):
        main = list(stacks.values())
    if len(main) > 1:
        sizes = ", ".join(str(len(stack)) for stack in main[:10]) + (", ..." if len(main) > 10 else "")
        raise InputError(f"{path} holds {len(main)} DICOM series or stacks (of {sizes} images), not one. {_CONVERT}")
    return main[0]


def _steps_mm(path: Path, frames: list[Frame]) -> NDArray[np.float64] | None:
    """Return `oriented_scan`'s steps for (slice, row, column), or None unless the frames are placed and parallel."""
    first = frames[0]
    if first.spacing is None or any(frame.directions is None for frame in frames):
        return None
    directions = np.array([frame.directions for frame in frames])
    if np.ptp(directions, axis=0).max() > SAME_DIRECTION:  # such as a slab through each spinal disc
        return None
    normal, step = _normal(first), first.spacing[0]
    if len(frames) > 1:
        if any(frame.position is None for frame in frames):
            return None
        steps = np.diff(_positions(frames) @ normal)
        usual = np.quantile(steps, 0.5, method="lower")
        if (uneven := np.abs(steps / usual - 1) > STEP_TOLERANCE).any():
            raise InputError(
                f"{path} has a step of {steps[uneven][0]:.3g} mm after slice {uneven.argmax() + 1} of {len(frames)}, "
                f"where the others are {usual:.3g} mm apart. Slices may be missing: copy the whole series again."
            )
        step = steps.mean()
    columns = [normal * step, directions[0, 3:] * first.spacing[1], directions[0, :3] * first.spacing[2]]
    return np.diag([-1, -1, 1]) @ np.stack(columns, axis=1)


def _normal(frame: Frame) -> NDArray[np.float64]:
    return np.array(normal_of(frame.directions))


def _positions(frames: list[Frame]) -> NDArray[np.float64]:
    return np.array([frame.position for frame in frames])
