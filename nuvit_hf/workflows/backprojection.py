"""`nuvit backproject`: the map of any subset of particles, with its half maps and resolution, and no network."""

import json
import logging
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from nuvit_hf.cryoem.finished_maps import FinishedMaps, memory_needed
from nuvit_hf.cryoem.masks import contour_level
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.pose_checks import refuse_mix_ups
from nuvit_hf.cryoem.reconstruction.saved import finished_record
from nuvit_hf.cryoem.resolution import reaches_nyquist
from nuvit_hf.cryoem.selection import Selection, choose_particles, is_narrowed
from nuvit_hf.cryoem.sharpening import apply_b_factor, check_b_factor
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.cryoem.symmetry import require_symmetry
from nuvit_hf.cryoem.uneven_resolution import directional_fsc, local_resolution
from nuvit_hf.io import InputError, Particles
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.maps import read_mask
from nuvit_hf.io.particles.subsets import original_rows
from nuvit_hf.metrics.fsc import resolution
from nuvit_hf.models.devices import Device
from nuvit_hf.models.particle_images import SURE_SIGN
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.resources import Needs

MIN_BOX = 16
_CHECKED_PARTICLES, _CHECKED_BOX = (450, 2400), 24  # between those counts, a quarter of the particles
_SMALLER = "Give a smaller --box-size."
logger = logging.getLogger(__name__)


@enough_memory(_SMALLER)
def backproject(
    particles: str | Path,
    out: str | Path,
    *,
    mask: str | Path | None = None,
    symmetry: str | None = None,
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
        symmetry: A point group to apply, such as "D2", in RELION's axes.
        box_size: Fourier-crop to this even box. By default, the images' own.
        flip: Mirror every map that is written, and the mask.
        b_factor: In Å², for the filtered map. A negative one sharpens. The sharpened map finds its own.
        check_poses: Whether to stop if a sample of the images proves a mix-up of poses, shifts or CTFs, or that
            the molecule lacks the symmetry.
        device: As for `reconstruct`.
    Returns:
        What `results.json` records, among it "resolution_angstrom" and, in words, the "independence" of the halves.
    """
    out, device, group = Path(out).expanduser(), choose_device(device), PointGroup.named(symmetry)
    refuse_existing(out)
    chosen = choose_particles(particles, **selection)
    chosen.require("poses", "ctf")
    size, width = _box_size(chosen, box_size), chosen.width_angstrom
    pixel_size = width / size
    check_b_factor(b_factor, pixel_size)
    given_mask = None if mask is None else torch.from_numpy(read_mask(mask, size, pixel_size)).to(device)
    rows = np.unique(original_rows(chosen))
    band = _training_resolution(Path(run)) if (run := selection.get("run")) and is_narrowed(selection) else None

    Needs(memory_needed(size), disk=28 * size**3 / 1e9).require(out, device, _SMALLER)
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
        require_symmetry(stream, group, "give --no-check-poses")
    maps = FinishedMaps.of(stream, stream.rows, size, given_mask, group)
    curves, cones = maps.curves, directional_fsc(maps.halves * maps.mask)
    by_direction = [resolution(curve, width) for curve in cones.curves]
    local = local_resolution(maps.halves, width, maps.resolution_angstrom)
    filtered = maps.filtered()
    sharpened, automatic_b_factor = maps.sharpened(filtered)
    in_molecule = local[(maps.mask > 0.5 * maps.mask.max()) & (filtered > contour_level(filtered))]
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
        "automatic_b_factor": automatic_b_factor,
        "symmetry": group.name,
        "resolution_angstrom": maps.resolution_angstrom,
        "directional_resolution_angstrom": [min(by_direction), max(by_direction)],
        "local_resolution_angstrom": np.quantile(in_molecule.numpy(force=True), [0.05, 0.95]).tolist()
        if len(in_molecule)
        else None,
        "unmasked_resolution_angstrom": resolution(curves.unmasked, width),
        "limited_by_box": reaches_nyquist(curves.corrected),
    }
    from nuvit_hf.cryoem.figures import independence_text, write_fsc  # bad input is refused without waiting for these

    results["independence"] = independence_text(results)
    if abs(stream.sign_score) <= SURE_SIGN:
        logger.warning("Warning: these particles do not show their sign clearly, so the density may be negative.")

    others = {"map": maps.density, "map_filtered": apply_b_factor(filtered, b_factor, pixel_size), "mask": maps.mask}
    others |= {"map_sharpened": sharpened, "local_resolution": local}
    with atomic_path(out) as folder:
        folder.mkdir()
        maps.write(folder, others, flip)
        np.save(folder / "indices.npy", rows)
        write_fsc(folder, curves, cones, results)
        (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    return results


def _box_size(particles: Particles, wanted: int | None) -> int:
    particles.check_stacks()
    if (largest := particles.common_box_size) < MIN_BOX:
        raise InputError(f"{particles.path} has a box of {largest}, below {MIN_BOX}. Extract it with less binning.")
    if wanted is not None and (wanted % 2 or not MIN_BOX <= wanted <= largest):
        raise InputError(f"--box-size is {wanted}. For {particles.path}, give an even one from {MIN_BOX} to {largest}.")
    return wanted or largest


def _training_resolution(run: Path) -> float:
    """Return the resolution in Å up to which the run's encoder saw the images."""
    return finished_record(run.expanduser())["results"]["band_resolution_angstrom"]
