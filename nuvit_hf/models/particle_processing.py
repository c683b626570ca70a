"""The processor's route for cryo-EM particles: arrays of images, poses and CTFs to a model's inputs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .devices import Device
from .particle_batch import ParticleBatch, from_rfft, half_disc, to_images
from .particle_data import CTF_FIELDS, MIN_DEFOCUS_ANGSTROM, SAME_SPAN, VALID_RANGES
from .particle_images import (
    SAME_LEVEL,
    SURE_SIGN,
    Calibration,
    contrast_transfer,
    cropped_spectra,
    shell_power,
    shift_phases,
    sign_score,
)

_OPTIONAL_CTF = {"phase_shift": 0.0, "ctf_bfactor": 0.0, "ctf_scale": 1.0, "ctf_phase_flipped": False}
_ENOUGH_IMAGES = 20  # to tell their sign, and their level closely
_ROUGHLY_SAME_LEVEL = 2.0


def particle_inputs(
    images: Any,
    calibration: Calibration,
    box_size: int,
    device: Device | None,
    *,
    rotations: Any = None,
    ctf: Mapping[str, Any] | None = None,
    pixel_size: float | None = None,
    shifts: Any = None,
    gain: float | None = None,
) -> ParticleBatch:
    """Crop, centre and whiten particles as a model's training data were. Names and units are `io.Particles`'s.

    Args:
        images: `(B, D, D)`, or one `(D, D)`, as extracted, and not multiplied by their CTFs.
        rotations: `(B, 3, 3)` matrices R in the model's frame. The image's frequency k is the volume's (kx, ky, 0) · R.
        ctf: The parameters of `contrast_transfer`, each one number or `(B,)`. Also `ctf_phase_flipped`, which by
            default is true if the training data were.
        pixel_size: In Å.
        shifts: `(B, 2)` t = (x, y) in pixels. Multiplying the spectrum by exp(-2πi k·t) centres the particle.
        gain: A factor for the images, negative to invert them. By default they are scaled to the training data's level.
    """
    if rotations is None or ctf is None or pixel_size is None:
        raise ValueError("Particles need all three of rotations, ctf and pixel_size.")
    arrays = _Arrays(images, calibration, box_size, device, pixel_size)
    planes = arrays.each("rotations", rotations, 3, 3)
    if (planes @ planes.mT - torch.eye(3, device=planes.device)).abs().max() > 0.01:
        raise ValueError("rotations must be rotation matrices. scipy's Rotation makes them from angles.")
    transfer, values = arrays.transfer(ctf), arrays.centred(shifts)
    gain = _matching_gain(values, calibration, box_size) if gain is None else gain
    return replace(calibration, gain=calibration.gain * gain).whitened(values, transfer, planes, box_size)


def corrected_images(
    images: Any,
    calibration: Calibration,
    box_size: int,
    device: Device | None,
    *,
    ctf: Mapping[str, Any] | None = None,
    pixel_size: float | None = None,
    shifts: Any = None,
    gain: float | None = None,
) -> torch.Tensor:
    """Return `(B, box_size, box_size)` images for a model that takes no poses: cropped, centred by any `shifts`, and
    phase-flipped by any `ctf`. The arguments are those of `particle_inputs`."""
    arrays = _Arrays(images, calibration, box_size, device, pixel_size)
    values = arrays.centred(shifts)
    gain = _matching_gain(values, calibration, box_size) if gain is None else gain
    if ctf is not None:
        values = torch.where(arrays.transfer(ctf) < 0, -values, values)
    return to_images(values * (gain * box_size / arrays.span), box_size, between_pixels=True)


class _Arrays:
    """A user's images, and the checks on what comes with them. `span` is the model's field of view, in their pixels."""

    def __init__(
        self, images: Any, calibration: Calibration, box_size: int, device: Device | None, pixel_size: float | None
    ) -> None:
        stack = _tensor("images", images, device)
        if stack.ndim not in (2, 3) or stack.shape[-1] != stack.shape[-2] or not stack.numel():
            raise ValueError(f"images has shape {tuple(stack.shape)}, but particles are (B, D, D).")
        self.stack, self.calibration, self.box_size = stack.reshape(-1, *stack.shape[-2:]), calibration, box_size
        self.span, width = float(stack.shape[-1]), calibration.field_of_view_angstrom
        if width is None and pixel_size is None:  # the training data had no pixel size either
            return
        sizes = [] if pixel_size is None else self.each("pixel_size", pixel_size).unique().tolist()
        if width is None or len(sizes) != 1 or not 0 < sizes[0] <= width / box_size * (1 + SAME_SPAN):
            raise ValueError(f"pixel_size must be one number, in Å, and at most {(width or 0) / box_size:.4g}.")
        self.span = width / sizes[0]

    def each(self, name: str, values: Any, *shape: int) -> torch.Tensor:
        """Return `(B, *shape)` values, one for each image."""
        tensor, count = _tensor(name, values, self.stack.device), len(self.stack)
        if tensor.shape != (count, *shape) and (tensor.shape != shape or (shape and count > 1)):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but must be {(count, *shape)}.")
        return tensor.expand(count, *shape)

    def centred(self, shifts: Any) -> torch.Tensor:
        """Return the `(B, P)` complex half-disc values, moved by any shifts."""
        values = from_rfft(cropped_spectra(self.stack, self.box_size, self.span))
        if shifts is None:
            return values
        return values * shift_phases(self.each("shifts", shifts, 2) / self.span, self.box_size)

    def transfer(self, ctf: Mapping[str, Any]) -> torch.Tensor:
        """Return the `(B, P)` CTFs, which are positive for images that have been phase-flipped."""
        if wrong := sorted(({*ctf} - {*CTF_FIELDS, *_OPTIONAL_CTF}) | ({*CTF_FIELDS} - {*ctf})):
            raise ValueError(
                f"ctf {'has' if wrong[0] in ctf else 'lacks'} {wrong[0]}. It needs {', '.join(CTF_FIELDS)}, and may "
                f"have {', '.join(_OPTIONAL_CTF)}."
            )
        given = {**_OPTIONAL_CTF, "ctf_phase_flipped": self.calibration.phase_flipped, **ctf}
        parameters = {name: self.each(name, values) for name, values in given.items()}
        flipped = parameters.pop("ctf_phase_flipped")[:, None] != 0
        _check_units(parameters)
        frequencies = half_disc(self.box_size, self.stack.device) / (self.calibration.field_of_view_angstrom or 1)
        transfer = contrast_transfer(frequencies, **parameters)
        return torch.where(flipped, transfer.abs(), transfer)


def _tensor(name: str, values: Any, device: Device | None) -> torch.Tensor:
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack(list(values))
    tensor = values.float() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values, np.float32))
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values. Leave those particles out.")
    return tensor.to(device)


def _check_units(ctf: dict[str, torch.Tensor]) -> None:
    if 0 < ctf["defocus_u"].median() < MIN_DEFOCUS_ANGSTROM:
        raise ValueError("defocus_u looks like µm, not Å. Multiply the defocus by 10,000.")
    for name, (low, high) in VALID_RANGES.items():
        if name in ctf and not low <= ctf[name].min() <= ctf[name].max() <= high:
            raise ValueError(
                f"{name} must be from {low:g} to {high:g}. Voltages are in kV, and contrasts are fractions."
            )


def _matching_gain(values: torch.Tensor, calibration: Calibration, box_size: int) -> float:
    """Return the factor that brings `(B, P)` centred values to the level of the calibration's particles."""
    if not (power := shell_power(values, box_size))[box_size // 4 :].any():
        raise ValueError("The images are blank. Check how they were read.")
    are_enough = len(values) >= _ENOUGH_IMAGES
    level = calibration.level_for(power.tolist(), box_size, SAME_LEVEL if are_enough else _ROUGHLY_SAME_LEVEL)
    if are_enough and sign_score(values, box_size) * calibration.gain < -SURE_SIGN:
        raise ValueError(
            f"These particles seem to have the opposite sign to the model's training data. Pass gain={-level:.3g} to "
            f"invert them, or gain={level:.3g} if they have the same sign and are hollow."
        )
    return level
