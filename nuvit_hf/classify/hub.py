"""Image data sets in the Hub's layout: by name, or as local parquet or zip files."""

import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet
from numpy.typing import NDArray

from nuvit_hf.classify.columns import LABEL_COLUMNS, ColumnChoice, named_splits, split_column
from nuvit_hf.classify.groups import with_found_groups
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.io.errors import InputError, abbreviate, first_line
from nuvit_hf.io.files import natural_order, reading
from nuvit_hf.io.images import Picture, decode_image, read_image
from nuvit_hf.io.kspace.reading import Reading
from nuvit_hf.train.examples import Examples, content_key, encode_labels
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.splits import Splits, refuse_splits_as_classes, split_named

_IN_ARCHIVE = "zip://"  # `datasets` writes zip://MEMBER::ARCHIVE

logger = logging.getLogger(__name__)


def _in_archive(address: str) -> tuple[str, str]:
    """Return the member and the archive."""
    member, _, archive = address.removeprefix(_IN_ARCHIVE).partition("::")
    return member, archive


class TableImages(ImageSource):
    """Images in a column of `{"bytes", "path"}` cells. `origin` names the table in errors."""

    def __init__(self, table: datasets.Dataset, column: str, origin: str) -> None:
        self._cells = table.select_columns(column).with_format("arrow")
        self._origin = origin
        self._archives: dict[str, zipfile.ZipFile] = {}

    def __len__(self) -> int:
        return len(self._cells)

    def _fetch(self, rows: Rows) -> Iterator[tuple[str, bytes | None]]:
        """Yield each image's name and bytes, or its path and None."""
        for start in range(0, len(rows), self.chunk_rows):
            chunk = rows[start : start + self.chunk_rows].tolist()
            for row, cell in zip(chunk, self._cells[chunk].column(0).to_pylist(), strict=True):
                data = cell["bytes"] if cell else b""
                if data is None and cell["path"].startswith(_IN_ARCHIVE):
                    data = self._unzip(cell["path"])
                yield cell["path"] if data is None else f"{self._origin}, row {row}", data

    def _unzip(self, address: str) -> bytes:
        """Read a member of an archive on this machine, which is opened only once."""
        member, archive = _in_archive(address)
        with reading(Path(archive), "a zip file"):
            if archive not in self._archives:
                self._archives[archive] = zipfile.ZipFile(archive)
            return self._archives[archive].read(member)

    def names(self, rows: Iterable[int]) -> list[str]:
        return [name for name, _ in self._fetch(np.fromiter(rows, np.int64))]

    def _open(self, rows: Rows, reading: Reading) -> Iterator[tuple[str, Picture]]:
        for name, data in self._fetch(rows):
            yield name, read_image(Path(name)) if data is None else decode_image(data, name)

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        contents = (Path(name).read_bytes() if data is None else data for name, data in self._fetch(rows))
        return np.fromiter(map(content_key, contents), np.uint64)


def read_hub(name: str, config: str | None, columns: ColumnChoice) -> Splits:
    """Download a data set from the Hugging Face Hub, take it from the cache, or read it from a folder with its card."""
    try:
        tables = _load(name, *filter(None, [config]))
    except Exception as error:  # the Hub client's errors share no base class
        if isinstance(error, ValueError) and "config" in str(error).lower():
            _ask_for_config(name, config)
        cause = first_line(error.__cause__ or error)
        if Path(name).is_dir():
            raise InputError(
                f"{name} cannot be read as its README.md describes it ({cause}). "
                "Download it again, or give the folder that holds the files."
            ) from error
        raise InputError(
            f"{name} is no file or folder here, and could not be loaded from the Hub ({cause}). "
            "Check the name and your connection."
        ) from error
    return labelled_splits(_joined_parts(tables, name), name, columns)


def _load(*name: str) -> datasets.DatasetDict:
    try:
        return datasets.load_dataset(*name)
    except datasets.exceptions.DatasetGenerationError as error:
        if "class label" not in str(error.__cause__):
            raise
        # `datasets` 5.2 fails on class folders in a zip file, so `_joined_parts` reads their names.
        return datasets.load_dataset(*name, drop_labels=True)


