"""NIfTI-1, NIfTI-2 and Analyze volumes."""

import gzip
import math
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import check_size, find_sibling, first_bytes, reading
from nuvit_hf.io.scans.orientation import oriented_scan
from nuvit_hf.models.mri_data import Scan

_NAME = re.compile(r"(.+)\.(nii|img|hdr)(?:\.gz)?", re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_GZIP_RATIO = 1032
_HEADER_STARTS = (_GZIP_MAGIC, *(size.to_bytes(4, order) for size in (348, 540) for order in ("little", "big")))
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI's unit code: metres and microns
_OASIS_SAGITTAL = re.compile(r"OAS\d_\d+_MR\d+_mpr(-\d+_anon|_n\d+_anon_sbj_111)\.", re.IGNORECASE)
_CORONAL, _SAGITTAL = b"\1", b"\2"  # Analyze's `orient`, which nibabel ignores
_ANALYZE_AXES = {
    _CORONAL: [[-1, 0, 0], [0, 0, 1], [0, 1, 0]],  # to the left, the head and the front
    _SAGITTAL: [[0, 0, -1], [1, 0, 0], [0, 1, 0]],  # to the front, the head and the left
}


def holds_nifti(path: Path) -> bool:
    """Tell by the name and, for a .hdr, by whether it is binary: BART's is text."""
    name = _NAME.fullmatch(path.name)
    return name is not None and (name[2].lower() != "hdr" or first_bytes(path, 4).startswith(_HEADER_STARTS))


def nifti_files(path: Path) -> dict[str, Path]:
    """Return a volume's files by their roles: `image`, and for a pair `header` and perhaps SPM's `mat`."""
    name = _NAME.fullmatch(path.name)
    if name is None or name[2].lower() == "nii":
        return {"image": path}
    files = {}
    for role, suffix in ("header", "hdr"), ("image", "img"):
        wanted = f"{name[1]}.{suffix}"
        file = path if name[2].lower() == suffix else find_sibling(path, wanted, f"{wanted}.gz")
        if file is None:
            raise InputError(f"{path} is half of a pair, and {wanted} is missing. Put the two in one folder.")
        files[role] = file
    matrix = path.with_name(f"{name[1]}.mat")
    return files | {"mat": matrix} if matrix.is_file() else files


def read_nifti(path: Path) -> Scan:
    """Read one volume. Complex voxels give their modulus, colours their mean, and NaN (a mask's outside) gives 0."""
    files = nifti_files(path)
    with reading(path, "NIfTI or Analyze"), ExitStack() as stack:
        zipped = {role: first_bytes(file, 2) == _GZIP_MAGIC for role, file in files.items()}
        streams = {
            role: stack.enter_context((gzip.open if zipped[role] else open)(file, "rb")) for role, file in files.items()
        }
        image = _load(streams)
        shape = (*image.shape, 1, 1)
        if (volumes := math.prod(shape[3:])) > 1:
            raise InputError(
                f"{path} holds {volumes} volumes (shape {image.shape}), where one is expected. "
                "Save the one you want, or their mean, as a file of its own (fslroi, fslmaths -Tmean)."
            )
        check_size(path, image.shape)
        needed = math.prod(shape) * image.get_data_dtype().itemsize
        if needed > files["image"].stat().st_size * (_MAX_GZIP_RATIO if zipped["image"] else 1):
            raise InputError(f"{files['image']} is too short for the shape {image.shape} in its header. Copy it again.")
        voxels = np.asarray(image.dataobj).reshape(shape[:3])
        if voxels.dtype.names:
            voxels = structured_to_unstructured(voxels)[..., :3].mean(axis=-1)
        voxels = (np.abs(voxels) if np.iscomplexobj(voxels) else voxels).astype(np.float32)
        steps_mm = _steps_mm(path, image)
    if not np.isfinite(steps_mm).all() or np.linalg.matrix_rank(steps_mm) < 3:
        raise InputError(f"{path} has no valid orientation: its affine is singular. Convert the scan again.")
    return oriented_scan(np.nan_to_num(voxels, copy=False, posinf=0, neginf=0), steps_mm)


def _load(streams: dict[str, Any]) -> Any:
    """Open by content, since `nibabel.load` needs suffixes that match in case and are truthful about compression."""
    with needs_extra("mri"):
        import nibabel as nib
    paired = "header" in streams
    start = streams["header" if paired else "image"].read(540)
    kinds: list[Any] = (
        [nib.Nifti1Pair, nib.Nifti2Pair, nib.Spm2AnalyzeImage] if paired else [nib.Nifti1Image, nib.Nifti2Image]
    )
    kind = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
    if kind is None:
        raise ValueError("it has no such header")
    file_map = kind.make_file_map(streams)
    if "mat" in file_map and "mat" not in streams:
        file_map["mat"].filename = ""  # nibabel takes a failure to open it for its absence
    return kind.from_file_map(file_map, mmap=False)


def _steps_mm(path: Path, image: Any) -> NDArray[np.float64]:
    steps = image.affine[:3, :3]
    if "xyzt_units" in image.header:
        return steps * _MM_PER_UNIT.get(int(image.header["xyzt_units"]) & 7, 1.0)
    orient = _SAGITTAL if _OASIS_SAGITTAL.match(path.name) else image.header["orient"].item()
    if orient in _ANALYZE_AXES and image.file_map["mat"].fileobj is None:
        return _ANALYZE_AXES[orient] * np.linalg.norm(steps, axis=0)
    return steps
