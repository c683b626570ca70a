"""`nuvit backproject`: the map of any subset of particles, with its half maps and resolution, and no network."""

import json
import logging
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from nuvit_hf.cryoem.backprojection import filter_shells, flatten_outside, fsc_gains, wiener_gains
from nuvit_hf.cryoem.consensus import backproject_halves, backprojection_grid
from nuvit_hf.cryoem.figures import independence_text, write_fsc
from nuvit_hf.cryoem.masks import automatic_mask, sphere
from nuvit_hf.cryoem.pose_checks import refuse_mix_ups
from nuvit_hf.cryoem.reconstruction.saved import finished_record
from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.cryoem.selection import Selection, choose_particles, is_narrowed
from nuvit_hf.cryoem.sharpening import apply_b_factor, check_b_factor, flip_hand
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError, Particles
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.maps import read_mask, write_map
from nuvit_hf.io.particles.subsets import original_rows
from nuvit_hf.metrics.fsc import corrected_fsc, resolution
from nuvit_hf.models.devices import Device
from nuvit_hf.models.particle_images import SURE_SIGN
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.resources import Needs

MIN_BOX = 16
_CHECKED_PARTICLES, _CHECKED_BOX = (450, 2400), 24  # between those counts, a quarter of the particles
_SMALLER = "Give a smaller --box-size."
_LEAST_SIGNAL = 0.04  # the share of a shell's power that counts as signal, however little the halves agree
logger = logging.getLogger(__name__)


@enough_memory(_SMALLER)
def backproject(
    particles: str | Path,
    out: str | Path,
    *,
    mask: str | Path | None = None,
    box_size: int | None = None,
    flip: bool = False,
    b_factor: float = 0.0,
    check_poses: bool = True,
    device: Device | None = None,
    **selection: Unpack[Selection],
) -> dict[str, Any]:
    """Map the particles that `selection.choose_particles` keeps, by default all, into the new folder `out`.

    Args:
        mask: An MRC mask in the hand of the poses, in place of the automatic one.
        box_size: Fourier-crop to this even box. By default, the images' own.
        flip: Mirror every map that is written, and the mask.
        b_factor: In Å², for the filtered map. A negative one sharpens.
        check_poses: Whether to stop if a sample of the images proves a mix-up of poses, shifts or CTFs.
        device: As for `reconstruct`.
    Returns:
        What `results.json` records, among it "resolution_angstrom" and, in words, the "independence" of the halves.
    """
    out, device = Path(out).expanduser(), choose_device(device)
    refuse_existing(out)
    chosen = choose_particles(particles, **selection)
    chosen.require("poses", "ctf")
    size, width = _box_size(chosen, box_size), chosen.width_angstrom
    pixel_size = width / size
    check_b_factor(b_factor, pixel_size)
    given_mask = None if mask is None else torch.from_numpy(read_mask(mask, size, pixel_size)).to(device)
    rows = original_rows(chosen)
    band = _training_resolution(Path(run)) if (run := selection.get("run")) and is_narrowed(selection) else None

    memory = 0.8 + (60 * size**3 + 30 * backprojection_grid(size) ** 3) / 1e9
    Needs(memory, disk=20 * size**3 / 1e9).require(out, device, _SMALLER)
    stream = ParticleStream.calibrated(chosen, np.arange(len(chosen)), size, device).announced()
    half_sizes = np.bincount(stream.half_sets(stream.rows), minlength=2).tolist()
    if not min(half_sizes):
        raise InputError(
            f"The {len(chosen):,} chosen particle(s) of {chosen.path} all lie in one half set, so there is no second "
            "half map. Choose particles from both."
        )
    if check_poses:
        count = int(np.clip(len(chosen) // 4, *_CHECKED_PARTICLES))
        refuse_mix_ups(stream, count, min(size, _CHECKED_BOX), "give --no-check-poses")
    halves, density = _maps(stream, size)
    weights = automatic_mask(halves) if given_mask is None else given_mask
    curves = corrected_fsc(halves, weights)
    results: dict[str, Any] = {
        "particle_file": str(chosen.path),
        "particles": len(chosen),
        "half_sizes": half_sizes,
        "own_half_sets": chosen.half_set is not None,
        "latent_band_angstrom": band,
        "box_size": size,
        "pixel_size_angstrom": pixel_size,
        "light_on_dark": stream.stored_light_on_dark,
        "phase_flipped": stream.calibration.phase_flipped,
        "mask": "automatic" if mask is None else str(mask),
        "hand_flipped": flip,
        "b_factor": b_factor,
        "resolution_angstrom": resolution(curves.corrected, width),
        "unmasked_resolution_angstrom": resolution(curves.unmasked, width),
        "limited_by_box": reaches_nyquist(curves.corrected),
    }
    results["independence"] = independence_text(results)
    _warn(stream, results["resolution_angstrom"])

    filtered = apply_b_factor(filter_shells(density, fsc_gains(curves.corrected)), b_factor, pixel_size)
    maps = {"map": density, "map_filtered": filtered, "half_map_1": halves[0], "half_map_2": halves[1], "mask": weights}
    with atomic_path(out) as folder:
        folder.mkdir()
        for stem, volume in maps.items():
            write_map(folder / f"{stem}.mrc", (flip_hand(volume) if flip else volume).numpy(force=True), pixel_size)
        np.save(folder / "indices.npy", rows)
        write_fsc(folder, curves, results)
        (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    return results


def _box_size(particles: Particles, wanted: int | None) -> int:
    particles.check_stacks()
    if (largest := particles.common_box_size) < MIN_BOX:
        raise InputError(f"{particles.path} has a box of {largest}, below {MIN_BOX}. Extract it with less binning.")
    if wanted is not None and (wanted % 2 or not MIN_BOX <= wanted <= largest):
        raise InputError(f"--box-size is {wanted}. For {particles.path}, give an even one from {MIN_BOX} to {largest}.")
    return wanted or largest


def _maps(stream: ParticleStream, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `(2, D, D, D)` half maps and the `(D, D, D)` map of all the particles, on the images' scale.

    The corners of the box, which only some views see, are flattened.
    """
    sums, ball = backproject_halves(stream, stream.rows, size)[0], sphere(size, stream.device)
    halves, both = torch.stack([flatten_outside(half, ball) for half in sums.maps()[:, 0]]), sums.merged()
    del sums
    density = flatten_outside(both.maps(1 / wiener_gains(halves).clamp(min=_LEAST_SIGNAL) - 1)[0], ball)
    return halves * stream.map_scale(size), density * stream.map_scale(size)


def _training_resolution(run: Path) -> float:
    """Return the resolution in Å up to which the run's encoder saw the images."""
    return finished_record(run.expanduser())["results"]["band_resolution_angstrom"]


def _warn(stream: ParticleStream, resolution_angstrom: float) -> None:
    if abs(stream.sign_score) <= SURE_SIGN:
        logger.warning("Warning: these particles do not show their sign clearly, so the density may be negative.")
    if (limit := stream.particles.resolution_limit_angstrom) and resolution_angstrom < limit:
        logger.warning(
            "Warning: the file's higher-order aberrations are not applied, and may distort both half maps alike "
            "beyond %.1f Å.",
            limit,
        )
