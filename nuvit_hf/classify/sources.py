"""What every `Source` of images, scans or k-space does, wherever its items are stored."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.classify.kept_items import KeptItems
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import Picture
from nuvit_hf.io.kspace.options import KSpaceOptions, refuse_unused, stated_options
from nuvit_hf.io.kspace.reading import Reading
from nuvit_hf.models.detector_counts import bulk_of
from nuvit_hf.models.mri_data import KSpace, Scan
from nuvit_hf.models.mri_images import acquired_plane, bright_level, width_mm
from nuvit_hf.models.mri_sampling import acceleration_of
from nuvit_hf.models.pixel_arrays import (
    DIM_BITS,
    UnknownBitDepthError,
    as_array,
    bits_in_use,
    channels_first,
    is_8_bit,
    is_wide_integer,
    with_significant_bits,
)
from nuvit_hf.train.examples import FieldOfView, Survey, normalisation, short_names
from nuvit_hf.train.hardware import read_ahead
from nuvit_hf.train.rows import Rows, sample_rows

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
    from nuvit_hf.models.modeling_nuvit import NUViTModel

ACCELERATION = "acceleration"  # a batch of MRI data has this beside the model's inputs, with a value for each example
_CHUNK_VALUES = 2**22
_CHECKED_FOR_DEPTH = 64
_MEASURED, _MEASURED_SIDE, _KEPT_VARIANCE = 32, 512, 0.9
_WIDE_SHARE = 0.1  # if more of the pictures have a very wide range, all are compressed

logger = logging.getLogger(__name__)


def _shape_and_detail(image: Picture) -> tuple[float, float]:
    """Return a picture's `aspect` and `detail_side`, as a `Survey` has them. The detail is that of its middle."""
    pixels = channels_first(image, 3)
    sides = pixels.shape[1:]
    middle = pixels[:, *(slice(max(0, x - _MEASURED_SIDE) // 2, (x + _MEASURED_SIDE) // 2) for x in sides)]
    gray = np.nan_to_num(np.abs(middle.mean(0)))
    power = np.abs(np.fft.rfft2(gray - gray.mean())) ** 2
    needed = 2 * np.maximum(
        np.abs(np.fft.fftfreq(len(gray)))[:, None] * sides[0], np.fft.rfftfreq(gray.shape[1]) * sides[1]
    )
    kept = np.bincount(needed.astype(int).ravel(), power.ravel()).cumsum()
    return max(sides) / min(sides), float(np.searchsorted(kept, _KEPT_VARIANCE * kept[-1]))


class ImageSource(ABC):
    """Items that the processor takes."""

    chunk_rows, sample_size = 256, 1000
    _significant_bits = ""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def names(self, rows: Iterable[int]) -> list[str]: ...

    @abstractmethod
    def _open(self, rows: Rows, reading: Reading) -> Iterator[tuple[str, Any]]:
        """Yield each item's name, and its contents as `open_item` does."""

    @cached_property
    def _kept(self) -> KeptItems:
        return KeptItems()

    def state(self, data: str, options: KSpaceOptions) -> None:
        """Take the user's options for a source of pictures alone, named `data`."""
        refuse_unused(data, options, {"significant_bits"})
        self._significant_bits = stated_options(data, options).get("significant_bits", "")

    def _stated_bits(self, rows: Iterable[int]) -> list[str]:
        """Return each item's `significant_bits` option, or a blank."""
        return [self._significant_bits for _ in rows]

    def _reading(self, complex_images: bool | None, known: Reading | None = None) -> Reading:
        """Return how bare complex arrays are read; see `decide_for_set`."""
        return {}

    def _apply[T](self, function: Callable[[Any], T], rows: Rows, reading: Reading, keep: bool | None) -> Iterator[T]:
        """Apply a function to each item, adding the item's name to its complaints. `keep` is for `KeptItems.fetch`."""
        items = self._kept.fetch(rows, lambda missing: self._open(missing, reading), keep)
        for row, (name, found) in zip(rows, items, strict=True):
            item = self._finish(row, found, reading)
            try:
                yield function(item)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error

    def _finish(self, row: int, found: Any, reading: Reading) -> Any:
        return found

    def map_items[T](self, function: Callable[[Any], T], rows: Rows, complex_images: bool) -> Iterator[T]:
        """Apply a function to each item, as a new model that does or does not take complex images would read it."""
        return self._apply(function, rows, self._reading(complex_images), None)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        if any(bits := self._stated_bits(rows)):
            yield np.array(bits)

    def survey(self, rows: Rows) -> Survey:
        return self._survey_images(rows, {})

    def _survey_images(self, rows: Rows, reading: Reading) -> Survey:
        sample, shapes = sample_rows(rows, self.sample_size), []
        is_measured = iter(np.isin(sample, sample_rows(sample, _MEASURED)))

        def look(image: Picture) -> tuple[float, bool, bool, bool, bool]:
            if next(is_measured):
                shapes.append(_shape_and_detail(image))
            array = channels_first(image, 3)
            is_colour = len(array) > 1 and bool((array != array[0]).any())
            is_wide = not (is_8_bit(array) or array.dtype.kind == "c") and bulk_of(array)[2]
            return np.sqrt(array[0].size), is_colour, is_8_bit(array), array.dtype.kind == "c", is_wide

        looks = self._apply(look, sample, reading, True)
        sides, colour, eight_bit, is_complex, is_wide = zip(*looks, strict=True)
        scale = "8_bit" if any(eight_bit) or any(self._stated_bits(rows)) else "as_stored"
        if scale == "as_stored" and np.mean(is_wide) > _WIDE_SHARE and not any(is_complex):
            scale = "log_counts"
        survey = Survey("images", round(np.median(sides)), 3 if any(colour) else 1, scale, any(is_complex))
        aspect, detail = np.median(shapes, 0)
        return survey._replace(has_phase=all(is_complex) and not any(colour), aspect=aspect, detail_side=detail)

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        return short_names(self.names(rows))

    def check_fits(self, model: NUViTModel, processor: NUViTImageProcessor) -> None:
        self._check_stated_bits(processor)

    def _check_stated_bits(self, processor: NUViTImageProcessor) -> None:
        """Stop if `significant_bits` is stated, but would change nothing."""
        stated = self._stated_bits(range(len(self)))
        if not len(rows := np.flatnonzero([bool(bits) for bits in stated])):
            return
        reading, name = self._reading(processor.takes_complex_images, processor.reading), self.names(rows[:1])[0]
        if processor.value_scale not in ("8_bit", "by_type"):
            name = f"A model whose value_scale is {processor.value_scale}"
        elif set(stated) <= {"", "8"} or any(self._apply(is_wide_integer, rows, reading, True)):
            return
        refuse_unused(name, {"significant_bits": stated[rows[0]]})

    def _bits_in_use(self, rows: Rows, reading: Reading) -> list[int]:
        """Return how many bits each of the 16-bit pictures among these rows needs."""
        return list(filter(None, self._apply(bits_in_use, rows, reading, None)))

    def chunk_size(self, processor: NUViTImageProcessor) -> int:
        values = processor.tiles * processor.num_channels * processor.size["height"] ** 2
        return max(1, min(self.chunk_rows, _CHUNK_VALUES // values))

    @cached_property
    def _mostly_fills_16_bits(self) -> bool:
        """Tell whether a dim 16-bit picture is only a dark one among pictures that use the whole range."""
        bits = self._bits_in_use(sample_rows(self._picture_rows(), _CHECKED_FOR_DEPTH), {})
        return 2 * sum(count > DIM_BITS for count in bits) > len(bits)

    def _picture_rows(self) -> Rows:
        return np.arange(len(self))

    def _prepare(
        self, rows: Rows, processor: NUViTImageProcessor, keep: bool | None, device: torch.device | None = None
    ) -> tuple[list[torch.Tensor], list[float]]:
        """Return each item's slices and, for k-space, which is reconstructed on the `device`, its acceleration."""
        stated, accelerations = iter(self._stated_bits(rows)), []

        def prepare(item: Any) -> Any:
            accelerations.append(acceleration_of(item) if isinstance(item, KSpace) else 1.0)
            if bits := next(stated):
                item = with_significant_bits(item, int(bits))
            if processor.is_small_picture(item):
                return as_array(item)
            try:
                return processor.prepare_slices(item, device=device if isinstance(item, KSpace) else None).cpu()
            except UnknownBitDepthError:
                if not self._mostly_fills_16_bits:
                    raise
                return processor.prepare_slices(with_significant_bits(item, 16))

        items = list(self._apply(prepare, rows, self._reading(processor.takes_complex_images, processor.reading), keep))
        alike = defaultdict(list)
        for place, item in enumerate(items):
            if isinstance(item, np.ndarray):
                alike[item.shape].append(place)
        for places in alike.values():
            for place, image in zip(
                places, processor.prepare_pictures([items[x] for x in places]).split(1), strict=True
            ):
                items[place] = image
        return [slices.to(torch.complex64) if processor.full_turn else slices for slices in items], accelerations

    def prepared(
        self, rows: Rows, processor: NUViTImageProcessor, keep: bool | None = False
    ) -> Iterator[list[torch.Tensor]]:
        """Yield each item's `(S, C, size, size)` slices, not yet normalised, a chunk of items at a time."""
        step = self.chunk_size(processor)
        return (self._prepare(rows[start : start + step], processor, keep)[0] for start in range(0, len(rows), step))

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        self._check_stated_bits(processor)
        sample, reading = (
            sample_rows(rows, self.sample_size),
            self._reading(processor.takes_complex_images, processor.reading),
        )
        settings: dict[str, Any] = {"reading": reading or None}
        if len(stated := set(self._stated_bits(rows)) - {""}) == 1 and processor.value_scale == "8_bit":
            settings["significant_bits"] = int(stated.pop())
        if processor.value_scale == "log_counts":
            bulks = self._apply(lambda image: bulk_of(channels_first(image, 3))[:2], sample, reading, True)
            median, spread = np.median(list(bulks), 0).tolist()
            settings["count_scale"] = [median, spread or 1.0]
            logger.info("Compressing the pictures' wide range. If they are diffraction patterns, pass --diffraction.")
        try:
            return settings | self._intensities(sample, processor.with_settings(**settings))
        except InputError as error:
            if not isinstance(error.__cause__, UnknownBitDepthError):
                raise
        settings["significant_bits"] = max(8, (max(self._bits_in_use(sample, reading)) + 1) // 2 * 2)
        logger.info("Reading 16-bit pictures with --significant-bits %d", settings["significant_bits"])
        return settings | self._intensities(sample, processor.with_settings(**settings))

    def _intensities(self, sample: Rows, processor: NUViTImageProcessor) -> dict[str, Any]:
        levels: list[float] = []

        def batches() -> Iterator[torch.Tensor]:
            for items in self.prepared(sample, processor, keep=True):
                levels.extend(float(bright_level(slices.abs())) for slices in items)
                yield torch.cat(items)

        settings = normalisation(batches(), processor, self.names(sample[:1])[0])
        return settings | {"bright_level": round(float(np.median(levels)), 6) or 1.0}  # for any k-space or scans

    def inputs(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        return read_ahead(
            lambda rows: self._inputs(*self._prepare(rows, processor, False, device), processor), chunks, device
        )

    def _inputs(
        self, items: list[torch.Tensor], accelerations: list[float], processor: NUViTImageProcessor
    ) -> dict[str, torch.Tensor]:
        counts = {"slice_counts": torch.tensor([len(x) for x in items])} if processor.tiles > 1 else {}
        return {"pixel_values": processor.normalize_images(torch.cat(items)), **counts}

    def field_of_view(self, row: int, processor: NUViTImageProcessor) -> FieldOfView:
        def measure(item: Any) -> FieldOfView:
            if isinstance(item, KSpace):
                return FieldOfView(*(item.crop or item.shape or item.values.shape[2:]))
            if not isinstance(item, Scan):
                height, width = channels_first(item, processor.num_channels).shape[1:]
                is_tall, tiles = height > width, processor.tiles
                return FieldOfView(height / tiles, width) if is_tall else FieldOfView(height, width / tiles)
            if side := width_mm(item, processor.slice_plane or acquired_plane(item)):
                return FieldOfView(processor.field_of_view_mm or side, processor.field_of_view_mm or side, "mm")
            return FieldOfView(*item.voxels.shape[1:])

        reading = self._reading(processor.takes_complex_images, processor.reading)
        return next(self._apply(measure, np.array([row]), reading, None))

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        images = torch.stack([x[len(x) // 2] for items in self.prepared(rows, processor) for x in items])
        return (images.abs() if images.is_complex() else images).numpy()
