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
    return _without_header(path, {number: "\t".join(cells) for number, cells in rows.items()}, width)


def _without_header(path: Path, lines: dict[int, str], width: int | None) -> Numbers:
    body = dict(dropwhile(lambda line: not _HAS_VALUES.search(line[1]), lines.items()))
    text = "\n".join(body.values())
    if width and "." not in text and (width == 1 or re.search(r"\d[;\t |]+[-+−\d]", text)):  # commas separate nothing
        body = {number: line.replace(",", ".") for number, line in body.items()}
    rows = {number: words for number, line in body.items() if (words := _WORD.findall(line))}
    first, *rest = rows.values() or [[]]
    counts_columns = bool(rest) and len(body) == len(lines) and first == [str(place) for place in range(len(first))]
    if counts_columns and all(row[0] == str(place) and len(row) == len(first) + 1 for place, row in enumerate(rest)):
        return Numbers(_to_array(path, {number: row[1:] for number, row in list(rows.items())[1:]}))  # pandas' own
    if width is None and (not rest or next(iter(lines.values())).startswith(tuple("[{("))):
        return Numbers(np.array([_to_number(path, number, word) for number, row in rows.items() for word in row]))
    expected = len(first) if width else 1
    for number, words in rows.items():
        if len(words) != expected:
            raise InputError(
                f"{path}, row {number}: {lines[number][:60]!r} has {len(words)} values, where {expected} "
                f"{'is' if expected == 1 else 'are'} expected. Fill any gap, remove thousands separators, or name the "
                "columns in a row above."
            )
    is_pandas_style = path.suffix.lower() in (".csv", ".tsv", ".xlsx") or bool(re.match("0[,\t]1", text))
    return Numbers(_to_array(path, rows), counts_columns and is_pandas_style)


def _to_array(path: Path, rows: Rows) -> np.ndarray:
    return np.array([[_to_number(path, number, cell) for cell in cells] for number, cells in rows.items()])


def _to_number(path: Path, row: int, cell: str) -> float:
    try:
        return float(_TRUTH.get(cell.lower(), cell.replace("−", "-")))
    except ValueError:
        cause = f"{cell[:40]!r} is not a number" if cell else "a cell is empty"
        raise InputError(f"{path}, row {row}: {cause}. Correct it, or remove the row.") from None
