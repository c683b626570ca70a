"""The named columns of a particle file, with joined tables looked up only when they are asked for."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import column_key

MAX_LISTED_COLUMNS = 100


def row_error(path: Path, row: int | np.integer, problem: str) -> InputError:
    """Return the error for `row` (from 0). Messages count rows from 1, as editors and RELION do."""
    return InputError(f"{path}, particle row {row + 1}: {problem}")


def match_rows(keys: np.ndarray, table_keys: np.ndarray) -> np.ndarray:
    """Return, for each of `(N,)` keys, its position in `(M,)` `table_keys`, or -1."""
    if np.array_equal(keys, table_keys):
        return np.arange(len(keys))
    if not len(table_keys):
        return np.full(len(keys), -1)
    order = np.argsort(table_keys)
    nearest = order[np.searchsorted(table_keys[order], keys).clip(max=len(order) - 1)]
    return np.where(table_keys[nearest] == keys, nearest, -1)


class Columns:
    """Columns of one value per particle. Names match in any letter case, with or without a leading underscore."""

    def __init__(self, path: Path, table: Mapping[str, np.ndarray]) -> None:
        self.path = path
        self._columns: dict[str, tuple[str, np.ndarray, np.ndarray | slice]] = {}
        self.join(table, slice(None))

    def join(self, table: Mapping[str, np.ndarray], rows: np.ndarray | slice) -> None:
        """Add the columns that are not here yet. Particle i takes row `rows[i]` of `table`."""
        for name, values in table.items():
            self._columns.setdefault(column_key(name), (name, values, rows))

    def set(self, name: str, values: np.ndarray) -> None:
        """Add or replace a column that is derived from the others."""
        self._columns[column_key(name)] = name, values, slice(None)

    @property
    def names(self) -> list[str]:
        return [name for name, _, _ in self._columns.values()]

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._columns

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            names = self.names
            listed = ", ".join(names[:MAX_LISTED_COLUMNS]) + (", ..." if len(names) > MAX_LISTED_COLUMNS else "")
            fix = f"Choose one of: {listed}." if names else "A bare stack has none: give its .star or .cs file."
            raise InputError(f"{self.path} has no column {name}. {fix}")
        _, values, rows = self._columns[column_key(name)]
        return values[rows]

    def numbers(self, name: str) -> np.ndarray | None:
        """Return a column as float64, or None if the file lacks it."""
        if name not in self:
            return None
        values = self[name]
        try:
            return np.array(values, dtype=np.float64)
        except ValueError as error:
            row = next(row for row, value in enumerate(values) if not _is_number(value))
            raise row_error(
                self.path, row, f"{name} is '{values[row]}', which is not a number. Correct it, or remove the row."
            ) from error

    def integers(self, name: str) -> np.ndarray | None:
        """Return a column as int64, or None if the file lacks it."""
        if name in self and (stored := self[name]).dtype.kind in "iu":
            return np.array(stored, dtype=np.int64)
        values = self.numbers(name)
        if values is None:
            return None
        if (wrong := ~np.isfinite(values) | (values != values.round())).any():
            row = wrong.argmax()
            raise row_error(self.path, row, f"{name} is {values[row]}, which is not a whole number. Correct it.")
        return values.astype(np.int64)

    def vectors(self, *names: str) -> np.ndarray | None:
        """Return columns side by side as `(N, len(names))` float64, or None unless the file has them all."""
        parts = [part for name in names if (part := self.numbers(name)) is not None]
        return np.stack(parts, axis=1) if len(parts) == len(names) else None


def _is_number(value: str) -> bool:
    try:
        float(value)
    except ValueError:
        return False
    return True
