"""Single images from PNG, JPEG, TIFF, NPY and MRC files, at their full depth."""

import math
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.maps import open_mrc
from nuvit_hf.io.memory import fitting_in_memory, raise_if_memory
from nuvit_hf.io.tiff import oriented, read_tiff
from nuvit_hf.models.pixel_arrays import flattened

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
    """Read one image: a PIL image if it is an 8-bit picture, else an `(H, W)` or `(H, W, C)` array of its own type."""
    if path.suffix.lower() != ".mrc":
        try:
            with path.open("rb") as file:
                return _decode(file, path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise InputError(f"{path}: there is no such file. Check the path.") from None
    with open_mrc(path) as mrc, fitting_in_memory(path):
        _check_single(math.prod(mrc.data.shape[:-2]), mrc.data.shape, path)
        return np.array(mrc.data).reshape(mrc.data.shape[-2:])


def decode_image(data: bytes, name: str) -> Picture:
    """Decode a file's bytes as `read_image` does. The format follows from the content; `name` is for errors."""
    return _decode(BytesIO(data), name)


def _decode(file: BinaryIO, name: str | Path) -> Picture:
    try:
        start = file.read(_PNG_BIT_DEPTH_OFFSET + 1)
        file.seek(0)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_npy(file, name)
        if start.startswith((b"II", b"MM")):
            pixels = read_tiff(file, name, lambda count, shape: _check_single(count, shape, name))
            if pixels is not None:
                return pixels
        return _read_picture(file, start, name)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{name} is over this format's limit of {limit:,} pixels. Bin or crop it.") from error
    except Exception as error:  # each decoder has errors of its own
        raise_if_memory(error, name)
        cause = "not an image in a known format" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{name} cannot be read ({cause}). It may be damaged: replace or remove it.") from error


def _read_npy(file: BinaryIO, name: str | Path) -> NDArray[Any]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    _check_single(1, shape, name)
    start = file.tell()
    if dtype.hasobject or file.seek(0, 2) - start < math.prod(shape) * dtype.itemsize:
        raise ValueError("it holds Python objects" if dtype.hasobject else "it is shorter than its header says")
    file.seek(start)
    values = np.empty(math.prod(shape), dtype)
    file.readinto(values.view(np.uint8))  # type: ignore[attr-defined]
    return values.reshape(shape, order="F" if is_fortran else "C")


def _read_picture(file: BinaryIO, start: bytes, name: str | Path) -> Picture:
    image = Image.open(file)
    _check_single(1, (image.height, image.width, len(image.getbands())), name)
    if image.format == "PNG" and start[_PNG_BIT_DEPTH_OFFSET] == 16:  # Pillow would cut its colours to 8 bits
        import imagecodecs

        file.seek(0)
        data = file.read()
        pixels = imagecodecs.png_decode(data)
        if pixels.ndim == 3 and pixels.shape[2] in (2, 4):
            pixels = flattened(pixels)
        has_tags = b"eXIf" in data or b"iTXt" in data or "Raw profile type exif" in image.info
        return oriented(pixels, image.getexif().get(ExifTags.Base.Orientation, 1) if has_tags else 1)
    ImageOps.exif_transpose(image, in_place=True)  # loads the pixels too
    return np.asarray(image).astype(np.uint16) if image.mode == "I" and image.format == "PPM" else image


def _check_single(count: int, shape: tuple[int, ...], name: str | Path) -> None:
    if count != 1:
        raise InputError(f"{name} holds {count} images, where one is expected. Save each as a file of its own.")
    if math.prod(shape) > MAX_IMAGE_VALUES:
        raise InputError(f"{name} has shape {shape}, over the limit of {MAX_IMAGE_VALUES:,} values. Bin or crop it.")
