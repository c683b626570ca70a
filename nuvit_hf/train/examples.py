"""Labelled examples, whatever kind of file they come from, and how they are split."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError, abbreviate
from nuvit_hf.io.files import natural_order
from nuvit_hf.io.tables import canonical_number
from nuvit_hf.train.rows import Rows
from nuvit_hf.train.stages import sweep

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
    from nuvit_hf.models.modeling_nuvit import NUViTModel

TaskName = Literal["classification", "multi_label", "regression"]
PROBLEM_TYPES: dict[TaskName, str] = {  # as transformers' configs name them
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
MAX_CLASSES = 50_000
_CHECKED_AT_ONCE = 256


class Survey(NamedTuple):
    """What a sample of the data looks like. `side` is the median side in pixels.

    `kind` is "images", "scans" for MRI data, "patterns", "particles", or "posed_particles" for particles with poses
    and CTFs. `has_shifts` and `has_ctf` say what a particle file holds. With `has_phase`, all is k-space or complex
    images. For pictures, `aspect` is the longer side over the shorter, and `detail_side` the side to which they could
    be resized and keep most of their variance.
    """

    kind: str
    side: int
    num_channels: int
    value_scale: str
    is_complex: bool
    num_slices: int = 1
    has_shifts: bool = False
    has_ctf: bool = False
    has_phase: bool = False
    aspect: float = 1.0
    detail_side: float = 0.0

    @property
    def is_particles(self) -> bool:
        return self.kind in ("particles", "posed_particles")


class FieldOfView(NamedTuple):
    """The height and width of what a model sees of an item, in its own `unit` of length: "pixel", "mm" or "Å".

    For a diffraction pattern, they are the polar view's diameter on the detector.
    """

    height: float
    width: float
    unit: str = "pixel"


class Source(Protocol):
    """Items that are read on demand, by row."""

    def __len__(self) -> int: ...

    def names(self, rows: Iterable[int]) -> list[str]:
        """Say where the items are, for errors, predictions and reports."""

    def references(self, rows: Rows, are_grouped: bool) -> list[str]:
        """Identify the items in a report: without saying where they are kept or, for patients, whose they are."""

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        """Identify each item by its contents, wherever it is kept."""

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        """Yield whatever else about the items bears on a result."""

    def survey(self, rows: Rows) -> Survey:
        """Look at a sample of these items, to choose default settings."""

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor, device: torch.device) -> dict[str, Any]:
        """Return the settings, such as the mean and deviation, that suit the processor to a sample of these items."""

    def check_fits(self, model: NUViTModel, processor: NUViTImageProcessor) -> None:
        """Refuse items that a trained model would misread."""

    def chunk_size(self, processor: NUViTImageProcessor) -> int:
        """Return how many items to read at once."""

    def inputs(
        self, chunks: Sequence[Rows], processor: NUViTImageProcessor, device: torch.device
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the model's inputs for each chunk of rows. Those that were computed on the device stay there."""

    def field_of_view(self, row: int, processor: NUViTImageProcessor) -> FieldOfView:
        """Say how large an item is."""

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        """Return `(n, C, H, W)` images to show."""


@dataclass(frozen=True)
class Examples:
    """Some rows of a source. `labels` index `classes`; rows with equal `groups` must stay in one split.

    `grouped_by` names the columns, or whatever else, that the groups come from. `label_column` is blank if the labels
    are classes by their very form. For another `task`, `classes` name the columns of the `(N, classes)` targets, and
    `labels` are only strata for splitting: quartiles of a quantity, or each list's rarest label.
    """

    source: Source
    rows: Rows
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    groups: NDArray[Any] | None = None
    grouped_by: tuple[str, ...] = ()
    may_be_grades: bool = True
    label_column: str = ""
    task: TaskName = "classification"
    targets: NDArray[np.floating] | None = None

    @property
    def grade_names(self) -> tuple[str, ...]:
        """The names from which scores may tell an order of the classes. A particle's class number has none."""
        return self.classes if self.may_be_grades and self.targets is None else ()

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, keep: NDArray[Any]) -> Examples:
        """Keep the examples at these positions, or under this mask."""
        groups, targets = (None if values is None else values[keep] for values in (self.groups, self.targets))
        return replace(self, rows=self.rows[keep], labels=self.labels[keep], groups=groups, targets=targets)

    def as_strata(self, count: int) -> Examples:
        """Return examples of any task as examples of `count` classes."""
        if self.targets is None:
            return self
        return replace(self, classes=tuple(map(str, range(count))), task="classification", targets=None)

    def relabel(self, classes: tuple[str, ...], owner: str) -> Examples:
        """Number the labels as `classes` does, matching by name. `owner` says whose classes they are."""
        if self.task == "regression" or classes == self.classes:
            return replace(self, classes=classes)
        numbers = np.array(_match_names(self.classes, classes))
        places, own = (np.arange(len(self)), self.labels) if self.targets is None else np.nonzero(self.targets)
        if (numbers[own] < 0).any():
            first = int(numbers[own].argmin())
            item, unknown = self.source.names([self.rows[places[first]]])[0], self.classes[own[first]]
            raise InputError(
                f"{item} has the class {unknown!r}, which is not among those of {owner} ({abbreviate(classes)}). "
                "Rename the class, or leave its examples out."
            )
        if self.targets is None:
            return replace(self, labels=numbers[own], classes=classes)
        targets = np.zeros((len(self), len(classes)), np.float32)
        targets[places, numbers[own]] = 1
        return replace(self, classes=classes, targets=targets)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """`(N,)` numbers that identify the examples by their contents."""
        return content_keys(self.source, self.rows)

    def fingerprint(self) -> str:
        """Identify the data: its contents, labels, groups and metadata."""
        metadata = chain(self.source.metadata(self.rows), [] if self.targets is None else [self.targets])
        return fingerprint(self.keys, self.groups, metadata, self.labels, self.classes)


