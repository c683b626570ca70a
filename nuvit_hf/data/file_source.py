"""Files of images, scans and k-space as a `Source`."""

from __future__ import annotations

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.data.examples import Arrays, Rows, Survey, sample_rows
from nuvit_hf.data.image_source import ImageSource
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import item_files, kind_of_item, read_item
from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import PLANES, acquired_plane, width_mm

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
_SCANS_AT_ONCE = 16
_TRIED_AS_KSPACE = 4
logger = logging.getLogger(__name__)


def _is_spread_out(array: NDArray[Any]) -> bool:
    """Tell an image from radial k-space, most of whose energy lies in a few rows or columns."""
    profiles = [np.sort(np.square(np.abs(array), dtype=float).sum(axis))[::-1] for axis in (0, 1)]
    return all(profile[: len(profile) // 16 + 1].sum() < profile.sum() / 2 for profile in profiles)


class _Geometry(NamedTuple):
    """The count of slices, their side in pixels and, if they are placed, their plane and the width in each plane."""

    count_of_slices: int
    side: float
    plane: str = ""
    widths_mm: dict[str, float] = {}

    @classmethod
    def of(cls, item: Scan | KSpace) -> _Geometry:
        if isinstance(item, KSpace):
            return cls(len(item.values), np.sqrt(np.prod(item.crop or item.shape or item.values.shape[2:])))
        plane = acquired_plane(item)
        count = item.voxels.shape[PLANES.index(plane)]
        widths = {name: width for name in PLANES if (width := width_mm(item, name))}
        return cls(count, np.sqrt(item.voxels.size / count), plane, widths)


class Entry(NamedTuple):
    """A file or DICOM folder, how to read it if it is k-space, and the table and row that list it, if any does."""

    path: Path
    options: KSpaceOptions
    listed_in: str = ""

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add the table's row to any complaint."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.listed_in}: {error}" if self.listed_in else str(error)) from error


class FileSource(ImageSource):
    """Files that are opened only when they are needed. Each is one example, however many slices it has."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self._is_mri = np.array([kind_of_item(entry.path) != "image" for entry in entries])
        self._described: dict[int, _Geometry] = {}
        self.has_mri = bool(self._is_mri.any())
        if self.has_mri:
            self.chunk_rows, self.sample_size = _SCANS_AT_ONCE, 2 * _SCANS_AT_ONCE

    def __len__(self) -> int:
        return len(self.entries)

    def names(self, rows: Iterable[int]) -> list[str]:
        return [str(self.entries[row].path) for row in rows]

    def _read(self, rows: Rows, complex_images: bool) -> Iterator[tuple[str, Any]]:
        for entry in (self.entries[row] for row in rows):
            with entry.blamed():
                item = read_item(entry.path, complex_images, **entry.options)
            yield ": ".join(filter(None, (entry.listed_in, str(entry.path)))), item

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        def key(entry: Entry) -> int:
            digest = hashlib.sha256()
            with entry.blamed():
                for path in item_files(entry.path, **entry.options):
                    with path.open("rb") as file:
                        hashlib.file_digest(file, lambda: digest)
            return int.from_bytes(digest.digest()[:8])

        progress = tqdm(rows, "Checking", leave=False, unit="", delay=2)
        return np.fromiter((key(self.entries[row]) for row in progress), np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        options = (self.entries[row].options for row in rows[self._is_mri[rows]])
        yield np.array(
            [repr([str(value) for name, value in sorted(x.items()) if name != "trajectory"]) for x in options]
        )

    def survey(self, rows: Rows) -> Survey:
        mri = rows[self._is_mri[rows]]
        if not len(mri) or self._are_complex_images(mri):
            return super().survey(rows)

        counts, sides = np.median([(x.count_of_slices, x.side) for x in self._geometries(rows)], 0)
        return Survey("scans", round(sides), 1, "bright_level", False, round(counts))

    def _geometries(self, rows: Rows) -> list[_Geometry]:
        """Describe a sample of the MRI data among these rows, reading each only once."""
        sample = sample_rows(rows[self._is_mri[rows]], _SCANS_AT_ONCE)
        unread = np.setdiff1d(sample, list(self._described))
        self._described |= dict(zip(unread, self._map(_Geometry.of, unread, False), strict=True))
        return [self._described[row] for row in sample]

    def _are_complex_images(self, rows: Rows) -> bool:
        """Tell whether these are plain 2D complex arrays, of which none looks like k-space."""
        for entry in (self.entries[row] for row in sample_rows(rows, _TRIED_AS_KSPACE)):
            if entry.path.suffix.lower() != ".npy" or any(entry.options.values()):
                return False
            try:
                read_item(entry.path)
            except InputError:
                array = np.asarray(read_item(entry.path, complex_images=True))
                if array.ndim == 2 and _is_spread_out(array):
                    continue
            return False
        logger.warning("The complex arrays do not look like Cartesian k-space, so they are read as complex images.")
        return True

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor) -> None:
        if not processor.full_turn and (placed := [x for x in self._geometries(rows) if x.widths_mm]):
            plane = processor.slice_plane or Counter(x.plane for x in placed).most_common(1)[0][0]
            width = round(float(np.median([x.widths_mm[plane] for x in placed])), 1)
            processor.slice_plane, processor.field_of_view_mm = plane, processor.field_of_view_mm or width
        super().calibrate(rows, processor)

    def _inputs(self, items: list[torch.Tensor], processor: NUViTImageProcessor) -> Arrays:
        counts = {"slice_counts": np.array([len(slices) for slices in items])} if self.has_mri else {}
        return super()._inputs(items, processor) | counts
