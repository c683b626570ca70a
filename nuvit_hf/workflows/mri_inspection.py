"""`nuvit inspect` on a scan or on k-space."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from nuvit_hf.io.kspace import KSpaceOptions, read_kspace
from nuvit_hf.io.scans import read_scan
from nuvit_hf.models.mri_images import acquired_plane, reconstruct
from nuvit_hf.report.mri import kspace_figure, scan_figure
from nuvit_hf.workflows.particle_inspection import Findings

_NEARLY_FULL = 0.7  # partial Fourier and rounded corners leave more than this


def inspect_scan(path: Path) -> tuple[Findings, Figure]:
    """Describe a scan's geometry, and nothing else of its header."""
    scan = read_scan(path)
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


def inspect_kspace(path: Path, options: KSpaceOptions) -> tuple[Findings, Figure]:
    """Describe k-space, and reconstruct its middle slice."""
    kspace = read_kspace(path, **options)
    slices, coils, *sizes = kspace.values.shape
    middle, trajectory = slice(slices // 2, slices // 2 + 1), kspace.trajectory
    if trajectory is not None and trajectory.ndim == 3:
        trajectory = trajectory[slices // 2]
    shown = replace(kspace, values=kspace.values[middle], trajectory=trajectory)
    image = reconstruct(shown).voxels[0]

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
    if share < _NEARLY_FULL:
        findings.notes.append("It is undersampled. A model sees the artefacts, so train on data that has them too.")
    return findings, kspace_figure(shown, image)
