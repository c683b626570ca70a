"""Labelled examples, whatever kind of file they come from, and how they are split."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.tables import canonical_number

if TYPE_CHECKING:
    from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor

Rows = NDArray[np.int64]
Arrays = dict[str, NDArray[Any]]
MAX_CLASSES = 50_000


class Survey(NamedTuple):
    """What a sample of the data looks like. `side` is the median side in pixels.

    `kind` is "images", "scans" for MRI data, "particles", or "posed_particles" for particles with poses and CTFs.
    """

    kind: str
    side: int
    num_channels: int
    value_scale: str
    is_complex: bool
    num_slices: int = 1


class Source(Protocol):
    """Items that are read on demand, by row."""

    def __len__(self) -> int: ...

    def names(self, rows: Iterable[int]) -> list[str]:
        """Say where the items are, for errors, predictions and reports."""

    def keys(self, rows: Rows) -> NDArray[np.uint64]:
        """Identify each item by its contents, wherever it is kept."""

    def metadata(self, rows: Rows) -> Iterator[NDArray[Any]]:
        """Yield whatever else about the items bears on a result."""

    def survey(self, rows: Rows) -> Survey:
        """Look at a sample of these items, to choose default settings."""

    def calibrate(self, rows: Rows, processor: NUViTImageProcessor) -> None:
        """Set the processor's normalisation from a sample of these items."""

    def inputs(self, rows: Rows, processor: NUViTImageProcessor) -> Iterator[Arrays]:
        """Yield the model's inputs, a chunk of rows at a time and in order."""

    def pictures(self, rows: Rows, processor: NUViTImageProcessor) -> NDArray[np.float32]:
        """Return `(n, C, H, W)` images to show."""


@dataclass(frozen=True)
class Examples:
    """Some rows of a source. `labels` index `classes`; rows with equal `groups` must stay in one split."""

    source: Source
    rows: Rows
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    groups: NDArray[Any] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, keep: NDArray[Any]) -> Examples:
        """Keep the examples at these positions, or under this mask."""
        groups = None if self.groups is None else self.groups[keep]
        return replace(self, rows=self.rows[keep], labels=self.labels[keep], groups=groups)

    def relabel(self, classes: tuple[str, ...], owner: str) -> Examples:
        """Number the labels as `classes` does, matching by name. `owner` says whose classes they are."""
        exact = {name: number for number, name in enumerate(classes)}
        alike = {canonical_number(name).casefold(): number for name, number in exact.items()}
        numbers = [exact.get(name, alike.get(canonical_number(name).casefold(), -1)) for name in self.classes]
        labels = np.array(numbers)[self.labels]
        if (labels < 0).any():
            first = int(labels.argmin())
            item, unknown = self.source.names([self.rows[first]])[0], self.classes[self.labels[first]]
            raise InputError(
                f"{item} has the class {unknown!r}, which is not among those of {owner} ({abbreviate(classes)}). "
                "Rename the class, or remove its examples."
            )
        return replace(self, labels=labels, classes=classes)

    @cached_property
    def keys(self) -> NDArray[np.uint64]:
        """`(N,)` numbers that identify the examples by their contents."""
        return self.source.keys(self.rows)

    def fingerprint(self) -> str:
        """Identify the data: its contents, labels, groups and metadata."""
        digest = hashlib.sha256(repr(self.classes).encode())
        groups = [] if self.groups is None else [np.unique(self.groups, return_inverse=True)[1]]
        for values in chain([self.keys, self.labels], groups, self.source.metadata(self.rows)):
            digest.update(values.tobytes())
        return digest.hexdigest()[:16]


def content_key(data: bytes) -> int:
    """Hash bytes to 64 bits."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def sample_rows(rows: Rows, count: int) -> Rows:
    """Return at most `count` of the rows, in order, and the same each time."""
    return np.sort(np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False))


def abbreviate(names: Iterable[str], limit: int = 12) -> str:
    """List the first few names."""
    names = list(names)
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def natural_order(name: str) -> list[Any]:
    """A sort key that puts "class 2" before "class 10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def encode_labels(values: NDArray[Any]) -> tuple[NDArray[np.int64], tuple[str, ...]]:
    """Turn `(N,)` names or whole numbers into class numbers, and the classes' names in natural order."""
    if values.dtype.kind == "f" and (values == values.round()).all():
        values = values.astype(np.int64)
    names, labels = np.unique(np.char.strip(values.astype(str)), return_inverse=True)
    order = sorted(range(len(names)), key=lambda index: natural_order(names[index]))
    return np.argsort(order)[labels], tuple(names[order].tolist())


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
