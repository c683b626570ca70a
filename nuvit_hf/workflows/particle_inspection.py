"""What `nuvit inspect` finds in a particle file."""

from dataclasses import dataclass, field

import numpy as np
import torch
from matplotlib.figure import Figure

from nuvit_hf.analysis.backprojection import denoise
from nuvit_hf.analysis.masks import sphere
from nuvit_hf.analysis.pose_checks import SURE, advantage, alternatives, trial
from nuvit_hf.data.examples import sample_rows
from nuvit_hf.data.particle_source import ParticleSource
from nuvit_hf.data.particle_stream import SURE_SIGN, ParticleStream, centring, usable_box_size
from nuvit_hf.io import InputError, Particles
from nuvit_hf.metrics.fsc import fsc, last_shell_above
from nuvit_hf.report.inspection import QuickMap, particle_figure

_BOX = 48
_MOST_PARTICLES, _MOST_PIXELS = 4500, 2**29
_FEWEST_TO_CHECK = 300
_PICTURES = 16
_ADVICE = {
    "inverted rotations": "Check the conversion that wrote the poses.",
    "reversed shifts": "Check the conversion that wrote the shifts.",
    "no shifts": "The stack may have been centred already.",
    "no CTF phase flips": "The stack may have been phase-flipped already. Use the particles as they were extracted.",
}


@dataclass
class Findings:
    """`problems` would give a wrong result or none. `notes` limit what the file can be used for."""

    facts: dict[str, str]
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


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
        "Poses": "not given" if particles.rotations is None else "3D",
        "Half sets": "not given" if particles.half_set is None else "given",
    }
    if particles.optics_group is not None:
        facts["Optics groups"] = str(len(np.unique(particles.optics_group)))
    return facts


def inspect_particles(particles: Particles) -> tuple[Findings, Figure]:
    """Check the metadata, a sample of the images and, with poses and CTFs, whether they fit together."""
    findings, usable = Findings(_facts(particles)), True
    for need, given in (("poses", particles.rotations), ("ctf", particles.defocus_u)):
        try:
            particles.require(need)  # type: ignore[arg-type]
        except InputError as error:
            usable = False
            (findings.notes if given is None else findings.problems).append(str(error))
    if particles.defocus_u is not None and 0 < np.nanmedian(particles.defocus_u) < 20:
        findings.problems.append("The defocus looks like µm, but is read as Å. Multiply it by 10,000.")
    if limit := particles.resolution_limit_angstrom:
        findings.notes.append(
            f"Beam tilt and other aberrations are not applied, so maps stop at {limit:.1f} Å at best."
        )

    pictures = quick_map = None
    try:
        source = ParticleSource(particles)
        count = min(_MOST_PARTICLES, _MOST_PIXELS // particles.common_box_size**2)
        rows, size = sample_rows(np.arange(len(particles)), count), min(_BOX, usable_box_size(particles))
        pictures = source.pictures(sample_rows(rows, _PICTURES))
        stream = ParticleStream.calibrated(particles, rows, size)
        sign = "light on dark" if stream.sign_score > 0 else "dark on light"
        findings.facts["Sign"] = sign if abs(stream.sign_score) > SURE_SIGN else f"probably {sign}"
        if usable and len(rows) >= _FEWEST_TO_CHECK:
            quick_map = _check_fit(stream, rows, size, findings)
        elif usable:
            findings.notes.append(f"Checking the poses and CTFs takes at least {_FEWEST_TO_CHECK} particles.")
    except InputError as error:
        if str(error) not in findings.problems:
            findings.problems.append(str(error))
    return findings, particle_figure(particles, pictures, quick_map)


def _check_fit(stream: ParticleStream, rows: np.ndarray, size: int, findings: Findings) -> QuickMap:
    batch, particles = stream.batch(rows, size), stream.particles
    thirds = torch.tensor(np.unique(particles.image_ids[rows], return_inverse=True)[1] % 3)
    given, others = trial(batch, thirds, size), alternatives(batch, centring(particles, rows, size))
    trials = {name: trial(other, thirds, size) for name, other in others.items()}
    scores = {name: advantage(given, other) for name, other in trials.items()}
    curve, width = fsc(*given.halves * sphere(size)), particles.field_of_view_angstrom or np.nan

    findings.facts["Quick map"] = (
        f"{width / max(last_shell_above(curve, 0.143), 1):.0f} Å, of at best {width / (size / 2 - 1):.0f} Å"
    )
    findings.facts["Better than"] = ", ".join(f"{name} ({score:+.0f})" for name, score in scores.items())
    findings.facts["Better than"] += "; in standard errors"
    for name, advice in _ADVICE.items():
        if scores[name] < -SURE and scores[name] == min(scores.values()):
            findings.problems.append(f"The images fit better with {name}. {advice}")
    if scores["shuffled rotations"] < SURE and not findings.problems:
        findings.problems.append(
            "The poses fit the images no better than random ones. Check that the rows belong to this stack, in this "
            "order. A nearly spherical or very faint particle can give the same result."
        )
    # Shuffling right CTFs would cost about this much. If it costs nothing, they were not right.
    cost = (given.predictions - trials["shuffled CTFs"].predictions).square().sum(1)
    if scores["shuffled CTFs"] < SURE / 2 and float(cost.sum().sqrt()) / 2 > 3 * SURE and not findings.problems:
        findings.problems.append("The CTFs fit the images no better than shuffled ones. Check the order of their rows.")
    return QuickMap(denoise(given.halves[:, None], sphere(size))[0].numpy(), curve.numpy())
