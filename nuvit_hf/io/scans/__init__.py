"""MRI scans from NIfTI, Analyze and DICOM, in one orientation."""

from pathlib import Path

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import reading
from nuvit_hf.io.kspace.arrays import open_hdf5
from nuvit_hf.io.scans.dicom import dicom_candidates, dicom_files, read_dicom
from nuvit_hf.io.scans.dicom_frames import is_dicom, read_header
from nuvit_hf.io.scans.nifti import holds_nifti, nifti_files, read_nifti
from nuvit_hf.models.mri_data import Scan


def holds_scan(path: str | Path) -> bool:
    """Tell, from names and first bytes alone, whether `path` is a scan's file or directly holds DICOM files."""
    path = Path(path)
    return (holds_nifti(path) and not path.is_dir()) or any(dicom_candidates(path))


def read_scan(path: str | Path) -> Scan:
    """Read a NIfTI or Analyze volume, a DICOM file, or a folder with one DICOM series."""
    path = Path(path)
    return read_dicom(path) if _is_dicom_scan(path) else read_nifti(path)


def scan_files(path: str | Path) -> list[Path]:
    """Return the files whose bytes make up the scan."""
    path = Path(path)
    return dicom_files(path) if _is_dicom_scan(path) else list(nifti_files(path).values())


def _is_dicom_scan(path: Path) -> bool:
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder. Check the path.")
    if path.is_dir() or is_dicom(path):  # some scanners name DICOM files .img
        return True
    if not holds_nifti(path):
        raise InputError(f"{path} is not NIfTI, Analyze or DICOM. Convert it to one of them.")
    return False


def read_patient(path: Path) -> str | None:
    """Return what tells patients apart in a DICOM or fastMRI header. Only group files by it: never show or store it."""
    try:
        if file := next(dicom_candidates(path), None):
            patient = read_header(file).patient
        elif path.suffix.lower() == ".h5":
            with reading(path, "HDF5"), open_hdf5(path) as root:
                patient = root.attrs.get("patient_id")
        else:
            return None
    except InputError:  # reading the scan itself says what is wrong
        return None
    return str(patient) if patient else None
