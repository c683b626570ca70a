"""Arrays of numbers from `.npy` files, cryoDRGN's pickles, workbooks and text."""

import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import column_key, read_array, reading
from nuvit_hf.io.pickles import read_pickled_numbers
from nuvit_hf.io.tables import Rows, find_header, read_rows, rows_under

_HAS_VALUES = re.compile(r"(?i)^\W*(\d|(nan|inf|true|false)\b)|^\S*\d[.,]\d|[\t;,|]\s*[-+]?\d+[.,]\d")
_WORD = re.compile(r"""[^\s;|,"'\[\]{}()]+""")
_NUMPY_WRAPPER = re.compile(r"\b(np\.\w+|array)\(")  # as in a printed list: np.int64(3)
_TRUTH = {"true": 1.0, "false": 0.0}


class Numbers(NamedTuple):
    """A file's numbers, and whether their first row (0, 1, ...) may be pandas' heading for unnamed columns."""

    values: np.ndarray
    may_have_heading: bool = False


def read_numbers(path: Path, columns: Sequence[str], width: int | None = None) -> Numbers:
    """Read an array. From a table or text it is `(rows, values in a row)`.

    Args:
        columns: The lower-case names of the columns to take from a table that has any of them, in their order. Without
            such a header, all values below any titles are taken.
        width: How many decimal numbers a row should have, which tells a decimal comma from a separator. None stands for
            a list of whole numbers, which may also be written on one line or in brackets.
    """
    if path.suffix.lower() == ".npy":
        return Numbers(read_array(path))
    if path.suffix.lower() == ".pkl":
        with reading(path, "a pickle"):
            return Numbers(read_pickled_numbers(path))
    rows = read_rows(path, columns, has_comments=True)
    header_row = find_header(rows, columns)
    if header_row is not None and len(rows[header_row]) > 1:
        keys = [column_key(cell) for cell in rows[header_row]]
        places = [keys.index(name) for name in columns if name in keys][: None if width else 1]
        body = rows_under(path, rows, header_row).items()
        cells = {number: [row[place].replace(",", "." if width else ",") for place in places] for number, row in body}
        return Numbers(_to_array(path, cells))
    lines = {number: _NUMPY_WRAPPER.sub("(", "\t".join(cells)) for number, cells in rows.items()}
    return _without_header(path, lines, columns[0], width)


def _without_header(path: Path, lines: dict[int, str], column: str, width: int | None) -> Numbers:
    body = dict(dropwhile(lambda line: not _HAS_VALUES.search(line[1]), lines.items()))
    text = "\n".join(body.values())
    if width and "." not in text and (width == 1 or re.search(r"\d[;\t |]+[-+−\d]", text)):  # commas separate nothing
        body = {number: line.replace(",", ".") for number, line in body.items()}
    rows = {number: words for number, line in body.items() if (words := _WORD.findall(line))}
    first, rest = next(iter(rows.values()), []), list(rows.values())[1:]
    counts_columns = bool(rest) and len(body) == len(lines) and first == [str(place) for place in range(len(first))]
    if counts_columns and len(rest[0]) == len(first) + 1 and _are_numbered(rest):
        return Numbers(_to_array(path, {number: row[1:] for number, row in list(rows.items())[1:]}))  # pandas' own
    titles = list(lines.values())[: len(lines) - len(body)]
    if titles and titles[-1][0] in ",;\t" and len(first) > 1 and _are_numbered([first, *rest]):  # as pandas and R write
        return Numbers(_to_array(path, {number: row[1:] for number, row in rows.items()}))
    if width is None and (not rest or next(iter(lines.values())).startswith(tuple("[{("))):
        return Numbers(np.array([_to_number(path, number, word) for number, row in rows.items() for word in row]))
    expected = len(first) if width else 1
    for number, words in rows.items():
        if len(words) != expected:
            raise InputError(
                f"{path}, row {number}: {lines[number][:60]!r} has {len(words)} values, where {expected} "
                f"{'is' if expected == 1 else 'are'} expected. Fill any gap, remove thousands separators, or add "
                f"a header that names the column {column}."
            )
    is_pandas_style = path.suffix.lower() in (".csv", ".tsv", ".xlsx") or len(first) > 1
    return Numbers(_to_array(path, rows), counts_columns and is_pandas_style)


def _are_numbered(rows: list[list[str]]) -> bool:
    """Tell whether rows of one length start with their own numbers, from 0 or 1."""
    starts = [(row[0], len(row)) for row in rows]
    return any(starts == [(str(first + place), len(rows[0])) for place in range(len(rows))] for first in (0, 1))


def _to_array(path: Path, rows: Rows) -> np.ndarray:
    return np.array([[_to_number(path, number, cell) for cell in cells] for number, cells in rows.items()])


def _to_number(path: Path, row: int, cell: str) -> float:
    try:
        return float(_TRUTH.get(cell.lower(), cell.replace("−", "-")))
    except ValueError:
        cause = f"{cell[:40]!r} is not a number" if cell else "a cell is empty"
        raise InputError(f"{path}, row {row}: {cause}. Correct it, or remove the row.") from None
