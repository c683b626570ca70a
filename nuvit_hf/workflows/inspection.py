"""`nuvit inspect`: what a file holds, what is wrong with it, and a picture."""

import math
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from matplotlib.figure import Figure

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.images import Picture
from nuvit_hf.io.items import Entry, FileOptions, FileSet, ItemOptions, kind_of_item, separate
from nuvit_hf.io.kspace.options import refuse_unused
from nuvit_hf.io.maps import has_map_name, open_mrc, read_map
from nuvit_hf.io.particles import holds_particles
from nuvit_hf.io.scans import holds_scan
from nuvit_hf.models.detector_counts import bulk_of, gap_marks, log_counts
from nuvit_hf.models.devices import Device
from nuvit_hf.models.grids import Grid
from nuvit_hf.models.mri_coils import root_sum_of_squares
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import acquired_plane, coil_images, magnitude_scan
from nuvit_hf.models.mri_sampling import acceleration_of
from nuvit_hf.models.pattern_views import friedel_agreement, pattern_radius, polar_views, view_shape
from nuvit_hf.models.pixel_arrays import channels_first, is_wide_integer, with_significant_bits
from nuvit_hf.report.inspection import Findings, image_figure, kspace_figure, pattern_figure, scan_figure
from nuvit_hf.report.page import plot_style
from nuvit_hf.train.hardware import choose_device, enough_memory

_LEAST_SYMMETRY = 0.3


@plot_style()
@enough_memory("Inspect a part of it.")
def inspect(
    file: str | Path,
    out: str | Path | None = None,
    *,
    frame: int | None = None,
    device: Device | None = None,
    **files: Unpack[FileOptions],
) -> tuple[Findings, Path]:
    """Describe a particle file, a map, an image, a scan, k-space or a diffraction pattern, and draw it.

    Args:
        out: A new `.png`, `.svg` or `.pdf` file. By default, a free name in the current folder.
        frame: With `diffraction=True`, the frame of a stack. By default, its first.
        device: Where particles are checked, as for `reconstruct`.
        files: The options of `io.read_particles` and `io.kspace.read_kspace`.
    Returns:
        The findings, and the picture's path.
    """
    path, device = Path(file), choose_device(device)
    if not path.exists():
        raise InputError(f"{path}: there is no such file. Check the path.")
    names = (Path(f"{path.resolve().stem}-inspect{f'-{n}' if n > 1 else ''}.png") for n in count(1))
    picture = next(name for name in names if not name.exists()) if out is None else Path(out)
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out is {picture}, but must end in .png, .svg or .pdf.")
    refuse_existing(picture)

    particle_files, options = separate(files)
    if options.get("diffraction"):
        kind = "pattern"
    else:
        kind = "particles" if holds_particles(path) or files.get("poses") else _kind_of_file(path)
        refuse_unused(path, {"frame": frame})
    refuse_unused(path, options if kind in ("particles", "map") else {})
    refuse_unused(path, {} if kind == "particles" else particle_files)
    if kind == "particles":
        from nuvit_hf.cryoem.inspection import inspect_particles  # each kind of file loads only its own libraries

        findings, figure = inspect_particles(read_particles(path, **particle_files), device)
    elif kind == "pattern":
        findings, figure = _inspect_pattern(path, frame or 0, options)
    elif kind == "map":
        findings, figure = _inspect_map(path)
    elif isinstance(item := FileSet(options, {}, None).read(path), KSpace | Scan):
        findings, figure = inspect_kspace(item) if isinstance(item, KSpace) else inspect_scan(item)
    else:
        findings, figure = _inspect_image(path, item, options.get("significant_bits"))
    with atomic_path(picture) as staged:
        figure.savefig(staged, dpi=110)
    return findings, picture


def _kind_of_file(path: Path) -> str:
    if path.is_dir() and not holds_scan(path):
        raise InputError(f"{path} is a folder with no particle file or DICOM series in it. Name a file.")
    if not has_map_name(path):
        return kind_of_item(path)
    with open_mrc(path) as mrc:
        return "image" if mrc.header.nz == 1 else "map"


def _describe(values: np.ndarray) -> str:
    return f"{values.min():.4g} to {values.max():.4g}, mean {values.mean():.4g}"


def _inspect_map(path: Path) -> tuple[Findings, Figure]:
    density, pixel_size = read_map(path)
    findings = Findings({"Holds": "a map of {2} × {1} × {0} voxels (x, y, z)".format(*density.shape)})
    findings.facts["Pixel size"] = f"{pixel_size:.4g} Å" if pixel_size else "not given"
    findings.facts["Values"] = _describe(density)
    if len(set(density.shape)) > 1:
        findings.notes.append("It is not a cube, as masks and FSC need. If it is a stack of particles, name it .mrcs.")
    if density.min() == density.max():
        findings.problems.append("Every voxel has the same value.")
    from nuvit_hf.cryoem.figures import map_figure

    return findings, map_figure(density)


