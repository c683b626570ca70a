"""The images in one DICOM file: their geometry and pixels, and nothing that identifies a patient."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import check_size, first_bytes

_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_BARE_STARTS = (b"\x08\x00\x00\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00", b"\x02\x00\x00\x00")  # first tags
_NOT_MAGNITUDE = {"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY"}
_GE_NOT_MAGNITUDE = (1, 2, 3)  # in the private tag (0043,102F)
_LAYOUT = {  # the options of pydicom's decoders, and the elements that give them
    "rows": "Rows",
    "columns": "Columns",
    "samples_per_pixel": "SamplesPerPixel",
    "photometric_interpretation": "PhotometricInterpretation",
    "planar_configuration": "PlanarConfiguration",
    "bits_allocated": "BitsAllocated",
    "bits_stored": "BitsStored",
    "pixel_representation": "PixelRepresentation",
}
_HEADERS_KEPT = 2**17  # about 200 MB
_LARGE_VALUE_BYTES = 1024  # larger values are left in the file until they are asked for
_settings_lock = threading.RLock()  # pydicom's validation mode and Python's warning filters are global


@dataclass(frozen=True, slots=True)
class Frame:
    """One 2D image. Coordinates are in mm towards the patient's left, back and head.

    Attributes:
        index: Its place in `file`.
        series, instance: Hashes of the UIDs, only good for comparing frames.
        directions: Those of a row and of a column, as six cosines.
        spacing: Between slices, rows and columns, as the header states it.
        is_secondary: Whether it is a flagged localiser, in colour, or a phase, real or imaginary part.
    """

    file: Path = field(compare=False)
    index: int
    series: int
    instance: int
    number: int
    shape: tuple[int, int]
    position: tuple[float, ...] | None
    directions: tuple[float, ...] | None
    spacing: tuple[float, ...] | None
    echo_ms: float
    slope: float
    intercept: float
    is_inverted: bool
    is_secondary: bool
    is_mosaic: bool


class Header(NamedTuple):
    """What is kept of a file's header, so that it is parsed once however often the file is listed, hashed or read.

    Attributes:
        frames: Its images. A report or another object without pixels has none.
        patient: A hash of the patient's ID, only good for comparing files.
        syntax, layout: The transfer syntax, and the options of pydicom's decoders.
        span: The start and the length of the pixels in the file, in bytes.
    """

    frames: tuple[Frame, ...]
    patient: int | None
    syntax: Any = None
    layout: dict[str, Any] = {}
    span: tuple[int, int] = (0, 0)


def is_dicom(path: Path) -> bool:
    """Tell by the marker after the preamble or, for files without one, by the suffix or the first tag."""
    if path.name.upper() == "DICOMDIR" or path.name.startswith("._"):
        return False
    start = first_bytes(path, 132)
    return start[128:] == b"DICM" or path.suffix.lower() in _DICOM_SUFFIXES or start.startswith(_BARE_STARTS)


def read_header(path: Path) -> Header:
    """Return a file's header. It is parsed again only if the file has changed."""
    status = path.stat()
    return _parse(path, status.st_size, (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_mtime_ns))


