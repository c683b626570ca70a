"""Tables: read as spreadsheets save them and people type them, and written as CSV."""

from __future__ import annotations

import csv
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable
from datetime import datetime
from decimal import Context, Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import column_key, read_text, reading

if TYPE_CHECKING:  # a list of indices is read in less time than pandas takes to load
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
PATH_COLUMNS = (
    "path",
    *(kind + gap + part for kind in ("file", "scan", "image") for part in ("path", "name") for gap in ("", "_", " ")),
    *("file", "scan", "image", "kspace", "folder"),
)
"""The `column_key` of each name for the column of files, the least ambiguous first."""
MAX_TABLE_BYTES = 2**30  # unpacked; about ten million rows
MAX_TITLE_ROWS = 100

_NUMBER = re.compile(r"[+-]?(\d+|\d*[.,]\d+)([eE][+-]\d\d?)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # but not a spreadsheet's error

Rows = dict[int, list[str]]  # the cells of each row that has any, by its number from 1

logger = logging.getLogger(__name__)


def read_table(path: str | Path, header_names: Collection[str] = PATH_COLUMNS) -> pd.DataFrame:
    """Read a table as stripped strings, indexed by the row numbers that a spreadsheet or an editor shows.

    The header is the first row with a cell whose `column_key` is in `header_names`. Title rows above it, empty rows
    and columns without a name are left out.
    """
    import pandas as pd

    path = Path(path)
    rows = read_rows(path, header_names)
    header_row = find_header(rows, header_names)
    if header_row is None:
        usual = [name for name in header_names if name in ("path", "file", "filename", "scan", "image")]
        raise InputError(
            f"{path} has no header row with a column named {' or '.join(usual or header_names)}. "
            "Name the columns in a row above the data."
        )
    body = rows_under(path, rows, header_row)
    table = pd.DataFrame(list(body.values()), list(body), rows[header_row])
    table = table.loc[:, table.columns != ""]
    if (repeated := table.columns.map(column_key).duplicated()).any():
        raise InputError(f"{path}, row {header_row}: two columns are named {table.columns[repeated][0]}. Rename one.")
    table = table[(table != "").any(axis=1)]
    if table.empty:
        raise InputError(f"{path} has no rows under its header in row {header_row}. Add a row for each file.")
    return table


def read_rows(path: Path, header_names: Collection[str], has_comments: bool = False) -> Rows:
    """Read the cells of a workbook or a text file. Text is split by whichever separator gives the widest header."""
    with reading(path, "a table"):
        _check_size(path, path.stat().st_size)
        if zipfile.is_zipfile(path):
            return _sheet_rows(path, header_names)
        text = read_text(path)
        return _text_rows(path, _COMMENT.sub("", text) if has_comments else text, header_names)


def rows_under(path: Path, rows: Rows, header_row: int) -> Rows:
    """Return the rows below a header, each with as many cells as it has."""
    width = len(rows[header_row])
    body = {number: cells for number, cells in rows.items() if number > header_row}
    for number, cells in body.items():
        if any(cells[width:]):
            raise InputError(
                f"{path}, row {number}: there are {len(cells)} cells under a header of {width}. "
                "Put quotes around values that hold the separator, such as decimal commas."
            )
    return {number: (cells + [""] * width)[:width] for number, cells in body.items()}


def canonical_number(text: str) -> str:
    """Spell a decimal number one way: "0,50" is "0.5" and "1.0" is "1". Other text stays, as does ambiguous "1,000"."""
    if not _NUMBER.fullmatch(text) or _THOUSANDS.fullmatch(text):
        return text
    number = Decimal(text.replace(",", "."))
    return f"{number.normalize(Context(prec=len(text))):f}" if number else "0"


def find_header(rows: Rows, names: Collection[str]) -> int | None:
    """Return the header's row number. A lone cell, which may be a title, counts only if no wider row does."""
    found = [n for n, cells in rows.items() if n <= MAX_TITLE_ROWS and any(column_key(c) in names for c in cells)]
    return min(found, key=lambda number: sum(map(bool, rows[number])) == 1, default=None)


def _filled(rows: Iterable[tuple[int, Iterable[str]]]) -> Rows:
    stripped = ((number, [cell.strip() for cell in cells]) for number, cells in rows)
    return {number: cells for number, cells in stripped if any(cells)}


def _text_rows(path: Path, text: str, names: Collection[str]) -> Rows:
    lines = io.StringIO(text, newline=None).readlines()

    def header_width(separator: str) -> int:
        top = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines[:MAX_TITLE_ROWS])
        rows = _filled(enumerate(top, 1))
        return len(rows.get(find_header(rows, names) or 0, []))

    reader = csv.reader([*lines, ""], delimiter=max("\t;,|", key=header_width), skipinitialspace=True)
    rows, number = {}, 1
    for cells in reader:
        if cells and reader.line_num > len(lines):  # the added empty line went into a cell
            raise InputError(f"{path}, row {number}: a quote opens and never closes. Close or remove it.")
        rows[number], number = cells, reader.line_num + 1
    return _filled(rows.items())


def _sheet_rows(path: Path, names: Collection[str]) -> Rows:
    """Return the rows of the first visible sheet that has a header or, if none has, any cells."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    sheets = {}
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and validation
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers state them wrongly
            rows = _filled((number, map(_cell_text, cells)) for number, cells in enumerate(sheet.values, 1))
            if sheet.sheet_state == "visible" and rows:
                sheets[sheet.title] = rows
    tables = {title: rows for title, rows in sheets.items() if find_header(rows, names)} or sheets
    if len(tables) > 1:
        logger.warning("%s has tables on the sheets %s. Only the first is read.", path, ", ".join(tables))
    rows = next(iter(tables.values()), {})
    width = max(map(len, rows.values()), default=0)
    return {number: cells + [""] * (width - len(cells)) for number, cells in rows.items()}


def _cell_text(value: object) -> str:
    """Return a cell as Excel writes it to CSV, with dates in ISO form."""
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case float():
            return f"{value:.15g}"
        case datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(f"{path} holds {size:,} bytes, over a table's limit of 1 GiB. Keep only the needed columns.")


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table of any length. Users' names belong in categorical columns, which a spreadsheet will not run."""
    import pyarrow.csv

    names = {name: column.map(as_text).astype(str) for name, column in table.select_dtypes("category").items()}
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(table.assign(**names), preserve_index=False), path)


def as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_number = cell[1:].replace(".", "", 1).isdecimal() and cell[0] in "+-"
    return "'" + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) and not is_number else cell
