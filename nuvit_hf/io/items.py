"""Any file that holds one thing to classify: an image, a scan or k-space."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from nuvit_hf.io.diffraction import PatternOptions
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import IMAGE_SUFFIXES, Picture, read_image
from nuvit_hf.io.kspace import KSpaceOptions, holds_kspace, kspace_files, open_bare_array, open_kspace, usable_options
from nuvit_hf.io.kspace.bare import BareArray
from nuvit_hf.io.kspace.complex_images import are_complex_images, is_plainly_kspace
from nuvit_hf.io.kspace.options import Stated, flag, refuse_unused, stated_options
from nuvit_hf.io.kspace.reading import (
    Reading,
    as_kspace,
    decide_reading,
    describe_reading,
    fastmri_reading,
    stated_reading,
)
from nuvit_hf.io.memory import fitting_in_memory
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.io.scans import holds_scan, read_scan, scan_files
from nuvit_hf.models.mri_data import KSpace, Scan

Item = Picture | Scan | KSpace

_SAMPLE_FILES, _SAMPLE_BYTES = 16, 2**28  # a set's reading is decided from at most so much

logger = logging.getLogger(__name__)


def kind_of_item(path: Path) -> str:
    """Return "kspace", "scan" or, for anything else, "image". A complex `.npy` counts as k-space."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES and suffix != ".npy":
        return "image"
    return "kspace" if holds_kspace(path) else "scan" if path.is_dir() or holds_scan(path) else "image"


def item_files(path: Path, kind: str = "", **options: Unpack[KSpaceOptions]) -> list[Path]:
    """Return the files whose bytes make up an item."""
    kind = kind or kind_of_item(path)
    return kspace_files(path, **options) if kind == "kspace" else scan_files(path) if kind == "scan" else [path]


class Entry(NamedTuple):
    """A file or DICOM folder, the user's options for it, any table and row that list it, and its `kind_of_item`.

    A diffraction pattern has the kind "pattern", and its `frame`'s number if a table names one.
    """

    path: Path
    options: Any
    listed_in: str = ""
    kind: str = ""
    frame: int | None = None

    @property
    def name(self) -> str:
        return f"{self.listed_in}: {self.path}" if self.listed_in else str(self.path)

    @property
    def stated(self) -> Stated:
        return stated_options(self.name, self.options) if self.options else {}

    def with_kind(self) -> "Entry":
        """Look at the file, unless whoever found it has."""
        return self if self.kind else Entry(self.path, self.options, self.listed_in, kind_of_item(self.path))

    @contextmanager
    def naming_its_row(self) -> Iterator[None]:
        """Add the table's row to any complaint."""
        try:
            yield
        except InputError as error:
            if not self.listed_in or str(error).startswith(self.listed_in):
                raise
            raise InputError(f"{self.listed_in}: {error}") from error


def check_options(entries: Iterable[Entry]) -> None:
    """Stop at an option that none of the files that it is given for has a use for."""
    used: set[tuple[str, str]] = set()
    unused: dict[tuple[str, str], Entry] = {}
    for entry in entries:
        stated = entry.stated
        if not (open_ := {(name, "" if name == "trajectory" else text) for name, text in stated.items()} - used):
            continue
        with entry.naming_its_row():
            usable = {"significant_bits"} if entry.kind == "image" else set()
            usable = usable_options(entry.path, stated) if entry.kind == "kspace" else usable
        used |= {option for option in open_ if option[0] in usable}
        unused = dict.fromkeys(sorted(open_), entry) | unused
    for (name, text), entry in unused.items():
        if (name, text) not in used:
            refuse_unused(entry.name, {name: entry.stated[name]})


def open_item(entry: Entry, reading: Reading) -> Item | BareArray:
    """Read an item, except that a bare complex array still needs `finish_item`."""
    if entry.kind != "kspace":
        return read_scan(entry.path) if entry.kind == "scan" else read_image(entry.path)
    if entry.path.suffix.lower() == ".npy" and _is_complex_image(entry.path, entry.stated, reading):
        return BareArray(entry.path, np.asarray(read_image(entry.path)), entry.stated)
    return open_kspace(entry.path, entry.stated, reading)


def finish_item(found: Item | BareArray, reading: Reading) -> Item:
    """Apply a set's reading to what `open_item` returned."""
    if not isinstance(found, BareArray):
        return found
    if not _is_complex_image(found.path, found.stated, reading):
        with fitting_in_memory(found.path):
            return as_kspace(found, reading)
    is_checked = "complex_as" not in (*found.stated, *reading.get("stated", ()))
    if is_checked and is_plainly_kspace(found.stored):
        raise InputError(
            f"{found.path} looks like k-space, but its set or the model is read as complex images. "
            "Pass --complex-as kspace, or insist with --complex-as images."
        )
    return found.stored.squeeze() if found.stored.ndim > 3 else found.stored


def _is_complex_image(path: Path, stated: Stated, reading: Reading) -> bool:
    applies = path.suffix.lower() == ".npy" or "complex_as" in reading.get("stated", ())
    return stated.get("complex_as", reading.get("complex_as") if applies else None) == "images"


