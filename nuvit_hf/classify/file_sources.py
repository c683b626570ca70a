"""Files of images, scans and k-space as a `Source`."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.sources import ACCELERATION, ImageSource
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import Entry, check_options, decide_for_set, finish_item, item_files, open_item
from nuvit_hf.io.kspace.bare import BareArray
from nuvit_hf.io.kspace.reading import Reading, for_later_sets
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import PLANES, acquired_plane, width_mm
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.rows import Rows, sample_rows

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor

_SCANS_AT_ONCE = 16
_FIRST_OPTIONS = ("axes", "matrix", "trajectory_unit", "variable")  # fingerprints hold these without their names


class _Geometry(NamedTuple):
    """The count of slices, their side in pixels and, if they are placed, their plane and the width in each plane."""

    count_of_slices: int
    side: float
    plane: str = ""
    widths_mm: dict[str, float] = {}

    @classmethod
    def of(cls, item: Scan | KSpace | NDArray[Any]) -> _Geometry:
        if isinstance(item, np.ndarray):
            raise ValueError("This complex image is among MRI data. Train on one of the two kinds.")
        if isinstance(item, KSpace):
            return cls(len(item.values), np.sqrt(np.prod(item.crop or item.shape or item.values.shape[2:])))
        plane = acquired_plane(item)
        count = item.voxels.shape[PLANES.index(plane)]
        widths = {name: width for name in PLANES if (width := width_mm(item, name))}
        return cls(count, np.sqrt(item.voxels.size / count), plane, widths)


def _key(complex_images: bool | None, known: Reading | None) -> str:
    return json.dumps([complex_images, known], sort_keys=True)


class FileSource(ImageSource):
    """Files that are opened only when they are needed. Each is one example, however many slices it has."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = [entry.with_kind() for entry in entries]
        check_options(self.entries)
        self._is_mri = np.array([entry.kind != "image" for entry in self.entries], bool)
        self._readings: dict[str, Reading] = {}
        self._deciding = Lock()
        self._refusal: InputError | None = None
        self._described: dict[int, _Geometry] = {}
        self.has_mri = bool(self._is_mri.any())
        if self.has_mri:
            self.chunk_rows, self.sample_size = _SCANS_AT_ONCE, 2 * _SCANS_AT_ONCE

    def __len__(self) -> int:
        return len(self.entries)

    def names(self, rows: Iterable[int]) -> list[str]:
        return [str(self.entries[row].path) for row in rows]

    def _stated_bits(self, rows: Iterable[int]) -> list[str]:
        entries = (self.entries[row] for row in rows)
        return [entry.stated.get("significant_bits", "") if entry.kind == "image" else "" for entry in entries]

    def _picture_rows(self) -> Rows:
        return np.flatnonzero(~self._is_mri)

    def _reading(self, complex_images: bool | None, known: Reading | None = None) -> Reading:
        if not self.has_mri:
            return {}
        with self._deciding:  # on a GPU, several threads read at once
            if (key := _key(complex_images, known)) not in self._readings:
                reading, arrays = decide_for_set(self.entries, known or {}, complex_images)
                self._kept.add((row, (self.entries[row].name, array)) for row, array in arrays.items())
                takes_images = reading.get("complex_as") == "images" if complex_images is None else complex_images
                # A model that is made from this decision asks again, and gets the same.
                for same in key, *(_key(takes_images, x) for x in (known, reading or None)):
                    self._readings.setdefault(same, reading)
            return self._readings[key]

    def _open(self, rows: Rows, reading: Reading) -> Iterator[tuple[str, Any]]:
        for entry in (self.entries[row] for row in rows):
            with entry.naming_its_row():
                found = open_item(entry, reading)
            yield entry.name, found

    def _finish(self, row: int, found: Any, reading: Reading) -> Any:
        if not self._is_mri[row]:
            return found
        with self.entries[row].naming_its_row():
            return finish_item(found, reading)

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        def key(entry: Entry) -> int:
            digest = hashlib.sha256()
            with entry.naming_its_row():
                for path in item_files(entry.path, entry.kind, **entry.options):
                    with path.open("rb") as file:
                        hashlib.file_digest(file, lambda: digest)
            return int.from_bytes(digest.digest()[:8])

        return np.fromiter((key(self.entries[row]) for row in rows), np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        options = [sorted(self.entries[row].options.items()) for row in rows[self._is_mri[rows]]]
        yield np.array(
            [
                repr([str(x) if name in _FIRST_OPTIONS else f"{name}={x}" for name, x in own if name != "trajectory"])
                for own in options
            ]
        )
        yield from super().metadata(rows)

    def survey(self, rows: Rows) -> Survey:
        mri = [self.entries[row] for row in rows[self._is_mri[rows]]]
        if not mri:
            return super().survey(rows)
        try:
            reading = self._reading(None)
        except InputError as refusal:
            # A recipe with `full_turn` may yet say that these are images. Without one, `calibrate` refuses them.
            if any(entry.path.suffix.lower() != ".npy" or entry.stated for entry in mri):
                raise
            try:
                as_images = {"complex_as": "images", "stated": ["complex_as"]}
                survey, self._refusal = self._survey_images(rows, as_images), refusal
            except InputError:
                raise refusal from None
            return survey._replace(is_complex=False)
        if reading.get("complex_as") == "images":
            return self._survey_images(rows, reading)
        counts, sides = np.median([(x.count_of_slices, x.side) for x in self._geometries(rows, reading)], 0)
        has_phase = all(self.entries[row].kind == "kspace" for row in rows)
        return Survey("scans", round(sides), 1, "bright_level", False, round(counts), has_phase=has_phase)

    def _geometries(self, rows: Rows, reading: Reading) -> list[_Geometry]:
        """Describe a sample of the MRI data among these rows, reading each only once."""
        sample = sample_rows(rows[self._is_mri[rows]], _SCANS_AT_ONCE)
        unread = np.setdiff1d(sample, list(self._described))
        self._described |= dict(zip(unread, self._apply(_Geometry.of, unread, reading, True), strict=True))
        return [self._described[row] for row in sample]

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        if not (self.has_mri or are_grouped or self.entries[0].listed_in):
            return super().references(rows, are_grouped)
        return [self.entries[row].listed_in.rpartition(", ")[2] or f"file {row + 1} of its split" for row in rows]

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        if self._refusal and not processor.takes_complex_images:
            raise self._refusal
        slicing, reading = {}, self._reading(processor.takes_complex_images, processor.reading)
        if not processor.full_turn and (placed := [x for x in self._geometries(rows, reading) if x.widths_mm]):
            plane = processor.slice_plane or Counter(x.plane for x in placed).most_common(1)[0][0]
            width = round(float(np.median([x.widths_mm[plane] for x in placed])), 1)
            slicing = {"slice_plane": plane, "field_of_view_mm": processor.field_of_view_mm or width}
        settings = slicing | super().calibrate(rows, processor.with_settings(**slicing), device)
        if reading.get("stated") and reading["complex_as"] == "kspace":
            sample = sample_rows(rows[self._is_mri[rows]], _SCANS_AT_ONCE)
            found = (x for _, x in self._kept.fetch(sample, lambda missing: self._open(missing, reading), None))
            stored = for_later_sets(reading, (x for x in found if isinstance(x, BareArray)))
            self._readings[_key(processor.takes_complex_images, stored)] = reading
            return settings | {"reading": stored}
        return settings

    def _inputs(
        self, items: list[torch.Tensor], accelerations: list[float], processor: NUViTImageProcessor
    ) -> dict[str, torch.Tensor]:
        own = {"slice_counts": [len(slices) for slices in items], ACCELERATION: accelerations} if self.has_mri else {}
        return super()._inputs(items, accelerations, processor) | {name: torch.tensor(x) for name, x in own.items()}
