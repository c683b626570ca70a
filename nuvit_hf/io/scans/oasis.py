"""The OASIS-1 download, as a table of scans and dementia ratings."""

import logging
from pathlib import Path

import pandas as pd

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import column_key
from nuvit_hf.io.tables import TABLE_SUFFIXES, canonical_number, read_table

logger = logging.getLogger(__name__)

RATINGS = ("0", "0.5", "1", "2", "3")
_SESSION = "OAS1_[0-9][0-9][0-9][0-9]_MR[0-9]"
# Unpacking an archive into a folder of its own name adds a level.
_PARENTS = ("", "*[Dd]isc*/", "*[Dd]isc*/[Dd]isc*/")
_SCAN = "PROCESSED/MPRAGE/T88_111/OAS1_*_t88_masked_gfc"


def holds_oasis(folder: str | Path) -> bool:
    """Tell whether `folder` holds OASIS-1 sessions, directly or in disc folders."""
    return bool(_sessions(Path(folder)))


def read_oasis(folder: str | Path) -> pd.DataFrame:
    """Return the `path`, `label` and `subject` of each first visit that is present, by its row in OASIS's table.

    The label is the Clinical Dementia Rating. A blank one counts as 0, as in the paper. Those subjects are all under
    60 and all with dementia are older, so a model can score well by telling age alone.
    """
    folder = Path(folder).absolute()
    sessions, table_path = _sessions(folder), _find_table(folder)
    table = read_table(table_path, ["id"]).rename(columns=column_key)
    if "cdr" not in table:
        raise InputError(f"{table_path} has no column CDR. Download OASIS-1's demographic and clinical table again.")
    first_visits = table[table["id"].str.upper().str.endswith("_MR1")]
    rows = {}
    for row, session, rating in zip(
        first_visits.index, first_visits["id"].str.upper(), first_visits["cdr"], strict=True
    ):
        label = "0" if rating.upper() in ("", "NA", "N/A", "NAN") else canonical_number(rating)
        if label not in RATINGS:
            raise InputError(f"{table_path}, row {row}: CDR is '{rating}'. Correct it to one of {', '.join(RATINGS)}.")
        if session in sessions:
            rows[row] = str(_find_scan(sessions[session])), label, session.removesuffix("_MR1")
    if not rows:
        raise InputError(f"{table_path} lists none of the first visits in {folder}. Use OASIS-1's own table.")
    if absent := len(first_visits) - len(rows):
        logger.warning(
            "Left out %d of the table's %d subjects, which are not in %s.", absent, len(first_visits), folder
        )
    if unlisted := {name for name in sessions if name.endswith("_MR1")} - set(first_visits["id"].str.upper()):
        logger.warning(
            "Left out %d sessions that %s does not list, such as %s.", len(unlisted), table_path, min(unlisted)
        )
    return pd.DataFrame(rows.values(), list(rows), ["path", "label", "subject"])


def _sessions(folder: Path) -> dict[str, Path]:
    return {path.name: path for parent in _PARENTS for path in sorted(folder.glob(parent + _SESSION)) if path.is_dir()}


def _find_table(folder: Path) -> Path:
    for place in folder, folder.resolve().parent:
        for path in sorted(place.glob("*")):
            name = path.name.lower().replace("-", "_")
            if name.startswith("oasis_cross_sectional") and name.endswith(TABLE_SUFFIXES) and "reliability" not in name:
                return path
    raise InputError(
        f"{folder} holds OASIS-1 scans but not their labels. Download the demographic and clinical table "
        "(oasis_cross-sectional.csv or .xlsx) and put it in this folder."
    )


def _find_scan(session: Path) -> Path:
    for suffix in ".img", ".img.gz", ".nii", ".nii.gz":
        if scan := min(session.glob(_SCAN + suffix), default=None):
            return scan
    raise InputError(f"{session} has no scan {_SCAN}.img. Unpack its disc again, or remove the folder.")
