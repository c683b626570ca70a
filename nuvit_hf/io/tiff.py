"""TIFF images as a viewer shows them, where Pillow would cut their depth, misread them or not open them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from nuvit_hf.io.errors import InputError
from nuvit_hf.models.pixel_arrays import flattened, inverted

_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG)
_LUMA = (299, 1000, 587, 1000, 114, 1000)  # the default of the tag YCbCrCoefficients, as fractions
_COLOURS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.SEPARATED: 4}


def read_tiff(file: BinaryIO, name: str | Path, check: Callable[[int, tuple[int, ...]], None]) -> NDArray[Any] | None:
    """Return `(H, W)` or `(H, W, 3)` pixels, or None to leave the file to Pillow.

    Args:
        check: Is given the number of images and their shape, before any pixel is read.
    """
    with tifffile.TiffFile(file, name="image.tif", _multifile=False) as tiff:  # no other file of an OME set is opened
        series = tiff.series[0]
        page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
        planes = max(len(series), sum(not other.aspage().is_reduced for other in tiff.pages))
        others = int(np.prod([size for axis, size in sizes.items() if axis not in "YXSC"]))
        channels = 1 if "S" in sizes else sizes.get("C", 1)
        is_one_page = planes == 1 and series.size == page.size
        check(1 if is_one_page else max(planes // channels, others, series.size // page.size // channels), series.shape)
        if is_one_page and _suits_pillow(page):
            file.seek(0)
            return None
        pixels, axes = (page.asarray(), page.axes) if is_one_page else (series.asarray(), series.axes)
        pixels = np.moveaxis(pixels, [axes.index("Y"), axes.index("X")], [0, 1])
        shown = _shown(pixels.reshape(*pixels.shape[:2], -1), page, name)
        return oriented(shown[..., 0] if shown.shape[2] == 1 else shown, page.tags.valueof("Orientation", 1))


def oriented(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Turn `(H, W, ...)` pixels as the Orientation tag of TIFF and EXIF says."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _suits_pillow(page: Any) -> bool:
    """Tell the encodings that only Pillow turns into plain colours."""
    if page.dtype not in (np.uint8, np.bool_) or page.size > 2 * (Image.MAX_IMAGE_PIXELS or page.size):
        return False
    if page.photometric == PHOTOMETRIC.YCBCR:
        is_subsampled = page.subsampling not in (None, (1, 1))
        return page.compression in _JPEG or is_subsampled
    is_packed = page.bitspersample < 8 and page.samplesperpixel == 1
    is_jpeg = page.compression in _JPEG and page.planarconfig == PLANARCONFIG.CONTIG
    return is_packed or is_jpeg or page.photometric == PHOTOMETRIC.CIELAB


def _shown(pixels: NDArray[Any], page: Any, name: str | Path) -> NDArray[Any]:
    """Turn `(H, W, samples)` into gray or RGB values."""
    meaning, extras, kind = page.photometric, list(page.extrasamples), pixels.dtype.kind
    top = 1.0 if kind == "f" else 2 ** (page.bitspersample - (kind == "i")) - 1
    alphas = [index for index, extra in enumerate(extras) if extra != EXTRASAMPLE.UNSPECIFIED]
    alpha = pixels[..., alphas[0] - len(extras), None] if alphas else None
    count = _COLOURS.get(meaning, pixels.shape[2] - (len(extras) if alphas else 0))
    colours = pixels[..., :count]
    if alpha is not None and extras[alphas[0]] == EXTRASAMPLE.ASSOCALPHA:
        colours = _as_type(colours / np.where(alpha > 0, alpha / top, 1), pixels.dtype, top)
    if meaning == PHOTOMETRIC.MINISWHITE:
        colours = inverted(colours, page.bitspersample)
    elif meaning == PHOTOMETRIC.PALETTE:
        palette = page.colormap if page.colormap.max() < 256 else page.colormap >> 8  # some writers store 8 bits
        colours = palette.T.astype(np.uint8)[colours[..., 0]]
        alpha = None if alpha is None else _as_type(alpha * (255 / top), colours.dtype, 255)
    elif meaning == PHOTOMETRIC.SEPARATED and colours.shape[2] == 4:
        colours = _as_type((top - colours[..., :3]) * (1 - colours[..., 3:] / top), pixels.dtype, top)
    elif meaning == PHOTOMETRIC.YCBCR:
        colours = _as_type(_from_ycbcr(colours, page, top), pixels.dtype, top)
    elif meaning not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW):
        raise InputError(f"{name} stores colours as {getattr(meaning, 'name', meaning)}. Save it as gray or RGB.")
    if colours.shape[2] > 3:
        raise InputError(f"{name} has {colours.shape[2]} channels, where up to 3 are read. Save it with fewer.")
    if colours.shape[2] == 2:  # red and green, as in a composite
        colours = np.pad(colours, [(0, 0), (0, 0), (0, 1)])
    return colours if alpha is None else flattened(np.concatenate([colours, alpha], 2))


def _as_type(values: NDArray[np.floating], dtype: np.dtype, top: float) -> NDArray[Any]:
    return (values if dtype.kind == "f" else values.round().clip(0, top)).astype(dtype)


def _from_ycbcr(pixels: NDArray[Any], page: Any, top: float) -> NDArray[np.floating]:
    """Follow section 21 of the TIFF 6.0 specification."""
    half = (top + 1) / 2 if top > 1 else 0.5
    red, green, blue = np.divide(*np.reshape(page.tags.valueof("YCbCrCoefficients", _LUMA), (3, 2)).T)
    ranges = np.array([0, top, half, top, half, top])
    if (reference := page.tags.valueof("ReferenceBlackWhite")) is not None:
        ranges = np.divide(*np.reshape(reference, (6, 2)).T)
    black, white = ranges.reshape(3, 2).T
    y, cb, cr = np.moveaxis((pixels - black) * [top, top - half, top - half] / (white - black), 2, 0)
    r, b = y + cr * (2 - 2 * red), y + cb * (2 - 2 * blue)
    return np.stack([r, (y - red * r - blue * b) / green, b], 2)
