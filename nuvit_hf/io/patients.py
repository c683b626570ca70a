"""Which files belong to one patient."""

from pathlib import Path

from nuvit_hf.io.dicom import dicom_candidates
from nuvit_hf.io.errors import needs_extra


def read_patient(path: Path) -> str | None:
    """Return the patient's ID from a DICOM or fastMRI header. It is for grouping files: never show or store it."""
    with needs_extra("mri"):
        try:
            if file := next(dicom_candidates(path), None):
                import pydicom

                patient = pydicom.dcmread(file, specific_tags=["PatientID"], force=True).get("PatientID")
            elif path.suffix.lower() == ".h5":
                import h5py

                with h5py.File(path, locking=False) as root:
                    patient = root.attrs.get("patient_id")
            else:
                return None
        except ModuleNotFoundError:
            raise
        except Exception:  # the reader says what is wrong with the file
            return None
    return str(patient) if patient else None