def _match_names(names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """Return each name's place in `classes`, or -1. Letter case and a number's spelling matter only where they must.

    "1.0" is "1", and "1.50" is "1.5" unless either side has both, as the codes 1.1 and 1.10 would be.
    """
    numbers = [-1] * len(names)
    for key in (str, lambda x: label_spelling(x).casefold(), lambda x: canonical_number(x).casefold()):
        places: dict[str, list[int]] = {}
        for number, name in enumerate(classes):
            places.setdefault(key(name), []).append(number)
        spellings = Counter(key(name) for name in {label_spelling(name).casefold() for name in names})
        for row, name in enumerate(names):
            if numbers[row] < 0 and len(found := places.get(key(name), [])) == 1 and spellings[key(name)] <= 1:
                numbers[row] = found[0]
        if -1 not in numbers:
            break
    return numbers


def label_spelling(text: str) -> str:
    """Spell a number one way, as `canonical_number` does, but keep apart codes such as 1.1 and 1.10."""
    number = canonical_number(text)
    code = re.fullmatch(r"[1-9]\d*[.,]\d*[1-9]0+", text)
    return text.replace(",", ".") if code and number != text else number


def content_keys(source: Source, rows: Rows) -> NDArray[np.uint64]:
    """Return the source's `keys` for these rows. All processes share the reading."""
    return sweep(lambda chunks: ({"keys": source.keys(x)} for x in chunks), rows, _CHECKED_AT_ONCE, "Checking")["keys"]


def fingerprint(
    keys: NDArray[np.uint64],
    groups: NDArray[Any] | None,
    metadata: Iterable[NDArray[Any]],
    labels: NDArray[np.int64] | None = None,
    classes: tuple[str, ...] = ("",),
) -> str:
    """Hash what identifies a data set. Run folders store the result, so it must not change between releases."""
    digest, labels = hashlib.sha256(repr(classes).encode()), np.zeros(len(keys), np.int64) if labels is None else labels
    numbered = [] if groups is None else [np.unique(groups, return_inverse=True)[1]]
    for values in chain([keys, labels], numbered, metadata):
        digest.update(values.tobytes())
    return digest.hexdigest()[:16]


def content_key(data: bytes) -> int:
    """Hash bytes to 64 bits."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def encode_labels(values: NDArray[Any]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Turn `(N,)` names or whole numbers into class numbers, and the classes' names in natural order."""
    if values.dtype.kind == "f" and (values == values.round()).all():
        values = values.astype(np.int64)
    names, labels = np.unique(np.char.strip(values.astype(str)), return_inverse=True)
    order = sorted(range(len(names)), key=lambda index: natural_order(names[index]))
    return np.argsort(order)[labels], tuple(names[order].tolist())


def normalisation(batches: Iterable[torch.Tensor], processor: NUViTImageProcessor, example: str) -> dict[str, Any]:
    """Return the processor's settings for the mean and deviation of `(B, C, H, W)` prepared images, such as `example`.

    All channels share them, so that normalising commutes with conversion to gray.
    """
    moments = []
    for images in batches:
        values = images.cpu().flatten(1).to(torch.promote_types(images.dtype, torch.float64))
        moments.append(torch.stack([values.mean(1), values.var(1, correction=0)]))
    means, variances = torch.cat(moments, 1)
    deviation = float((variances.real.mean() + means.var(correction=0)).sqrt())
    if deviation == 0:
        raise InputError(f"{example} and the other images are all one value. Check how they were saved.")
    mean = 0.0 if processor.full_turn else float(means.mean())
    return {"image_mean": [mean] * processor.num_channels, "image_std": [deviation] * processor.num_channels}


def short_names(names: Iterable[str]) -> list[str]:
    """Keep each path's last folder and its file."""
    return [str(PurePath(*PurePath(name).parts[-2:])) for name in names]
