"""The encoding that ISMRMRD's XML header describes. fastMRI's files have the same header."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.kspace.arrays import load


class Encoding(NamedTuple):
    """Arrays are `(3,)`, along the readout, the phase encoding and the partitions: the header's x, y and z.

    Attributes:
        encoded, recon: The matrices as measured and as shown.
        kept: The share of the measured field of view that is shown. The rest is oversampling.
        centre, maximum: The step counters at k = 0, and their largest values.
        has_embedded_calibration: Whether lines flagged as calibration are part of the scan itself.
    """

    trajectory: str
    encoded: NDArray[np.int64]
    recon: NDArray[np.int64]
    kept: NDArray[np.float64]
    centre: NDArray[np.int64]
    maximum: NDArray[np.int64]
    has_embedded_calibration: bool


def read_encoding(path: Path, variable: Any, index: int = 0) -> Encoding:
    """Read the header's encoding number `index` from an HDF5 dataset."""
    stored = load(path, variable).ravel()[0]
    text = (stored.decode(errors="replace") if isinstance(stored, bytes) else str(stored)).replace("\0", "").strip()
    if "<!DOCTYPE" in text:
        raise InputError(f"{path}: the XML header declares a document type, which ISMRMRD has none of. Remove it.")
    encodings = ElementTree.fromstring(text).findall("{*}encoding")
    if index >= len(encodings):
        raise InputError(f"{path}: the XML header does not describe the data's encoding. Convert the scan again.")

    def find(place: str) -> str:
        return encodings[index].findtext("{*}" + place.replace("/", "/{*}"), "").strip()

    def vector(place: str, default: Any, axes: str = "xyz") -> NDArray[np.float64]:
        defaults = np.broadcast_to(default, 3)
        return np.array([float(find(place.format(axis)) or value) for axis, value in zip(axes, defaults, strict=True)])

    encoded = vector("encodedSpace/matrixSize/{}", 1).clip(min=1).astype(np.int64)
    recon = vector("reconSpace/matrixSize/{}", encoded).clip(min=1).astype(np.int64)
    measured_mm, shown_mm = (vector(f"{space}Space/fieldOfView_mm/{{}}", 0) for space in ("encoded", "recon"))
    kept = np.divide(shown_mm, measured_mm, out=recon / encoded, where=(measured_mm > 0) & (shown_mm > 0))
    limits = "encodingLimits/kspace_encoding_step_{}/"
    maximum, centre = vector(limits + "maximum", 0, "012"), vector(limits + "center", encoded // 2, "012")
    return Encoding(
        trajectory=find("trajectory").lower() or "cartesian",
        encoded=encoded,
        recon=recon,
        kept=kept.clip(max=1),
        centre=np.where(maximum > 0, centre, encoded // 2).astype(np.int64),  # unset limits are written as zeros
        maximum=np.where(maximum > 0, maximum, encoded - 1).astype(np.int64),
        has_embedded_calibration=find("parallelImaging/calibrationMode") == "embedded",
    )
