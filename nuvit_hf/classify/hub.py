"""Image data sets in the Hub's layout: by name, or as local parquet files."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet
from numpy.typing import NDArray

from nuvit_hf.classify.columns import LABEL_COLUMNS, ColumnChoice
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.io.errors import InputError, abbreviate, first_line
from nuvit_hf.io.images import Picture, decode_image, read_image
from nuvit_hf.train.examples import Examples, content_key, encode_labels
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.splits import Splits, split_named

logger = logging.getLogger(__name__)


class TableImages(ImageSource):
    """Images in a column of `{"bytes", "path"}` cells. `origin` names the table in errors."""

    def __init__(self, table: datasets.Dataset, column: str, origin: str) -> None:
        self._cells = table.select_columns(column).with_format("arrow")
        self._origin = origin

    def __len__(self) -> int:
        return len(self._cells)

    def _fetch(self, rows: Rows) -> Iterator[tuple[str, bytes | None]]:
        """Yield each image's name and bytes, or its path and None."""
        for start in range(0, len(rows), self.chunk_rows):
            chunk = rows[start : start + self.chunk_rows].tolist()
            for row, cell in zip(chunk, self._cells[chunk].column(0).to_pylist(), strict=True):
                data = cell["bytes"] if cell else b""
                yield cell["path"] if data is None else f"{self._origin}, row {row}", data

    def names(self, rows: Iterable[int]) -> list[str]:
        return [name for name, _ in self._fetch(np.fromiter(rows, np.int64))]

    def _read(self, rows: Rows, complex_images: bool) -> Iterator[tuple[str, Picture]]:
        for name, data in self._fetch(rows):
            yield name, read_image(Path(name)) if data is None else decode_image(data, name)

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        contents = (Path(name).read_bytes() if data is None else data for name, data in self._fetch(rows))
        return np.fromiter(map(content_key, contents), np.uint64)


def read_hub(name: str, columns: ColumnChoice) -> Splits:
    """Download a data set from the Hugging Face Hub, or take it from the cache."""
    try:
        tables = datasets.load_dataset(name)
    except Exception as error:  # the Hub client's errors share no base class
        raise InputError(
            f"{name} is no file or folder here, and could not be loaded from the Hub ({first_line(error)}). "
            "Check the name and your connection."
        ) from error
    named = {split_named(split): tables[split] for split in sorted(tables, key=len, reverse=True)}  # plain names win
    return _label({split: table for split, table in named.items() if split}, name, columns)


def read_parquet(root: Path, files: list[Path], columns: ColumnChoice) -> Splits:
    """Read parquet files. A word such as "test" in a file's path below `root` gives its split."""
    by_split: dict[str | None, list[str]] = defaultdict(list)
    for path in files:
        try:
            pyarrow.parquet.read_metadata(path)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"{path} cannot be read as parquet ({error}). Download or write it again.") from error
        by_split[split_named(str(path.relative_to(root)))].append(str(path))
    if (unnamed := by_split.pop(None, [])) and by_split.setdefault("train", unnamed) is not unnamed:
        logger.warning("Leaving out the files that name no split: %s", abbreviate(unnamed))
    try:
        tables = {split: datasets.Dataset.from_parquet(paths) for split, paths in by_split.items() if split}
    except (ValueError, datasets.exceptions.DatasetGenerationError) as error:
        raise InputError(
            f"The parquet files in {root} cannot be read as one table ({first_line(error.__cause__ or error)}). "
            "Keep only files with rows and the same columns there."
        ) from error
    return _label(tables, str(root), columns)


def _label(tables: dict[str, datasets.Dataset], data: str, columns: ColumnChoice) -> Splits:
    splits = {split: _examples(table, f"{data} ({split})", columns) for split, table in tables.items()}
    if not any(splits.values()):
        raise InputError(f"{data} has no labelled train, validation or test split. Check its splits and labels.")
    return {split: examples for split, examples in splits.items() if examples}


def _examples(table: datasets.Dataset, origin: str, columns: ColumnChoice) -> Examples | None:
    """Return None for a split whose labels are all withheld."""
    listing = f"Its columns are {abbreviate(table.column_names)}."
    struct_fields = [field for field in table.data.schema if pyarrow.types.is_struct(field.type)]
    images = [field.name for field in struct_fields if {"bytes", "path"} <= set(field.type.names)]
    if not images:
        raise InputError(f"{origin} has no column of images. {listing} Cast one to datasets.Image().")
    class_labels = [name for name, feature in table.features.items() if isinstance(feature, datasets.ClassLabel)]
    column, group_column = columns.find(table.column_names, [*LABEL_COLUMNS, *class_labels], origin)

    cells = table.with_format("arrow")
    values, source = cells[column].to_pandas(), TableImages(table, images[0], origin)
    if pyarrow.types.is_nested(table.data.schema.field(column).type):
        raise InputError(f"{origin}: {column} holds lists, where one class a row is expected. Use --label-column.")
    blank = (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()
    if column in class_labels:
        blank = blank | (values < 0).to_numpy()
    if blank.all() or (values == -1).all():
        return None
    if blank.any():
        raise InputError(f"{source.names([blank.argmax()])[0]}: {column} is blank. Label the row, or remove it.")
    if values.dtype.kind == "f" and (values % 1).any():
        raise InputError(f"{origin}: {column} holds fractions, where classes are expected. Use --label-column.")
    labels, classes = (
        (values.to_numpy(np.int64), tuple(table.features[column].names))
        if column in class_labels
        else encode_labels(values.to_numpy())
    )
    groups = None
    if group_column:
        members = cells[group_column].to_pandas()
        if members.isna().any():
            raise InputError(f"{source.names([members.isna().argmax()])[0]}: {group_column} is blank. Fill it in.")
        groups = np.char.strip(members.to_numpy().astype(str))
    return Examples(source, np.arange(len(table)), labels, classes, groups)