def decide_for_set(
    entries: Sequence[Entry], known: Reading, complex_images: bool | None
) -> tuple[Reading, dict[int, BareArray]]:
    """Decide, from a sample, how a set's bare complex arrays are read, and say so.

    Args:
        known: A model's reading. Only what it leaves open is decided.
        complex_images: Whether the model takes complex images. With None there is no model yet.

    Returns:
        The reading, and the arrays that were loaded, by their entries' numbers.
    """
    numbers = [number for number, entry in enumerate(entries) if entry.kind == "kspace"]
    stated = [entries[number].stated for number in numbers]
    reading = known | stated_reading(stated, known)
    if complex_images is False and (wanted := [x for x in entries if x.stated.get("complex_as") == "images"]):
        raise InputError(
            f"{wanted[0].name} is to be read as a complex image, which needs a model with `full_turn: true`. "
            "Train one, or drop --complex-as."
        )
    if numbers and complex_images is not None:
        reading.setdefault("complex_as", "images" if complex_images else "kspace")
    loaded = _load_sample(entries, numbers, reading)
    sample = {number: array for number, array in loaded.items() if array is not None}
    reading |= fastmri_reading([entries[number].stated for number in loaded.keys() - sample.keys()])
    if not sample:
        return reading, sample
    try:
        with fitting_in_memory(next(iter(sample.values())).path):
            return _decide(list(sample.values()), reading, "complex_as" in known), sample
    except InputError as error:
        culprit = next((x for x in sample if str(error).startswith(str(entries[x].path))), next(iter(sample)))
        with entries[culprit].naming_its_row():
            raise


def _load_sample(entries: Sequence[Entry], numbers: list[int], reading: Reading) -> dict[int, BareArray | None]:
    """Load a random few, first one of each format and set of options. A file that describes itself gives None."""
    numbers = np.random.default_rng(0).permutation(numbers).tolist()
    forms = {(entries[x].path.suffix.lower(), *sorted(entries[x].stated)): x for x in reversed(numbers)}
    sample: dict[int, BareArray | None] = {}
    for number in list(dict.fromkeys([*forms.values(), *numbers]))[: max(_SAMPLE_FILES, len(forms))]:
        if (
            number not in forms.values()
            and sum(array.stored.nbytes for array in sample.values() if array) > _SAMPLE_BYTES
        ):
            break
        with (entry := entries[number]).naming_its_row():
            is_plain = entry.path.suffix.lower() == ".npy"
            found = open_item(entry, reading) if is_plain else open_bare_array(entry.path, entry.stated, reading)
        sample[number] = found if isinstance(found, BareArray) else None
    return dict(sorted(sample.items()))


def _decide(arrays: list[BareArray], reading: Reading, is_a_models: bool) -> Reading:
    if "complex_as" not in reading:
        reading = reading | {"complex_as": "images" if are_complex_images(arrays) else "kspace"}
    images = [array for array in arrays if _is_complex_image(array.path, array.stated, reading)]
    if not is_a_models and any(is_plainly_kspace(array.stored) for array in images):
        # A recipe or a model with `full_turn` says that they are images, as the option would.
        reading = reading | stated_reading([{"complex_as": "images"}], reading)
    if images:
        logger.info("Reading complex arrays with --complex-as images")
    if kspace := [array for array in arrays if not _is_complex_image(array.path, array.stated, reading)]:
        reading = decide_reading(kspace, reading)
        logger.info("Reading complex arrays with %s", describe_reading(reading, kspace))
    return reading


class FileSet:
    """Files with the same options that are read alike, even if they come one at a time. See `decide_for_set`."""

    def __init__(self, options: KSpaceOptions, known: Reading, complex_images: bool | None) -> None:
        self.options, self.reading, self.complex_images = options, known, complex_images
        self._entries: dict[Path, Entry] = {}
        self._loaded: dict[Path, BareArray] = {}
        self._has_decided = False

    def decide(self, paths: Sequence[Path]) -> None:
        """Check the options against these files, and complete the reading from them."""
        entries = [Entry(path, self.options).with_kind() for path in paths]
        self._entries = {entry.path: entry for entry in entries}
        if self.options and not entries:
            refuse_unused("Data in memory", self.options, {"significant_bits"})
        check_options(entries)
        if any(entry.kind == "kspace" for entry in entries):
            self.reading, sample = decide_for_set(entries, self.reading, self.complex_images)
            self._loaded, self._has_decided = {array.path: array for array in sample.values()}, bool(sample)

    def read(self, path: Path) -> Item:
        """Read a file. If `decide` was not given the set, its first bare array stands for it."""
        if path not in self._entries and not self._has_decided:
            self.decide([path])
        entry = self._entries.get(path) or Entry(path, self.options).with_kind()
        found = self._loaded.pop(path) if path in self._loaded else open_item(entry, self.reading)
        return finish_item(found, self.reading)


class ItemOptions(KSpaceOptions, PatternOptions, total=False):
    """The options of `io.kspace.read_kspace` and `io.diffraction.read_diffraction`."""


class FileOptions(ParticleFiles, ItemOptions, total=False):
    """Those, and the options of `io.read_particles`."""


def for_model(files: FileOptions, takes_patterns: bool) -> FileOptions:
    """Read files as diffraction patterns if, and only if, a model takes those."""
    if files.get("diffraction") and not takes_patterns:
        raise InputError("This model takes no diffraction patterns. Train one with --diffraction.")
    return files | {"diffraction": takes_patterns}


def separate(files: FileOptions) -> tuple[ParticleFiles, ItemOptions]:
    """Return the options that are given: those for particles, and those for other items."""
    if unknown := set(files) - set(FileOptions.__annotations__):
        raise TypeError(f"{min(unknown)} is not an option. These are: {', '.join(FileOptions.__annotations__)}.")
    parts: Any = [
        {name: value for name, value in files.items() if name in kind.__annotations__ and value is not None}
        for kind in (ParticleFiles, ItemOptions)
    ]
    if not parts[1].get("diffraction"):
        parts[1].pop("diffraction", None)
        if stray := sorted(parts[1].keys() & PatternOptions.__annotations__):
            raise InputError(f"{flag(stray[0])} is for diffraction patterns. Add --diffraction, or drop it.")
    return parts[0], parts[1]
