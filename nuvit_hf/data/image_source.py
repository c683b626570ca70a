"""What every `Source` of images shares, wherever they are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.data.examples import Arrays, Rows, Survey, sample_rows
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import Picture
from nuvit_hf.models.mri_images import bright_level
from nuvit_hf.models.pixel_arrays import channels_first, is_8_bit

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
T = TypeVar("T")
_CHUNK_VALUES = 2**22


def set_normalisation(processor: NUViTImageProcessor, batches: Iterable[torch.Tensor], example: str) -> None:
    """Give the processor the mean and deviation of batches of `(B, C, H, W)` prepared images, such as `example`.

    All channels share them, so that normalising commutes with conversion to gray.
    """
    moments = []
    for images in batches:
        values = images.flatten(1).to(torch.promote_types(images.dtype, torch.float64))
        moments.append(torch.stack([values.mean(1), values.var(1, correction=0)]))
    means, variances = torch.cat(moments, 1)
    deviation = float((variances.real.mean() + means.var(correction=0)).sqrt())
    if deviation == 0:
        raise InputError(f"{example} and the other images are all one value. Check how they were saved.")
    processor.image_mean = [0.0 if processor.full_turn else float(means.mean())] * processor.num_channels
    processor.image_std = [deviation] * processor.num_channels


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

    def prepared(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[list[torch.Tensor]]:
        """Yield each item's `(S, C, size, size)` slices, not yet normalised, a chunk of items at a time."""
        step = max(1, min(self.chunk_rows, _CHUNK_VALUES // (processor.num_channels * processor.size["height"] ** 2)))
        for start in range(0, len(rows), step):
            items = self._map(processor.prepare_slices, rows[start : start + step], processor.full_turn)
            yield [slices.to(torch.complex64) if processor.full_turn else slices for slices in items]

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor) -> None:
        levels: list[float] = []

        def batches() -> Iterator[torch.Tensor]:
            for items in self.prepared(sample_rows(rows, self.sample_size), processor):
                levels.extend(bright_level(slices.abs().numpy()) for slices in items)
                yield torch.cat(items)

        set_normalisation(processor, batches(), self.names(rows[:1])[0])
        processor.bright_level = round(float(np.median(levels)), 6) or 1.0  # for when it is given k-space or scans

    def inputs(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[Arrays]:
        for items in self.prepared(rows, processor):
            yield self._inputs(items, processor)

    def _inputs(self, items: list[torch.Tensor], processor: NUViTImageProcessor) -> Arrays:
        return {"pixel_values": processor.normalize_images(torch.cat(items)).numpy()}

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        images = torch.stack([x[len(x) // 2] for items in self.prepared(rows, processor) for x in items])
        return (images.abs() if images.is_complex() else images).numpy()
