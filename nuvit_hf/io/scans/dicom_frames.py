"""The images in one DICOM file: their geometry and pixels, and nothing that identifies a patient."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import check_size, first_bytes

_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_BARE_STARTS = (b"\x08\x00\x00\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00", b"\x02\x00\x00\x00")  # first tags
_NOT_MAGNITUDE = {"P", "PHASE", "PHASE MAP", "R", "REAL", "I", "IMAGINARY"}
_GE_NOT_MAGNITUDE = (1, 2, 3)  # in the private tag (0043,102F)


@dataclass(frozen=True)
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


def is_dicom(path: Path) -> bool:
    """Tell by the marker after the preamble or, for files without one, by the suffix or the first tag."""
    if path.name.upper() == "DICOMDIR" or path.name.startswith("._"):
        return False
    start = first_bytes(path, 132)
    return start[128:] == b"DICM" or path.suffix.lower() in _DICOM_SUFFIXES or start.startswith(_BARE_STARTS)


def read_frames(path: Path) -> list[Frame]:
    """Describe a file's images from its header. A report or another object without pixels has none."""
    with _open(path, stop_before_pixels=True) as dataset:
        if "Rows" not in dataset:
            kind = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
            if kind is None or "Image Storage" in kind.name:
                raise ValueError("the header is cut short")
            return []
        count = int(dataset.get("NumberOfFrames") or 1)
        check_size(path, (count, dataset.Rows, dataset.Columns))
        if count > path.stat().st_size:
            raise ValueError("the file is too short for its frames")
        return [_frame(path, dataset, index, count) for index in range(count)]


def read_pixels(path: Path) -> NDArray[Any]:
    """Return a file's stored values as `(frames, rows, columns)`, with colours averaged."""
    with _open(path) as dataset:
        from pydicom import encaps, pixels, uid

        syntax = dataset.file_meta.get("TransferSyntaxUID")
        if syntax is None:
            implicit = dataset.original_encoding[0]
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        count = int(dataset.get("NumberOfFrames") or 1)
        # pydicom's own plugins for these are under the GPL or are further packages.
        decoders: dict[str, Any] = {
            **dict.fromkeys(uid.JPEGTransferSyntaxes, imagecodecs.jpeg_decode),
            **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
            **dict.fromkeys(uid.JPEG2000TransferSyntaxes, imagecodecs.jpeg2k_decode),
        }
        if syntax in decoders:
            streams = encaps.generate_frames(dataset.PixelData, number_of_frames=count)
            values = np.stack([decoders[syntax](stream) for stream in streams])
            if dataset.PixelRepresentation and values.dtype.kind == "u":  # two's complement in BitsStored bits
                sign = 1 << (dataset.BitsStored - 1)
                values = ((values.astype(np.int32) & (2 * sign - 1)) ^ sign) - sign
        else:
            values = pixels.pixel_array(dataset)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            values = pixels.apply_color_lut(values, dataset)
        values = values.reshape(count, dataset.Rows, dataset.Columns, -1)
        return values[..., 0] if values.shape[-1] == 1 else values.mean(axis=-1)


@contextmanager
def _open(path: Path, stop_before_pixels: bool = False) -> Iterator[Any]:
    """Read a dataset. pydicom's warnings and errors quote header values, so none of them gets out."""
    with needs_extra("mri"):
        import pydicom
    try:
        with pydicom.config.disable_value_validation(), warnings.catch_warnings(action="ignore"):
            yield pydicom.dcmread(path, force=True, stop_before_pixels=stop_before_pixels)
    except InputError:
        raise
    except Exception:
        raise InputError(
            f"{path} cannot be read as a DICOM image: it is damaged, cut short or compressed as video. "
            "Copy or export it again."
        ) from None


def _frame(path: Path, dataset: Any, index: int, count: int) -> Frame:
    own = dataset.get("PerFrameFunctionalGroupsSequence")
    groups = [*([own[index]] if own else []), *dataset.get("SharedFunctionalGroupsSequence", [])]

    def find(sequence: str, name: str) -> Any:
        """Look in the frame's own group, then in the shared one, then where single-frame files keep the value."""
        places = [*(item for group in groups for item in group.get(sequence, [])), dataset]
        return next((value for place in places if (value := place.get(name)) not in (None, "")), None)

    def numbers(sequence: str, name: str, length: int) -> tuple[float, ...] | None:
        values = np.array(find(sequence, name) or [], dtype=float)
        return tuple(values.tolist()) if values.shape == (length,) and np.isfinite(values).all() else None

    directions = numbers("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    pixel_spacing = numbers("PixelMeasuresSequence", "PixelSpacing", 2)
    step = find("PixelMeasuresSequence", "SpacingBetweenSlices") or find("PixelMeasuresSequence", "SliceThickness")
    kinds = {*np.atleast_1d(dataset.get("ImageType") or []), find("MRImageFrameTypeSequence", "ComplexImageComponent")}
    is_ge = str(dataset.get("Manufacturer")).startswith("GE") and (0x0043, 0x102F) in dataset
    return Frame(
        file=path,
        index=index,
        series=hash(dataset.get("SeriesInstanceUID")),
        instance=hash(dataset.get("SOPInstanceUID") or path),
        number=int(dataset.get("InstanceNumber") or 0),
        shape=(dataset.Rows, dataset.Columns),
        position=numbers("PlanePositionSequence", "ImagePositionPatient", 3) if own or count == 1 else None,
        directions=directions if directions and np.cross(directions[:3], directions[3:]).any() else None,
        spacing=(abs(float(step or 1)), *pixel_spacing) if pixel_spacing and min(pixel_spacing) > 0 else None,
        echo_ms=float(find("MREchoSequence", "EffectiveEchoTime") or dataset.get("EchoTime") or 0),
        slope=float(find("PixelValueTransformationSequence", "RescaleSlope") or 1),
        intercept=float(find("PixelValueTransformationSequence", "RescaleIntercept") or 0),
        is_inverted=dataset.PhotometricInterpretation == "MONOCHROME1",
        is_secondary=bool(kinds & {"LOCALIZER", *_NOT_MAGNITUDE})
        or not dataset.PhotometricInterpretation.startswith("MONOCHROME")
        or (is_ge and dataset[0x0043, 0x102F].value in _GE_NOT_MAGNITUDE),
        is_mosaic="MOSAIC" in kinds,
    )
