"""What `nuvit inspect` finds in a particle file."""

import numpy as np
import torch
from matplotlib.figure import Figure

from nuvit_hf.cryoem.backprojection import denoise
from nuvit_hf.cryoem.figures import QuickMap, particle_figure
from nuvit_hf.cryoem.masks import sphere
from nuvit_hf.cryoem.pose_checks import FEWEST_TO_CHECK, POSES_DO_NOT_MATTER, PoseCheck, check_sample
from nuvit_hf.cryoem.resolution import reaches_nyquist, resolution_text
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.cryoem.symmetry import SymmetryCheck
from nuvit_hf.io import InputError, Particles
from nuvit_hf.metrics.fsc import fsc, resolution
from nuvit_hf.models.particle_images import SURE_SIGN
from nuvit_hf.report.inspection import Findings
from nuvit_hf.train.rows import sample_rows

_BOX = 48
_MOST_PARTICLES, _MOST_PIXELS = 4500, 2**29
_PICTURES = 16


def _span(values: np.ndarray | None, unit: str) -> str:
    if values is None:
        return "not given"
    low, high = f"{values.min():.5g}", f"{values.max():.5g}"
    return f"{low} {unit}" if low == high else f"{low} to {high} {unit}"


def _facts(particles: Particles) -> dict[str, str]:
    images, stacks = len(np.unique(particles.image_ids)), len(np.unique(particles.stack_ids))
    copies = f", which are copies of {images:,} images" if images < len(particles) else ""
    facts = {
        "Holds": f"{len(particles):,} particles{copies} in {stacks:,} stack(s)",
        "Box": _span(particles.box_size, "pixels"),
        "Pixel size": _span(particles.pixel_size, "Å"),
        "Voltage": _span(particles.voltage, "kV"),
        "Defocus": _span(particles.defocus_u, "Å"),
        "Poses": "3D" if particles.has_poses else "none in 3D",
        "Half sets": "not given" if particles.half_set is None else "given",
    }
    if particles.optics_group is not None:
        facts["Optics groups"] = str(len(np.unique(particles.optics_group)))
    return facts


def inspect_particles(particles: Particles, device: torch.device) -> tuple[Findings, Figure]:
    """Check the metadata, a sample of the images and, with poses and CTFs, whether they fit together."""
    findings, usable = Findings(_facts(particles)), True
    for need, given in (("poses", particles.has_poses), ("ctf", particles.defocus_u is not None)):
        try:
            particles.require(need)  # type: ignore[arg-type]
        except InputError as error:
            usable = False
            (findings.problems if given else findings.notes).append(str(error))

    pictures = quick_map = None
    try:
        source = ParticleSource(particles)
        kinds = zip(("odd", "even", "magnification"), particles.aberrations, strict=True)
        if present := [name for name, values in kinds if values is not None]:
            findings.facts["Aberrations"] = f"{', '.join(present)}; all are applied"
        count = min(_MOST_PARTICLES, _MOST_PIXELS // particles.common_box_size**2)
        rows, size = sample_rows(np.arange(len(particles)), count), min(_BOX, particles.common_box_size)
        pictures = source.pictures(sample_rows(rows, _PICTURES))
        stream = ParticleStream.calibrated(particles, rows, size, device)
        sign = "light on dark" if stream.stored_light_on_dark else "dark on light"
        findings.facts["Sign"] = sign if abs(stream.sign_score) > SURE_SIGN else f"probably {sign}"
        if usable and (check := check_sample(stream, rows, size)):
            quick_map = _describe_check(check, particles.width_angstrom, findings)
            group = SymmetryCheck(stream).suggestion() if check.poses_matter and not check.problem else None
            findings.facts["Symmetry"] = f"{group.name}; give --symmetry {group.name}" if group else "none seen"
        elif usable:
            findings.notes.append(f"Checking the poses and CTFs takes at least {FEWEST_TO_CHECK} particles.")
        if stream.flip_note and not findings.problems:  # wrong CTFs can pass for phase flips
            findings.notes.append(stream.flip_note)
    except InputError as error:
        if str(error) not in findings.problems:
            findings.problems.append(str(error))
    return findings, particle_figure(particles, pictures, quick_map)


def _describe_check(check: PoseCheck, field_of_view_angstrom: float, findings: Findings) -> QuickMap:
    mask = sphere(check.halves.shape[-1], check.halves.device)
    curve = fsc(*check.halves * mask)
    found = resolution_text(resolution(curve, field_of_view_angstrom), reaches_nyquist(curve))
    findings.facts["Quick map"] = f"at box {len(mask)}, {found}"
    findings.facts["Better than"] = ", ".join(
        f"{name} ({advantage:+.0f})" for name, advantage in check.advantages.items()
    )
    findings.facts["Better than"] += "; in standard errors"
    if check.problem or not check.poses_matter:
        findings.problems.append(check.problem or POSES_DO_NOT_MATTER)
    return QuickMap(denoise(check.halves[:, None], mask)[0].numpy(force=True), curve.numpy())
