"""Single images from PNG, JPEG, TIFF, NPY and MRC files, at their full depth."""

import math
from io import BytesIO
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import open_mrc

Picture = Image.Image | NDArray[Any]

IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".tif",
    ".tiff",
    ".bmp",
    ".webp",
    ".gif",
    ".pgm",
    ".ppm",
    ".npy",
    ".mrc",
)
MAX_IMAGE_VALUES = 2**29  # a 13,000² colour image; the largest electron detectors give 2²⁷
_PNG_BIT_DEPTH_OFFSET = 24


def read_image(path: Path) -> Picture:
    """Read one image: a PIL image if it is an 8-bit picture, else an `(H, W)` or `(H, W, C)` array as stored."""
    if not path.is_file():
        raise InputError(f"{path}: there is no such file. Check the path.")
    if path.suffix.lower() != ".mrc":
        return decode_image(path.read_bytes(), str(path))
    with open_mrc(path) as mrc:
        _check_single(math.prod(mrc.data.shape[:-2]), mrc.data.shape, str(path))
        return np.array(mrc.data).reshape(mrc.data.shape[-2:])


def decode_image(data: bytes, name: str) -> Picture:
    """Decode a file's bytes as `read_image` does. The format follows from the content; `name` is for errors."""
    try:
        return _decode(data, name)
    except InputError:
        raise
    except Exception as error:  # each decoder has errors of its own
        cause = "not an image in a known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{name} cannot be read ({cause}). It may be damaged: replace or remove it.") from error


def _decode(data: bytes, name: str) -> Picture:
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        stream = BytesIO(data)
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        _check_single(1, read_header(stream)[0], name)
        return np.load(BytesIO(data), allow_pickle=False)
    # Pillow would cut deep colour images to 8 bits, and cannot open most float TIFFs.
    if data.startswith((b"II", b"MM")):
        with tifffile.TiffFile(BytesIO(data)) as tiff:
            series = tiff.series[0]
            _check_single(
                max(len(series), sum(not page.aspage().is_reduced for page in tiff.pages)), series.shape, name
            )
            if series.dtype not in (np.uint8, np.bool_):
                return series.asarray()
    image = Image.open(BytesIO(data))
    _check_single(1, (image.height, image.width, len(image.getbands())), name)
    if image.format == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16:
        return imagecodecs.png_decode(data)
    ImageOps.exif_transpose(image, in_place=True)  # loads the pixels too
    return np.asarray(image).astype(np.uint16) if image.mode == "I" and image.format == "PPM" else image


def _check_single(count: int, shape: tuple[int, ...], name: str) -> None:
    if count != 1:
        raise InputError(f"{name} holds {count} images, where one is expected. Save each as a file of its own.")
    if math.prod(shape) > MAX_IMAGE_VALUES:
        raise InputError(f"{name} has shape {shape}, over the limit of {MAX_IMAGE_VALUES:,} values. Bin or crop it.")