@lru_cache(_HEADERS_KEPT)
def _parse(path: Path, size: int, version: tuple[int, ...]) -> Header:
    with _using_pydicom(path) as pydicom:
        dataset = pydicom.dcmread(path, force=True, defer_size=_LARGE_VALUE_BYTES)
        patient = hash(str(name)) if (name := _value(dataset, "PatientID")) else None
        if _value(dataset, "Rows") is None:
            kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
            if kind is None or "Image Storage" in kind.name:
                raise ValueError("the header is cut short")
            return Header((), patient)
        keyword = next(name for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData") if name in dataset)
        stored = dataset.get_item(keyword, keep_deferred=True)
        layout = {option: _value(dataset, name) for option, name in _LAYOUT.items()}
        count = int(_value(dataset, "NumberOfFrames") or 1)
        layout |= {
            "number_of_frames": count,
            "pixel_keyword": keyword,
            "pixel_vr": stored.VR,
            "correct_unused_bits": True,
        }
        check_size(path, (count, layout["rows"], layout["columns"]))
        if count > size:
            raise ValueError("the file is too short for its frames")
        syntax = _value(dataset.file_meta, "TransferSyntaxUID") or (
            pydicom.uid.ExplicitVRLittleEndian if stored.is_little_endian else pydicom.uid.ExplicitVRBigEndian
        )
        frames = tuple(_frame(path, dataset, index, count) for index in range(count))
        return Header(frames, patient, syntax, layout, (stored.value_tell, min(stored.length, size)))


def read_pixels(path: Path) -> NDArray[Any]:
    """Return a file's stored values as `(frames, rows, columns)`. Colours become the mean of red, green and blue."""
    frames, _, syntax, layout, (start, length) = read_header(path)
    with _using_pydicom(path) as pydicom, path.open("rb") as file:
        from nuvit_hf.io.scans.dicom_pixels import decoder_for

        file.seek(start)
        stored = (
            pydicom.dcmread(path, force=True)[layout["pixel_keyword"]].value
            if syntax.is_deflated
            else file.read(length)
        )
        values, _ = decoder_for(syntax).as_array(stored, **layout)
        if layout["photometric_interpretation"] == "PALETTE COLOR":
            values = pydicom.pixels.apply_color_lut(values, pydicom.dcmread(path, force=True, stop_before_pixels=True))
        values = values.reshape(len(frames), *frames[0].shape, -1)
    return values[..., 0] if values.shape[-1] == 1 else values[..., :3].mean(axis=-1)


@contextmanager
def _using_pydicom(path: Path) -> Iterator[Any]:
    """Yield the package. Its warnings and errors quote header values, so none of them gets out."""
    with needs_extra("mri"):
        import pydicom
    try:
        with _settings_lock, pydicom.config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
            yield pydicom
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception:  # a damaged file can raise almost anything
        raise InputError(
            f"{path} cannot be read as a DICOM image: it is damaged, cut short or compressed as video. "
            "Copy or export it again."
        ) from None


def _value(dataset: Any, keyword: str) -> Any:
    """Return an element's value, or None. The slices of a series repeat most of theirs, and each is converted once."""
    element = dataset.get_item(_tag(keyword))
    if element is None:
        return None
    return _converted(element._replace(value_tell=0)) if element.is_raw else element.value


@cache
def _tag(keyword: str) -> Any:
    from pydicom.tag import Tag

    return Tag(keyword)


@lru_cache(256)
def _converted(element: Any) -> Any:
    from pydicom.dataelem import convert_raw_data_element

    return convert_raw_data_element(element).value


@lru_cache(256)
def normal_of(directions: tuple[float, ...]) -> tuple[float, ...] | None:
    """Return the unit normal of a frame's `directions`, or None if they span no plane."""
    normal = np.cross(directions[:3], directions[3:])
    return tuple(normal / np.linalg.norm(normal)) if normal.any() else None


def _frame(path: Path, dataset: Any, index: int, count: int) -> Frame:
    value = partial(_value, dataset)
    own = value("PerFrameFunctionalGroupsSequence")
    groups = [*([own[index]] if own else []), *(value("SharedFunctionalGroupsSequence") or [])]

    def find(sequence: str, name: str) -> Any:
        """Look in the frame's own group, then in the shared one, then where single-frame files keep the value."""
        places = [*(item for group in groups for item in group.get(sequence, [])), dataset]
        return next((found for place in places if (found := _value(place, name)) not in (None, "")), None)

    def numbers(sequence: str, name: str, length: int) -> tuple[float, ...] | None:
        values = np.array(find(sequence, name) or [], dtype=float)
        return tuple(values.tolist()) if values.shape == (length,) and np.isfinite(values).all() else None

    directions = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    pixel_spacing = numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    step = find("PixelMeasuresSequence", "SpacingBetweenSlices") or find("PixelMeasuresSequence", "SliceThickness")
    kinds = {*np.atleast_1d(value("ImageType") or []), find("MRImageFrameTypeSequence", "ComplexImageComponent")}
    is_ge = str(value("Manufacturer")).startswith("GE") and (0x0043, 0x102F) in dataset
    colours = value("PhotometricInterpretation")
    return Frame(
        file=path,
        index=index,
        series=hash(value("SeriesInstanceUID")),
        instance=hash(value("SOPInstanceUID") or path),
        number=int(value("InstanceNumber") or 0),
        shape=(value("Rows"), value("Columns")),
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3) if own or count == 1 else None,
        directions=directions if directions and normal_of(directions) else None,
        spacing=(abs(float(step or 1)), *pixel_spacing) if pixel_spacing and min(pixel_spacing) > 0 else None,
        echo_ms=float(find("MREchoSequence", "EffectiveEchoTime") or value("EchoTime") or 0),
        slope=float(find("PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(find("PixelValueTransformationSequence", "RescaleIntercept") or 0),
        is_inverted=colours == "MONOCHROME1",
        is_secondary=bool(kinds & {"LOCALIZER", *_NOT_MAGNITUDE})
        or not colours.startswith("MONOCHROME")
        or (is_ge and dataset[0x0043, 0x102F].value in _GE_NOT_MAGNITUDE),
        is_mosaic="MOSAIC" in kinds,
    )
