"""Whose scan a file is, where no column says so."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.patients import read_patient

# As BIDS, people, OASIS and ADNI write them.
_IN_PATHS = re.compile(
    r"(?<![a-z0-9])((?:sub-|(?:subject|patient)[ _-]?(?=[a-z]*\d))[a-z0-9]+|oas\d_?\d{4}|\d{3}_s_\d{4})(?![0-9])"
)


def find_subjects(paths: Sequence[Path], has_mri: bool) -> NDArray[np.str_] | None:
    """Return a subject for each file, or None if they are images with nothing to group them by.

    Files are one subject's if they share an identifier in the path or, failing that, the header's patient.
    A value that all files share is passed over: it is a folder above the data, or what an anonymiser left.
    A subject is named after their first file, so that no header's contents go further.
    """
    in_paths = [(_IN_PATHS.findall(str(path).lower()) or [None])[-1] for path in paths]
    in_headers = [read_patient(path) if has_mri else None for path in paths]
    clues = [values for values in (in_paths, in_headers) if len(set(values)) > 1]
    names: dict[object, str] = {}
    subjects = [names.setdefault(next(filter(None, x)), str(x[-1])) for x in zip(*clues, paths, strict=True)]
    return np.array(subjects) if has_mri or len(names) < len(subjects) else None
