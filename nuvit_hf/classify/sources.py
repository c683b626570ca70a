"""Images, scans and k-space as a `Source`."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import Picture
from nuvit_hf.io.items import item_files, kind_of_item, read_item
from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import PLANES, acquired_plane, bright_level, width_mm
from nuvit_hf.models.pixel_arrays import channels_first, is_8_bit
from nuvit_hf.train.examples import Survey, normalisation, short_names
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Rows, sample_rows

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
    from nuvit_hf.models.modeling_nuvit import NUViTModel

T = TypeVar("T")
_CHUNK_VALUES = 2**22
_SCANS_AT_ONCE = 16
_TRIED_AS_KSPACE = 4

logger = logging.getLogger(__name__)


class ImageSource(ABC):
    """Items that the processor takes."""

    chunk_rows, sample_size = 256, 1000

    @abstractmethod
    def names(self, rows: Iterable[int]) -> list[str]: ...

    @abstractmethod
    def _read(self, rows: Rows, complex_images: bool) -> Iterator[tuple[str, Any]]:
        """Yield each item's name and contents."""

    def _map(self, function: Callable[[Any], T], rows: Rows, complex_images: bool) -> Iterator[T]:
        """Apply a function to each item, adding the item's name to its complaints."""
        for name, item in self._read(rows, complex_images):
            try:
                yield function(item)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        return iter(())

    def survey(self, rows: Rows) -> Survey:
        def look(image: Picture) -> tuple[float, bool, bool, bool]:
            array = channels_first(image, 3)
            is_colour = len(array) > 1 and bool((array != array[0]).any())
            return np.sqrt(array[0].size), is_colour, is_8_bit(array), array.dtype.kind == "c"

        looks = self._map(look, sample_rows(rows, self.sample_size), complex_images=True)
        sides, colour, eight_bit, is_complex = zip(*looks, strict=True)
        scale = "8_bit" if any(eight_bit) else "as_stored"
        return Survey("images", round(np.median(sides)), 3 if any(colour) else 1, scale, any(is_complex))

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        return short_names(self.names(rows))

    def check_fits(self, model: NUViTModel, processor: NUViTImageProcessor) -> None:  # noqa: B027
        """The processor checks each image as it is read."""

    def chunk_size(self, processor: NUViTImageProcessor) -> int:
        return max(1, min(self.chunk_rows, _CHUNK_VALUES // (processor.num_channels * processor.size["height"] ** 2)))

    def _prepare(self, rows: Rows, processor: NUViTImageProcessor) -> list[torch.Tensor]:
        items = self._map(processor.prepare_slices, rows, processor.full_turn)
        return [slices.to(torch.complex64) if processor.full_turn else slices for slices in items]

    def prepared(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[list[torch.Tensor]]:
        """Yield each item's `(S, C, size, size)` slices, not yet normalised, a chunk of items at a time."""
        step = self.chunk_size(processor)
        return (self._prepare(rows[start : start + step], processor) for start in range(0, len(rows), step))

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        levels: list[float] = []

        def batches() -> Iterator[torch.Tensor]:
            for items in self.prepared(sample_rows(rows, self.sample_size), processor):
                levels.extend(float(bright_level(slices.abs())) for slices in items)
                yield torch.cat(items)

        settings = normalisation(batches(), processor, self.names(rows[:1])[0])
        return settings | {"bright_level": round(float(np.median(levels)), 6) or 1.0}  # for any k-space or scans

    def inputs(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        return read_ahead(lambda rows: self._inputs(self._prepare(rows, processor), processor), chunks, device)

    def _inputs(self, items: list[torch.Tensor], processor: NUViTImageProcessor) -> dict[str, torch.Tensor]:
        return {"pixel_values": processor.normalize_images(torch.cat(items))}

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        images = torch.stack([x[len(x) // 2] for items in self.prepared(rows, processor) for x in items])
        return (images.abs() if images.is_complex() else images).numpy()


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
    def naming_its_row(self) -> Iterator[None]:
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
            with entry.naming_its_row():
                item = read_item(entry.path, complex_images, **entry.options)
            yield ": ".join(filter(None, (entry.listed_in, str(entry.path)))), item

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        def key(entry: Entry) -> int:
            digest = hashlib.sha256()
            with entry.naming_its_row():
                for path in item_files(entry.path, **entry.options):
                    with path.open("rb") as file:
                        hashlib.file_digest(file, lambda: digest)
            return int.from_bytes(digest.digest()[:8])

        return np.fromiter((key(self.entries[row]) for row in rows), np.uint64)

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

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        if not (self.has_mri or are_grouped or self.entries[0].listed_in):
            return super().references(rows, are_grouped)
        return [self.entries[row].listed_in.rpartition(", ")[2] or f"file {row + 1} of its split" for row in rows]

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        slicing = {}
        if not processor.full_turn and (placed := [x for x in self._geometries(rows) if x.widths_mm]):
            plane = processor.slice_plane or Counter(x.plane for x in placed).most_common(1)[0][0]
            width = round(float(np.median([x.widths_mm[plane] for x in placed])), 1)
            slicing = {"slice_plane": plane, "field_of_view_mm": processor.field_of_view_mm or width}
        return slicing | super().calibrate(rows, processor.with_settings(**slicing), device)

    def _inputs(self, items: list[torch.Tensor], processor: NUViTImageProcessor) -> dict[str, torch.Tensor]:
        counts = {"slice_counts": torch.tensor([len(slices) for slices in items])} if self.has_mri else {}
        return super()._inputs(items, processor) | counts