def _inspect_image(path: Path, image: Picture, bits: int | str | None) -> tuple[Findings, Figure]:
    if not is_wide_integer(image):
        refuse_unused(path, {"significant_bits": bits})
    try:
        array = channels_first(with_significant_bits(image, int(bits)) if bits else image, 3)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    findings = Findings({"Holds": "an image of {2} × {1} pixels in {0} channel(s)".format(*array.shape)})
    values, finite = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float32), np.isfinite(array)
    findings.facts["Values"] = f"{array.dtype}, {_describe(values[finite])}" if finite.any() else "none is finite"
    if not finite.all():
        findings.problems.append(f"{(~finite).sum():,} values are NaN or infinite. Replace them.")
    if array.dtype.kind in "uif" and array.itemsize > 1 and (bulk := bulk_of(array))[2]:
        if (marks := gap_marks(array)).any():
            findings.problems.append(
                f"{marks.sum():,} pixels hold their type's maximum, as a detector marks gaps and dead pixels. "
                "Pass --diffraction to treat them as missing. Without it, a new model reads them as background."
            )
        findings.notes.append("Its range is very wide, so training compresses it. A pattern wants --diffraction.")
        values = log_counts(torch.from_numpy(np.where(marks, bulk[0], values)), (bulk[0], bulk[1] or 1)).numpy()
    return findings, image_figure(np.where(finite, values, 0))


def _inspect_pattern(path: Path, frame: int, options: ItemOptions) -> tuple[Findings, Figure]:
    from nuvit_hf.classify.patterns import PatternFiles

    source = PatternFiles([Entry(path, options, kind="pattern", frame=frame)])
    pattern, length = (
        next(source.patterns(row := np.zeros(1, np.int64))),
        source.reader.length(path, options.get("variable")),
    )
    (height, width), (shells, angles) = pattern.counts.shape, view_shape(source.survey(row).side)
    reach = source.detector(row)["reach"]
    views = polar_views([pattern], Grid("polar", shells, angles, 1, True, 0), reach)
    measured = pattern.measured()
    (x, y), symmetry = views.centres[0].tolist(), friedel_agreement(views)
    findings = Findings({"Holds": f"{length:,} frame(s) of {width} × {height} pixels. This is frame {frame}"})
    findings.facts["Counts"] = f"{pattern.counts.dtype}, {_describe(pattern.counts[measured])}"
    findings.facts["Missing"] = f"{1 - measured.mean():.1%} of the pixels"
    findings.facts["Beam centre"] = f"{x:.1f},{y:.1f} (X,Y), {'found' if pattern.beam_centre is None else 'as given'}"
    findings.facts["Symmetry"] = f"opposite points have a correlation of {symmetry:.2f}"
    if not np.ptp(pattern.counts[measured]):
        findings.problems.append("Every measured pixel has the same value.")
    elif symmetry < _LEAST_SYMMETRY and pattern.beam_centre is None:
        findings.problems.append("It is hardly symmetric, so that centre may be wrong. Give --beam-centre.")
    return findings, pattern_figure(pattern.counts, measured, views, pattern_radius((height, width), reach))


def inspect_scan(scan: Scan) -> tuple[Findings, Figure]:
    """Describe a scan's geometry, and nothing else of its header."""
    findings = Findings({"Holds": "a scan of {2} × {1} × {0} voxels".format(*scan.voxels.shape)})
    if scan.spacing_mm is None:
        findings.notes.append("It has no geometry, so its slices are read as they are stored.")
    else:
        findings.facts["Voxel size"] = "{2:.3g} × {1:.3g} × {0:.3g} mm".format(*scan.spacing_mm)
        findings.facts["Axes"] = "right to left, front to back, feet to head"
        findings.facts["Slices"] = acquired_plane(scan)
    findings.facts["Values"] = f"{scan.voxels.min():.4g} to {scan.voxels.max():.4g}"
    if scan.voxels.min() == scan.voxels.max():
        findings.problems.append("Every voxel has the same value.")
    return findings, scan_figure(scan)


def inspect_kspace(kspace: KSpace) -> tuple[Findings, Figure]:
    """Describe k-space, and reconstruct its middle slice."""
    slices, coils, *sizes = kspace.values.shape
    middle, trajectory = slice(slices // 2, slices // 2 + 1), kspace.trajectory
    if trajectory is not None and trajectory.ndim == 3:
        trajectory = trajectory[slices // 2]
    shown = replace(kspace, values=kspace.values[middle], trajectory=trajectory)
    image, acceleration = magnitude_scan(shown).voxels[0], acceleration_of(shown)

    kind = "Cartesian" if trajectory is None else "non-Cartesian"
    findings = Findings({"Holds": f"{kind} k-space of {slices} slice(s) from {coils} coil(s)"})
    if trajectory is None:
        share = float(shown.values[0].any(0).mean())
        findings.facts["Sampling"] = f"{share:.0%} of a grid of {sizes[0]} × {sizes[1]}"
    else:
        cells = np.unique(np.round(trajectory * np.array(kspace.shape) / (2 * math.pi)), axis=0)
        share = min(1, len(cells) / (math.pi / 4 * math.prod(kspace.shape or ())))
        reach = np.abs(trajectory).max() / math.pi
        findings.facts["Sampling"] = f"{sizes[0]:,} samples out to {reach:.0%} of Nyquist, over {share:.0%} of the disc"
    findings.facts["Image"] = "{} × {} pixels".format(*image.shape)
    if acceleration > 1:
        findings.notes.append(
            f"It is undersampled {acceleration:.2g} times. A model must be trained on as sparse data."
        )
        try:
            image = root_sum_of_squares(coil_images(shown, 0, True)).numpy()
            return findings, kspace_figure(shown, image, "Unaliased")
        except ValueError as error:
            findings.problems.append(str(error))
    return findings, kspace_figure(shown, image, "Zero-filled")