def _joined_parts(tables: datasets.DatasetDict, origin: str) -> dict[str, list[datasets.Dataset]]:
    """Sort a data set's own splits into ours. Zipped images get their classes and splits from their folders."""
    parts = {}
    for name in sorted(tables, key=natural_order):
        parts[name] = table = tables[name]
        if table.column_names != ["image"] or not isinstance(table.features["image"], datasets.Image):
            continue
        paths = table.with_format("arrow")["image"].flatten()[1].to_pylist()
        if all(path and path.startswith(_IN_ARCHIVE) for path in paths):
            folders = [PurePosixPath(_in_archive(path)[0]).parent for path in paths]
            refuse_splits_as_classes({folder.name for folder in folders}, origin)
            table = parts.pop(name).add_column("label", [folder.name for folder in folders])
            own = np.array([split_named(folder.parent.name) or name for folder in folders])
            parts |= {f"{name}/{x}": table.select(np.flatnonzero(own == x)) for x in np.unique(own)}
    return {split: [parts[x] for x in names] for split, names in _by_split({x: x for x in parts}).items()}


def _ask_for_config(name: str, config: str | None) -> None:
    try:
        configs = datasets.get_dataset_config_names(name)
    except Exception:  # the first error says more
        return
    if config not in configs and (config or len(configs) > 1):
        problem = f"no config {config}, only" if config else "several configs:"
        raise InputError(f"{name} has {problem} {abbreviate(configs, 40)}. Choose one, as in {name}:{configs[0]}")


def read_download(folder: Path, columns: ColumnChoice) -> Splits | None:
    """Read a folder whose card lists configs. Return None if the files that the card names are not there."""
    try:
        return read_hub(str(folder.absolute()), None, columns)
    except InputError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise


def _by_split(parts: dict[str, Any]) -> dict[str, list[Any]]:
    """Sort parts by a word such as "test" in their names. Those with none are for training, if no other is."""
    by_split: dict[str | None, list[Any]] = defaultdict(list)
    for name, part in parts.items():
        by_split[split_named(name)].append(part)
    if (unnamed := by_split.pop(None, [])) and by_split.setdefault("train", unnamed) is not unnamed:
        logger.warning("Leaving out what names no split: %s", abbreviate(map(str, unnamed)))
    return {split: members for split, members in by_split.items() if split}


def files_by_split(root: Path, files: list[Path]) -> dict[str, list[str]]:
    """Sort files by the split that their paths below `root` name."""
    return _by_split({str(path.relative_to(root)): str(path.absolute()) for path in files})


@contextmanager
def loading_table(what: str, fix: str) -> Iterator[None]:
    """Turn the errors of `datasets` about files into an `InputError`."""
    try:
        yield
    except (ValueError, LookupError, zipfile.BadZipFile, datasets.exceptions.DatasetGenerationError) as error:
        raise InputError(
            f"{what} cannot be read as one table ({first_line(error.__cause__ or error)}). {fix}"
        ) from error


def read_parquet(root: Path, files: list[Path], columns: ColumnChoice) -> Splits:
    """Read parquet files. A word such as "test" in a file's path below `root` gives its split."""
    folders: dict[str, Path] = {}
    for path in files:
        try:
            pyarrow.parquet.read_metadata(path)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"{path} cannot be read as parquet ({error}). Download or write it again.") from error
        # A config's folder holds files named after splits, or folders that are. Partitions are named key=value.
        top, *rest = path.relative_to(root).parts
        split = None if split_named(top) or "=" in top else split_named("/".join(rest))
        if split and (other := folders.setdefault(split, root / top)) != root / top:
            raise InputError(f"{other} and {root / top} each hold a {split} split, as configs do. Give one of them.")
    with loading_table(f"The parquet files in {root}", "Give a folder whose files all have rows and the same columns."):
        tables = {split: [datasets.Dataset.from_parquet(x)] for split, x in files_by_split(root, files).items()}
    return labelled_splits(tables, str(root), columns)


def read_archives(root: Path, files: list[Path], columns: ColumnChoice) -> Splits:
    """Read zip files of images, with class folders or a metadata file inside."""
    with loading_table(f"The zip files in {root}", "Unpack them."):
        tables = datasets.load_dataset("imagefolder", data_files=files_by_split(root, files), drop_labels=True)
    return labelled_splits(_joined_parts(tables, str(root)), str(root), columns)


def labelled_splits(parts: dict[str, list[datasets.Dataset]], data: str, columns: ColumnChoice) -> Splits:
    """Join each split's tables, less those whose labels are withheld."""
    splits, others = {}, {}
    if list(parts) == ["train"] and len(parts["train"]) == 1:
        parts = _by_split_column(parts["train"][0], data, columns) or parts
    if columns.is_pooled:
        parts = {"train": [table for tables in parts.values() for table in tables]}
    for split, tables in parts.items():
        origin = f"{data} ({split})"
        if len(tables) > 1:
            tables = [table for table in tables if _examples(table, origin, columns)]
            with loading_table(f"The parts of {origin}", "Give them the same columns."):
                tables = tables and [datasets.concatenate_datasets(tables)]
        if tables and (examples := _examples(tables[0], origin, columns)):
            splits[split], others[split] = examples, _other_cells(tables[0], origin, columns)
    if not splits:
        raise InputError(f"{data} has no labelled train, validation or test split. Check its splits and labels.")
    if any(columns.names_groups(cells.columns) for cells in others.values()):
        return splits
    return with_found_groups(splits, others)


