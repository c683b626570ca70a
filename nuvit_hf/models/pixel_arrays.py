"""Pictures and arrays as users hold them, brought to one layout and one scale."""

from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

VALUE_SCALES = ("by_type", "8_bit", "as_stored", "bright_level")
_OVERSHOOT = 1.25  # filters such as Lanczos resampling leave a picture's range by a little


Pixels = TypeVar("Pixels", NDArray[Any], torch.Tensor)


def as_array(image: Image.Image | NDArray[Any]) -> NDArray[Any]:
    """Return a picture's `(H, W)` or `(H, W, 3)` pixels, or an array as it is."""
    if isinstance(image, Image.Image) and image.mode not in ("L", "RGB", "F") and not image.mode.startswith("I"):
        image = image.convert("L" if image.mode in ("1", "LA") else "RGB")
    return np.asarray(image)


def stored_type(pixels: Pixels) -> np.dtype:
    """Return the NumPy type of an array, or of a tensor on any device."""
    if not isinstance(pixels, torch.Tensor):
        return pixels.dtype
    return np.dtype("float32" if pixels.dtype == torch.bfloat16 else str(pixels.dtype).removeprefix("torch."))


def channels_first(image: Any, num_channels: int, layout: str | None = None) -> Any:
    """Return one image as `(C, H, W)` of its own type, without any alpha channel. A tensor stays on its device.

    Args:
        layout: "channels_first" or "channels_last". By default it follows from the shape.
    """
    is_tensor = isinstance(image, torch.Tensor)
    array, layout = (
        image if is_tensor else as_array(image),
        "channels_last" if isinstance(image, Image.Image) else layout,
    )
    if stored_type(array).kind not in "buifc" or 0 in array.shape:
        raise ValueError(f"An image must be an array of numbers, but this has type {array.dtype}, shape {array.shape}.")
    if array.ndim == 2:
        return array[None]
    if array.ndim == 3:
        first = layout != "channels_last" and array.shape[0] in (1, 3, num_channels)
        last = layout != "channels_first" and array.shape[2] in (1, 2, 3, 4, num_channels)
        if first and (is_tensor or not last):
            return array
        if last:
            has_alpha = array.shape[2] in (2, 4) and array.shape[2] != num_channels
            return array[..., : -1 if has_alpha else None].swapaxes(0, 2).swapaxes(1, 2)
    shapes = {"channels_first": "(C, H, W)", "channels_last": "(H, W, C)"}.get(layout or "", "(H, W, C) or (C, H, W)")
    raise ValueError(
        f"An array of shape {tuple(array.shape)} is not one image: that is (H, W), {shapes}. "
        "Split a stack or volume into its slices."
    )


def is_8_bit(pixels: Pixels) -> bool:
    """Tell whether an image is an ordinary picture rather than a measurement with a range of its own."""
    return stored_type(pixels) in (np.uint8, np.bool_)


def full_scale(array: Pixels, value_scale: str) -> float:
    """Return the number that an image is divided by, under one of `VALUE_SCALES`.

    "by_type" maps unsigned 8-bit and 16-bit integers to [0, 1] and leaves the rest alone. "8_bit", for models
    trained on pictures, also takes a picture held in a wider type. "as_stored" is for models trained on measurements.
    "bright_level" is for models trained on MRI data: the processor scales an image as it does a scan.
    """
    if value_scale == "as_stored":
        if is_8_bit(array):
            raise ValueError(
                "This image is 8-bit, but the model takes 16-bit or float values as they are stored. Give it the "
                "original data. The stock image-classification pipeline clips files to 8 bits: use "
                "pipeline('nuvit-classification')."
            )
        return 1.0
    dtype = stored_type(array)
    if dtype == np.bool_ or value_scale == "bright_level":
        return 1.0
    if dtype.kind == "u" and dtype.itemsize <= 2:
        return float(np.iinfo(dtype).max)
    if value_scale == "by_type":
        return 1.0
    low, high = float(array.real.min()), float(array.real.max())
    for top in (1.0, 255.0) if dtype.kind == "f" else (255.0,):
        if (1 - _OVERSHOOT) * top <= low and high <= _OVERSHOOT * top:
            return top
    raise ValueError(
        f"This {dtype} image has values from {low:g} to {high:g}, but the model takes 8-bit pictures. "
        "Scale it to between 0 and 1, or 0 and 255."
    )
