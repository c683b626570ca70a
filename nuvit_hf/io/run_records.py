"""The record that says what a run folder holds."""

import json
from pathlib import Path
from typing import Any

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import atomic_path

FORMAT_VERSION = 1
RUN_RECORD = "run.json"
TRAINED_ON = "trained_on.npy"  # beside it, the keys of a classifier's training examples
IMAGE_CHECKSUMS = "image_checksums"  # and a folder with those of the particle images that the run has read
Record = dict[str, Any]


class ResumableError(InputError):
    """Once this is put right, a run can go on from what it has saved."""


def read_record(folder: Path) -> Record | None:
    """Return the run's record, or None if the folder is no run."""
    path = folder / RUN_RECORD
    if not path.is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the record of a NUViT run. Choose another folder.") from error
    if is_newer:
        raise InputError(f"{path} has format version {record['format_version']}, from a newer NUViT. Upgrade NUViT.")
    return record


def write_record(folder: Path, record: Record) -> None:
    """Replace the run's record. One with "results" marks the run as finished."""
    with atomic_path(folder / RUN_RECORD) as path:
        path.write_text(json.dumps(record, indent=2) + "\n")
