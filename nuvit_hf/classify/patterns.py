"""Diffraction patterns as a `Source`."""

from __future__ import annotations

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.file_sources import FileSource
from nuvit_hf.classify.sources import ImageSource
from nuvit_hf.io.diffraction import AUTOMATIC, NO_MASK, FrameReader, PatternOptions, parse_centre
from nuvit_hf.io.diffraction.nexus import NEXUS_SUFFIXES
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.items import Entry, ItemOptions
from nuvit_hf.io.kspace.options import refuse_unused
from nuvit_hf.models.pattern_data import Detector, Diffraction, packed_mask
from nuvit_hf.models.pattern_views import Views, beam_centres, frames_of, pattern_radius, reach_of
from nuvit_hf.models.pixel_arrays import gray_counts
from nuvit_hf.train.examples import FieldOfView, Survey, short_names
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.splits import Splits

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
    from nuvit_hf.models.modeling_nuvit import NUViTModel

_SAMPLE, _CHUNK_ROWS, _CHUNK_PIXELS = 32, 64, 2**24
_STACKS_TO_GROUP = 3  # of each class. With fewer, holding one out would cost too much of the class

logger = logging.getLogger(__name__)


class PatternSource(ABC):
    """Frames, each with its own `PatternOptions`."""

    has_mri = False
    reader: FrameReader

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def names(self, rows: Iterable[int]) -> list[str]: ...

    @abstractmethod
    def patterns(self, rows: Rows) -> Iterator[Diffraction]: ...

    @abstractmethod
    def _options(self, row: int) -> ItemOptions: ...

    def _values(self, name: str, rows: Iterable[int]) -> set[str]:
        return {str(self._options(row).get(name) or "") for row in rows}

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        return short_names(self.names(rows))

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        digests = (hashlib.sha256(np.ascontiguousarray(x.counts).data).digest() for x in self.patterns(rows))
        return np.fromiter((int.from_bytes(digest[:8]) for digest in digests), np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        yield np.array([str(parse_centre(row, self._options(row).get("beam_centre"))) for row in rows])
        yield from (x for name in sorted(self._values("mask", rows)) if (x := self.reader.mask(name)) is not None)

    def survey(self, rows: Rows) -> Survey:
        sides = [np.sqrt(pattern.counts.size) for pattern in self.patterns(sample_rows(rows, _SAMPLE))]
        return Survey("patterns", round(np.median(sides)), 1, "as_stored", False)

    def detector(self, rows: Rows) -> dict[str, Any]:
        """Return the fields of a `Detector` for these frames."""
        sample, reaches = sample_rows(rows, _SAMPLE), []
        for name, pattern in zip(self.names(sample), self.patterns(sample), strict=True):
            try:
                reaches.append(reach_of(pattern.counts.shape, beam_centres([pattern], *frames_of([pattern]))[0]))
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error
        detector = {"reach": round(float(np.median(reaches)), 3), "shape": list(pattern.counts.shape)}
        if pattern.mask is not None and len(self._values("mask", rows)) == 1:
            detector["mask"] = packed_mask(pattern.mask)
        if pattern.beam_centre is not None and len(self._values("beam_centre", rows)) == 1:
            detector["beam_centre"] = list(pattern.beam_centre)
        return detector

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        return {"detector": self.detector(rows), "image_mean": [0.0], "image_std": [1.0]}

    def check_fits(self, model: NUViTModel, processor: NUViTImageProcessor) -> None:
        stored = Detector(**processor.detector or {})
        if next(self.patterns(np.zeros(1, np.int64))).counts.shape != tuple(stored.shape):
            return
        if stored.beam_centre is not None and not self._options(0).get("beam_centre"):
            logger.warning("Using the model's --beam-centre %g,%g. Give another, or auto.", *stored.beam_centre)
        if stored.mask is not None and not self._options(0).get("mask"):
            logger.info("Using the model's --mask. Give another, or none.")

    def chunk_size(self, processor: NUViTImageProcessor) -> int:
        pixels = next(self.patterns(np.zeros(1, np.int64))).counts.size
        return max(1, min(_CHUNK_ROWS, _CHUNK_PIXELS // pixels))

    def views(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device | None = None) -> Views:
        """Return the polar views, and name the frame in any complaint."""
        detector, patterns = Detector(**processor.detector or {}), []
        for row, pattern in zip(rows.tolist(), self.patterns(rows), strict=True):
            patterns.append(with_stored(pattern, detector, self._options(row)))
        plain = processor.with_settings(detector={"reach": detector.reach})
        try:
            return plain.pattern_views(patterns, device)
        except ValueError:
            for name, pattern in zip(self.names(rows), patterns, strict=True):
                try:
                    pattern.measured()
                except ValueError as error:
                    raise InputError(f"{name}: {error}") from error
            raise

    def inputs(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        def read(rows: Rows) -> dict[str, torch.Tensor]:
            return {"pixel_values": processor.normalize_images(self.views(rows, processor, device).values[:, None])}

        return read_ahead(read, chunks, device)

    def field_of_view(self, row: int, processor: NUViTImageProcessor) -> FieldOfView:
        shape = next(self.patterns(np.array([row]))).counts.shape
        diameter = 2 * pattern_radius(shape, Detector(**processor.detector or {}).reach)
        return FieldOfView(diameter, diameter)

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        return self.views(rows, processor).values[:, None].numpy()


def with_stored(pattern: Diffraction, detector: Detector, options: Any) -> Diffraction:
    """Give a pattern a model's stored mask and centre, except where its options turn them off."""
    dropped: dict[str, Any] = {
        name: None
        for name, word in (("mask", NO_MASK), ("beam_centre", AUTOMATIC))
        if str(options.get(name) or "").lower() == word
    }
    return replace(detector.completed(pattern), **dropped)


class PatternFiles(PatternSource):
    """The frames of files. An entry that names no frame stands for all of its file's."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.reader, self.entries, lengths, firsts = FrameReader(), list(entries), [], []
        for entry in entries:
            is_hdf5 = entry.path.suffix.lower() in NEXUS_SUFFIXES
            refuse_unused(entry.name, entry.options, {*PatternOptions.__annotations__, *["variable"] * is_hdf5})
            with entry.naming_its_row():
                parse_centre(entry.path, entry.options.get("beam_centre"))
                variable = entry.options.get("variable")
                lengths.append(self.reader.length(entry.path, variable) if entry.frame is None else 1)
                firsts.append(0 if entry.frame is None else self.reader.check_frame(entry.path, entry.frame, variable))
        self.entry_of_row = np.repeat(np.arange(len(lengths)), lengths)
        self.frames = np.arange(sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths - np.array(firsts), lengths)
        self._is_stack = (np.array(lengths) > 1) | [entry.frame is not None for entry in entries]

    def __len__(self) -> int:
        return len(self.frames)

    def _entry(self, row: int) -> Entry:
        return self.entries[self.entry_of_row[row]]

    def _options(self, row: int) -> ItemOptions:
        return self._entry(row).options

    def places(self, rows: Iterable[int]) -> list[tuple[Path, int]]:
        """Return each row's file and frame."""
        return [(self._entry(row).path, int(self.frames[row])) for row in rows]

    def names(self, rows: Iterable[int]) -> list[str]:
        is_stack = self._is_stack[self.entry_of_row[rows := list(rows)]]
        return [
            f"{path}, frame {n}" if own else str(path)
            for (path, n), own in zip(self.places(rows), is_stack, strict=True)
        ]

    def patterns(self, rows: Rows) -> Iterator[Diffraction]:
        for row in rows.tolist():
            with (entry := self._entry(row)).naming_its_row():
                pattern = self.reader.read(entry.path, int(self.frames[row]), entry.options)
            yield pattern


class PatternTable(PatternSource):
    """The pictures of a data set in the Hub's layout."""

    def __init__(self, images: ImageSource, data: str, options: ItemOptions) -> None:
        refuse_unused(data, options, PatternOptions.__annotations__)
        self.images, self.options, self.reader = images, options, FrameReader()
        self._centre = parse_centre(data, options.get("beam_centre"))

    def __len__(self) -> int:
        return len(self.images)

    def names(self, rows: Iterable[int]) -> list[str]:
        return self.images.names(rows)

    def _options(self, row: int) -> ItemOptions:
        return self.options

    def patterns(self, rows: Rows) -> Iterator[Diffraction]:
        mask = self.reader.mask(self.options.get("mask"))
        return self.images.map_items(lambda image: Diffraction(gray_counts(image), mask, self._centre), rows, False)


def file_source(entries: Sequence[Entry]) -> tuple[FileSource | PatternFiles, Rows]:
    """Return the source of these files, and for each of its rows the number of its entry."""
    if entries and entries[0].kind == "pattern":
        return (patterns := PatternFiles(entries)), patterns.entry_of_row
    return FileSource(entries), np.arange(len(entries))


def with_stacks_as_groups(splits: Splits) -> Splits:
    """Keep a stack's frames, which are seldom independent, out of the validation split if any are trained on.

    That is done where nothing else groups them, and every class has several stacks.
    """
    train = splits.get("train")
    if (
        train is None
        or not isinstance(train.source, PatternFiles)
        or train.groups is not None
        or "validation" in splits
    ):
        return splits
    stacks = np.array([str(path) for path, _ in train.source.places(train.rows)])
    if len(np.unique(stacks)) == len(stacks):
        return splits
    if min(len(np.unique(stacks[train.labels == x])) for x in np.unique(train.labels)) < _STACKS_TO_GROUP:
        logger.info("Validating on frames from the stacks that are trained on, since a class has fewer than three.")
        return splits
    return splits | {"train": replace(train, groups=stacks, grouped_by=("stack",))}
