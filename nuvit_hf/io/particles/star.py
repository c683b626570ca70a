"""The syntax of STAR files: blocks of named columns.

Blocks and labels are found here, and the rows go to pandas' C parser. `starfile` ends in the same parser, but misreads
valid files (comments among the labels, upper-case keywords, a `#` in a path) and pads a row that was cut short.
"""

import codecs
import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nuvit_hf.io.errors import InputError

Table = dict[str, np.ndarray]

# Each pattern starts with a literal character, which lets `re` skip through hundreds of megabytes of rows.
_BLOCK = re.compile(rb"\n[ \t]*(?i:data_)(\S*)[ \t\r]*(?:#.*)?(?=\n|\Z)")
_QUOTE_OR_COMMENT = re.compile(rb"""("(?<!\S").*?"(?!\S))|'(?<!\S')(.*?)'(?!\S)|#(?<!\S#).*""")
_FILLER = rb"(?:\s|#.*)*+"
_LOOP = re.compile(_FILLER + rb"(?i:loop_)")
_LABEL = re.compile(_FILLER + rb"_(\S+)(?:[ \t\r]*+(?:#.*)?\n)?")
_PAIR = re.compile(_FILLER + rb"""_(\S+)[ \t]+("[^"\n]*"|'[^'\n]*'|\S+)""")
_VALUE = re.compile(rb'"[^"]*"|\S+')
_NO_VALUES = re.compile(rb"\s*+(?:#|\Z)")


class _Block(NamedTuple):
    """A loop's rows lie at `rows` in the file. A block of `_name value` pairs holds its one row there instead."""

    labels: list[bytes]
    rows: slice | bytes


def read_star(path: Path) -> dict[str, Table]:
    """Return each block's columns by the block's name in lower case. A block of `_name value` pairs has one row.

    A column is int64 or float64 where all its values are numbers, and holds Python objects otherwise.
    """
    _, content = _read_content(path)
    blocks = _blocks(content, path)
    return {name: _read_block(content, block, f"{path}, block data_{name}") for name, block in blocks.items()}


def star_filter(path: Path, block_name: str, count: int) -> Callable[[np.ndarray, Path], object]:
    """Return a function that copies the file byte for byte, less the block's rows where a `(count,)` mask is false."""
    mark, content = _read_content(path)
    labels, rows = _blocks(content, path)[block_name]
    if isinstance(rows, bytes):
        return lambda keep, out: out.write_bytes(mark + content[1:])
    lines = content[rows].splitlines(keepends=True)
    has_no_values = np.array([bool(_NO_VALUES.match(line)) for line in lines])
    with_values = np.flatnonzero(~has_no_values)
    numbers = np.arange(len(with_values))
    if len(numbers) != count:  # some rows run over several lines
        counts = [len(_VALUE.findall(_QUOTE_OR_COMMENT.sub(_plain_spelling, lines[line]))) for line in with_values]
        numbers = (np.cumsum(counts) - 1) // len(labels)
    if numbers.max(initial=-1) != count - 1:
        raise InputError(f"{path} changed while it was being read. Wait for the job that writes it.")

    def write(keep: np.ndarray, out: Path) -> None:
        is_kept = has_no_values.copy()
        is_kept[with_values] = keep[numbers]
        needs_break = not is_kept[0] and content[rows.start - 1] != ord("\n")  # the first row shares a label's line
        kept = [lines[line] for line in np.flatnonzero(is_kept).tolist()]
        with out.open("wb") as file:
            file.writelines([mark, content[1 : rows.start], b"\n" * needs_break, *kept, content[rows.stop :]])

    return write


def _read_content(path: Path) -> tuple[bytes, bytes]:
    """Return the file's byte order mark, if any, and the rest with a newline in front."""
    content = path.read_bytes()
    mark = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
    return mark, b"\n" + content.removeprefix(mark)


def _blocks(content: bytes, path: Path) -> dict[str, _Block]:
    headings = list(_BLOCK.finditer(content))
    if not headings:
        raise InputError(f"{path} is not a STAR file: no line starts with data_. Give RELION's plain-text .star file.")
    blocks: dict[str, _Block] = {}
    ends = [heading.start() + 1 for heading in headings[1:]] + [len(content)]
    for heading, end in zip(headings, ends, strict=True):
        name = heading[1].decode(errors="replace").lower()
        if name in blocks:
            raise InputError(f"{path} has two blocks named data_{name}. Merge STAR files with relion_star_handler.")
        blocks[name] = _find_rows(content, heading.end(), end)
    return blocks


def _find_rows(content: bytes, position: int, end: int) -> _Block:
    labels, values = [], []
    while pair := _PAIR.match(content, position, end):
        labels.append(pair[1])
        values.append(pair[2])
        position = pair.end()
    if not (loop := _LOOP.match(content, position, end)):
        return _Block(labels, b" ".join(values))
    labels, position = [], loop.end()
    while label := _LABEL.match(content, position, end):
        labels.append(label[1])
        position = label.end()
    return _Block(labels, slice(position, end))


def _read_block(content: bytes, block: _Block, where: str) -> Table:
    names = [label.decode(errors="replace") for label in block.labels]
    lowered = [name.lower() for name in names]
    if repeated := [name for name in names if lowered.count(name.lower()) > 1]:
        raise InputError(f"{where} lists the column {repeated[0]} twice. Remove or rename one of them.")
    if not names:
        return {}

    rows = block.rows if isinstance(block.rows, bytes) else content[block.rows]
    if any(mark in rows for mark in (b"'", b"#")):
        rows = _QUOTE_OR_COMMENT.sub(_plain_spelling, rows)
    columns = _parse_rows(rows, len(names)) or _parse_rows(_one_row_per_line(rows, len(names), where), len(names))
    if columns is None:
        raise InputError(f"{where} has a quotation mark that is never closed. Close or remove it.")
    return dict(zip(names, columns, strict=True))


def _plain_spelling(match: re.Match[bytes]) -> bytes:
    """Keep a double-quoted value, double the quotes of a single-quoted one, and drop a comment."""
    return match[1] or (b"" if match[2] is None else b'"' + match[2].replace(b'"', b'""') + b'"')


def _parse_rows(rows: bytes, width: int) -> list[np.ndarray] | None:
    """Return the columns, or None unless each line holds exactly `width` values."""
    import pandas as pd

    if not rows or rows.isspace():
        return [np.empty(0)] * width
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(io.BytesIO(rows), sep=r"\s+", header=None, na_filter=False, encoding_errors="replace")
    except pd.errors.ParserError:
        return None
    columns = [frame[label].to_numpy() for label in frame]
    padded = columns[-1].dtype == object and (columns[-1] == "").any() and b'""' not in rows
    return columns if len(columns) == width and not padded else None


def _one_row_per_line(rows: bytes, width: int, where: str) -> bytes:
    """Join rows that run over several lines, and name the first row that has too few or too many values."""
    lines: list[bytes] = []
    pending: list[bytes] = []
    for line in rows.splitlines():
        values = _VALUE.findall(line)
        if len(pending) + len(values) > width:
            pending = pending or values
            break
        pending += values
        if len(pending) == width:
            lines.append(b" ".join(pending))
            pending = []
    if pending:
        raise InputError(
            f"{where}, row {len(lines) + 1} (starting '{pending[0].decode(errors='replace')[:60]}') has "
            f"{len(pending)} values for {width} columns. If the file was cut short, copy it again; "
            "otherwise correct the row, and put quotes around values that contain spaces."
        )
    return b"\n".join(lines)
