"""Whose scan a file is, where no column says so."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nuvit_hf.io.scans import read_patient
from nuvit_hf.train.splits import joined_groups

# As people and BIDS, OASIS and ADNI write them. An identifier has a digit, which "sub-acute" does not.
_IN_PATHS = re.compile(
    r"(?<![a-z0-9])(?:(?:sub-|(?:sub|subj|subject|patient)[ _-]?(?=\d))([a-z]*\d[a-z0-9]*)"
    r"|(oas\d_?\d{4}|\d{3}_s_\d{4}))"
)


def _in_path(path: Path) -> str | None:
    found = _IN_PATHS.findall(str(path).lower())
    return "".join(found[-1]) if found else None


def find_subjects(paths: Sequence[Path], has_mri: bool) -> NDArray[np.str_] | None:
    """Return a subject for each file, or None if they are images with nothing to group them by.

    Files are one subject's if a chain of shared identifiers, in their paths or their headers, joins them. A sole value
    is passed over: it is a folder above the data, or what an anonymiser left. A subject is named after their first
    file, so that no header's contents go further.
    """
    firsts = np.arange(len(paths))
    for clue in (str, _in_path, read_patient) if has_mri else (str, _in_path):
        values, rows = [clue(path) for path in paths], dict[object, int]()
        if len(set(values) - {None}) > 1:
            alike = [row if value is None else rows.setdefault(value, row) for row, value in enumerate(values)]
            firsts = joined_groups(firsts, np.array(alike))
    subjects = [str(paths[row]) for row in firsts.tolist()]
    return np.array(subjects) if has_mri or len(set(subjects)) < len(subjects) else None


def subjects_origin(subjects: NDArray[np.str_] | None) -> tuple[str, ...]:
    """Return the `grouped_by` for what `find_subjects` gave."""
    return () if subjects is None or len(set(subjects)) == len(subjects) else ("subjects in paths or headers",)
