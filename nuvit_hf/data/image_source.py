"""Images, held by a `datasets.Dataset` as files or encoded bytes, as a `Source`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import datasets
import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.data.examples import Arrays, Rows, Survey, content_key, sample_rows
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import Picture, decode_image, read_image
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.pixel_arrays import channels_first, is_8_bit

T = TypeVar("T")
_SAMPLE = 1000
_CHUNK_ROWS = 256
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


class ImageSource:
    """Images in a column of `{"bytes", "path"}` cells. `origin` names the table in errors."""

    def __init__(self, table: datasets.Dataset, column: str, origin: str) -> None:
        self._cells = table.select_columns(column).with_format("arrow")
        self._origin = origin

    @classmethod
    def from_files(cls, paths: Sequence[Path]) -> "ImageSource":
        """List image files. None is opened yet."""
        cells = [{"bytes": None, "path": str(path)} for path in paths]
        return cls(datasets.Dataset.from_dict({"image": cells}), "image", "")

    def __len__(self) -> int:
        return len(self._cells)

    def _fetch(self, rows: Rows) -> Iterator[dict[str, Any]]:
        for start in range(0, len(rows), _CHUNK_ROWS):
            cells = self._cells[rows[start : start + _CHUNK_ROWS].tolist()].column(0).to_pylist()
            yield from (cell or {"bytes": b"", "path": None} for cell in cells)

    def _name(self, row: int, cell: dict[str, Any]) -> str:
        return f"{self._origin}, row {row}" if cell["bytes"] is not None else cell["path"]

    def names(self, rows: Iterable[int]) -> list[str]:
        index = np.fromiter(rows, np.int64)
        return [self._name(row, cell) for row, cell in zip(index, self._fetch(index), strict=True)]

    def _map(self, function: Callable[[Picture], T], rows: Rows) -> Iterator[T]:
        """Apply a function to each decoded image, adding the image's name to its complaints."""
        for row, cell in zip(rows, self._fetch(rows), strict=True):
            name = self._name(row, cell)
            image = read_image(Path(name)) if cell["bytes"] is None else decode_image(cell["bytes"], name)
            try:
                yield function(image)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from error

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        cells = tqdm(self._fetch(rows), "Checking", len(rows), leave=False, unit="", delay=2)
        contents = (Path(cell["path"]).read_bytes() if cell["bytes"] is None else cell["bytes"] for cell in cells)
        return np.fromiter(map(content_key, contents), np.uint64)

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        return iter(())

    def survey(self, rows: Rows) -> Survey:
        def look(image: Picture) -> tuple[float, bool, bool, bool]:
            array = channels_first(image, 3)
            is_colour = len(array) > 1 and bool((array != array[0]).any())
            return np.sqrt(array[0].size), is_colour, is_8_bit(array), array.dtype.kind == "c"

        sides, colour, eight_bit, is_complex = zip(*self._map(look, sample_rows(rows, _SAMPLE)), strict=True)
        scale = "8_bit" if any(eight_bit) else "as_stored"
        return Survey("images", round(np.median(sides)), 3 if any(colour) else 1, scale, any(is_complex))

    def _prepared(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[torch.Tensor]:
        step = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // (processor.num_channels * processor.size["height"] ** 2)))
        for start in range(0, len(rows), step):
            images = torch.stack(list(self._map(processor.prepare_image, rows[start : start + step])))
            yield images.to(torch.complex64) if processor.full_turn else images

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor) -> None:
        set_normalisation(processor, self._prepared(sample_rows(rows, _SAMPLE), processor), self.names(rows[:1])[0])

    def inputs(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[Arrays]:
        for images in self._prepared(rows, processor):
            yield {"pixel_values": processor.normalize_images(images).numpy()}

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        images = torch.cat(list(self._prepared(rows, processor)))
        return (images.abs() if images.is_complex() else images).numpy()
