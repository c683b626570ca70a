"""Pictures and arrays as users hold them, brought to one layout and one scale."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

VALUE_SCALES = ("by_type", "8_bit", "as_stored", "bright_level", "standardised", "log_counts")
_OVERSHOOT = 1.25  # filters such as Lanczos resampling leave a picture's range by a little
DIM_BITS = 14  # a 16-bit picture that needs no more may be a camera's 10-, 12- or 14-bit one
_ORIENTED_BY = frozenset({"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"})
_PHOTOMETRIC, _MIN_IS_WHITE = 262, 0
_MOST_SATURATED = 0.02  # of an 8-bit slice; windowing leaves about 1%
_MOST_BLACK = 0.2
_USE_OUR_PIPELINE = "transformers' own image loader {}: import nuvit_hf, and give the pipeline a file's path."


class UnknownBitDepthError(ValueError):
    """A 16-bit picture may be a dark one, or may use fewer bits."""


def as_array(image: Image.Image | NDArray[Any]) -> NDArray[Any]:
    """Return a picture's `(H, W)` or `(H, W, 3)` pixels as a viewer shows them, or an array as it is."""
    if not isinstance(image, Image.Image):
        return np.asarray(image)
    if getattr(image, "tile", None):
        image.load()  # some tags follow the pixels in the file
    if not _ORIENTED_BY.isdisjoint(image.info):
        image = ImageOps.exif_transpose(image)
    if image.mode in ("L", "RGB") and "transparency" not in image.info:
        return np.asarray(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _MIN_IS_WHITE:  # Pillow inverts only up to 8 bits
            return inverted(values)
        if (key := image.info.get("transparency")) is not None:
            return np.where(values == key, 2**16 - 1, values).astype(values.dtype)
        return values
    is_gray = image.mode in ("1", "L", "LA", "La")
    if not image.has_transparency_data or (image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255):
        return np.asarray(image.convert("L" if is_gray else "RGB"))
    values = np.asarray(image.convert("LA" if is_gray else "RGBA"))
    if image.mode == "RGB" and image.format is None and not values[..., 3].any():
        raise ValueError(
            "Every pixel of this image has its transparent colour. " + _USE_OUR_PIPELINE.format("drops transparency")
        )
    shown = flattened(values)
    return shown[..., 0] if is_gray else shown


def inverted(values: NDArray[Any], bits: int | None = None) -> NDArray[Any]:
    """Swap black and white, in values that use all the bits of their type or the `bits` given."""
    if values.dtype.kind == "u" and bits:
        return values ^ values.dtype.type(2**bits - 1)
    return 1 - values if values.dtype.kind == "f" else ~values


def flattened[Pixels: (NDArray[Any], torch.Tensor)](pixels: Pixels) -> Pixels:
    """Lay `(H, W, C + 1)` pixels that end with an alpha channel on white, or on black if only white would show."""
    if isinstance(pixels, torch.Tensor):
        on_host = pixels.detach().cpu()
        values = (on_host.float() if on_host.dtype == torch.bfloat16 else on_host).numpy()
        return torch.from_numpy(flattened(values)).to(pixels.device)
    colours, alpha, kind = pixels[..., :-1], pixels[..., -1:], pixels.dtype.kind
    lowest, highest = alpha.min(), alpha.max()
    if kind != "c" and lowest == highest and (pixels.dtype != np.uint8 or lowest in (0, 1, 255)):
        return colours  # opaque on whatever scale, or the channel is padding
    white = np.iinfo(pixels.dtype).max if kind == "u" and pixels.itemsize <= 2 else 1 if kind == "b" else 255
    if kind == "f" and highest <= 1:
        white = 1 if colours.max() <= _OVERSHOOT else 255
    if kind == "c" or not 0 <= lowest <= highest <= white:
        raise ValueError(
            f"The last of this image's {pixels.shape[2]} channels is no alpha channel. "
            "Give a gray or RGB image, or a model with that many channels. "
            "Real and imaginary parts belong in one complex array."
        )
    opacity = alpha.astype(np.float32) / np.float32(1 if kind == "f" and highest <= 1 else white)
    ink = (white - colours.astype(np.float32)) * opacity
    shown = white - ink if ink.max() > 0.05 * white else colours * opacity
    return (shown if kind == "f" else shown.round()).astype(pixels.dtype)


def refuse_clipped(image: Any, may_be_black: bool = True) -> None:
    """Stop at a gray image that was converted to RGB, and that shows the marks of having had more than 8 bits.

    A slice has a black ground, but in a particle's image much black means that negative values were cut off.
    """
    if not isinstance(image, Image.Image) or image.mode != "RGB" or image.format is not None:
        return
    red, green, blue = np.reshape(image.histogram(), (3, 256))
    is_gray = (red == green).all() and (red == blue).all()
    is_cut = red[255] > _MOST_SATURATED * red.sum() or (not may_be_black and red[0] > _MOST_BLACK * red.sum())
    if is_gray and (is_cut or not red[2:].any()):
        raise ValueError(
            "This image is saturated or blank, as a 16-bit or float file is once it is converted to RGB. "
            + _USE_OUR_PIPELINE.format("clips files to 8 bits")
        )


def stored_type(pixels: NDArray[Any] | torch.Tensor) -> np.dtype:
    """Return the NumPy type of an array, or of a tensor on any device."""
    if not isinstance(pixels, torch.Tensor):
        return pixels.dtype
    return np.dtype("float32" if pixels.dtype == torch.bfloat16 else str(pixels.dtype).removeprefix("torch."))


def channels_first(image: Any, num_channels: int, layout: str | None = None) -> Any:
    """Return one image as `(C, H, W)` of its own type, with any alpha channel applied. A tensor stays on its device.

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
            return (flattened(array) if has_alpha else array).swapaxes(0, 2).swapaxes(1, 2)
    shapes = {"channels_first": "(C, H, W)", "channels_last": "(H, W, C)"}.get(layout or "", "(H, W, C) or (C, H, W)")
    raise ValueError(
        f"An array of shape {tuple(array.shape)} is not one image: that is (H, W), {shapes}. "
        "Split a stack or volume into its slices."
    )


def gray_counts(image: Any) -> NDArray[Any]:
    """Return a picture as `(H, W)`: of its own type if its channels are alike, and otherwise as their mean."""
    channels = channels_first(image.numpy(force=True) if isinstance(image, torch.Tensor) else image, 1)
    return channels[0] if (channels[1:] == channels[0]).all() else channels.mean(0)


def is_8_bit(pixels: NDArray[Any] | torch.Tensor) -> bool:
    """Tell whether an image is an ordinary picture rather than a measurement with a range of its own."""
    return stored_type(pixels) in (np.uint8, np.bool_)


def is_wide_integer(item: Any) -> bool:
    """Tell an image of whole numbers that have more than 8 bits."""
    if isinstance(item, Image.Image):
        return item.mode.startswith("I")
    return hasattr(item, "itemsize") and stored_type(item).kind in "ui" and item.itemsize > 1


def bits_in_use(item: Any) -> int:
    """Return how many bits an unsigned 16-bit picture needs, and 0 for anything else."""
    if not is_wide_integer(item):
        return 0
    values = item.cpu().numpy() if isinstance(item, torch.Tensor) else as_array(item)
    if values.dtype.kind != "u" or values.itemsize != 2:
        return 0
    bits = int(values.max()).bit_length()
    is_widened = bits <= DIM_BITS and bits and any(not (values % step).any() for step in (257, 256))  # from 8 bits
    return 16 if is_widened else bits


def with_significant_bits(item: Any, bits: int) -> Any:
    """Bring a picture of wide whole numbers, which use this many bits, to [0, 1]. Anything else stays as it is."""
    if not is_wide_integer(item):
        return item
    values: Any = item if isinstance(item, torch.Tensor) else as_array(item)
    top = _stated_top(values, bits)
    return values.float() / top if isinstance(values, torch.Tensor) else values.astype(np.float32) / top


def _stated_top(pixels: NDArray[Any] | torch.Tensor, bits: int) -> float:
    values = pixels.long() if isinstance(pixels, torch.Tensor) else pixels
    if values.min() < 0 or int(values.max()) >= 2**bits:
        raise ValueError(
            f"This image has values from {values.min()} to {values.max()}, but is read as {bits}-bit, as its set or "
            "the model's is. Pass --significant-bits (in Python, significant_bits) with its own number."
        )
    return 2.0**bits - 1


def full_scale(array: NDArray[Any] | torch.Tensor, value_scale: str, significant_bits: int | None = None) -> float:
    """Return the number that an image is divided by, under one of `VALUE_SCALES`.

    "by_type" maps unsigned 8-bit and 16-bit integers to [0, 1] and leaves the rest alone. "8_bit", for models
    trained on pictures, also takes a picture held in a wider type. "as_stored" is for models trained on measurements.
    "bright_level" is for models trained on MRI data: the processor scales an image as it does a scan.
    "standardised" is for particles without poses: it gives each image a mean of 0 and a standard deviation of 1.
    "log_counts" is for measurements with a very wide range, which the processor compresses.
    """
    if value_scale in ("as_stored", "log_counts"):
        if is_8_bit(array):
            raise ValueError(
                "This image is 8-bit, but the model takes 16-bit or float values as they are stored. Give it the "
                "original data. " + _USE_OUR_PIPELINE.format("clips files to 8 bits")
            )
        return 1.0
    dtype = stored_type(array)
    if dtype == np.bool_ or value_scale in ("bright_level", "standardised"):
        return 1.0
    if significant_bits and is_wide_integer(array):
        return _stated_top(array, significant_bits)
    if dtype.kind == "u" and dtype.itemsize <= 2:
        if dtype.itemsize == 2 and value_scale == "8_bit" and 0 < (bits := bits_in_use(array)) <= DIM_BITS:
            raise UnknownBitDepthError(
                f"This 16-bit image uses only {bits} bits, so it is either dark or from a camera with fewer than 16. "
                "Say how many with --significant-bits (in Python, significant_bits), such as 12 or 16."
            )
        return float(np.iinfo(dtype).max)
    if value_scale == "by_type":
        return 1.0
    low, high = float(array.real.min()), float(array.real.max())
    for top in (1.0, 255.0) if dtype.kind == "f" else (255.0,):
        if (1 - _OVERSHOOT) * top <= low and high <= _OVERSHOOT * top:
            return top
    raise ValueError(
        f"This {dtype} image has values from {low:g} to {high:g}, but the model takes 8-bit pictures. "
        "Scale it to between 0 and 1, or 0 and 255, or for whole numbers pass --significant-bits."
    )