def _by_split_column(table: datasets.Dataset, data: str, columns: ColumnChoice) -> dict[str, list[datasets.Dataset]]:
    """Divide a table by a column that names each row's split. Without one, return nothing."""
    cells = _other_cells(table, data, columns)
    if (column := split_column(cells)) is None:
        return {}
    names = np.array(named_splits(cells[column], column, data))
    return {
        name: [table.remove_columns(column).select(np.flatnonzero(names == name))]
        for name in dict.fromkeys(names.tolist())
    }


def image_column(table: datasets.Dataset, origin: str) -> str:
    """Return the first column of images."""
    for field in table.data.schema:
        if pyarrow.types.is_struct(field.type) and {"bytes", "path"} <= set(field.type.names):
            return field.name
    raise InputError(
        f"{origin} has no column of images. Its columns are {abbreviate(table.column_names)}. "
        "Cast one to datasets.Image()."
    )


def _class_columns(table: datasets.Dataset) -> list[str]:
    return [name for name, feature in table.features.items() if isinstance(feature, datasets.ClassLabel)]


def _label_and_group(table: datasets.Dataset, origin: str, columns: ColumnChoice) -> tuple[str, str | None]:
    return columns.find(table.column_names, [*LABEL_COLUMNS, *_class_columns(table)], origin)


def _other_cells(table: datasets.Dataset, origin: str, columns: ColumnChoice) -> pd.DataFrame:
    """Return the columns of plain values, other than the labels."""
    label, cells, kinds = _label_and_group(table, origin, columns)[0], table.with_format("arrow"), pyarrow.types
    others = (kinds.is_nested, kinds.is_binary, kinds.is_large_binary)
    names = [x.name for x in table.data.schema if x.name != label and not any(kind(x.type) for kind in others)]
    return pd.DataFrame({name: cells[name].to_pandas() for name in names}, range(len(table)))


def _written_lists(cells: pd.Series, feature: Any, origin: str) -> pd.Series:
    """Write lists of names, of class numbers, or of a 0 or 1 for each class, as text such as [cat;dog]."""
    lists, names = cells.dropna(), getattr(getattr(feature, "feature", None), "names", None)
    if not all(isinstance(own, np.ndarray) and all(np.isscalar(x) for x in own) for own in lists):
        raise InputError(f"{origin} holds records, where labels are expected. Use --label-column.")
    values = set(chain.from_iterable(lists))
    if names is None and values <= {0, 1} and len(set(map(len, lists))) == 1:
        lists = lists.map(np.flatnonzero)
    elif any(isinstance(x, np.floating) for x in values):
        raise InputError(f"{origin} holds several quantities a row, but a model learns one. Give each its own column.")
    written = lists.map(lambda own: f"[{';'.join(re.sub('[;|,]', ' ', names[x] if names else str(x)) for x in own)}]")
    return written.reindex(cells.index)


def _examples(table: datasets.Dataset, origin: str, columns: ColumnChoice) -> Examples | None:
    """Return None for a split whose labels are all withheld."""
    source, class_labels = TableImages(table, image_column(table, origin), origin), _class_columns(table)
    column, group_column = _label_and_group(table, origin, columns)
    cells = table.with_format("arrow")
    values = cells[column].to_pandas()
    if pyarrow.types.is_nested(table.data.schema.field(column).type):
        values = _written_lists(values, table.features[column], f"{origin}: {column}")
    blank = (values.isna() | (values.astype(str).str.strip() == "")).to_numpy()
    if column in class_labels:
        blank = blank | (values < 0).to_numpy()
    if blank.all() or values.isin([-1, "-1"]).all():
        return None
    if blank.any():
        raise InputError(f"{source.names([blank.argmax()])[0]}: {column} is blank. Label the row, or leave it out.")
    if column in class_labels:  # `datasets` makes these from the names of folders
        refuse_splits_as_classes(table.features[column].names, origin)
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
    grouped_by, name = (group_column,) if group_column else (), "" if column in class_labels else column
    return Examples(source, np.arange(len(table)), labels, classes, groups, grouped_by, label_column=name)
