"""Any file that holds one thing to classify: an image, a scan or k-space."""

from pathlib import Path
from typing import Any, Unpack

from nuvit_hf.io.images import IMAGE_SUFFIXES, Picture, read_image
from nuvit_hf.io.kspace import KSpaceOptions, holds_kspace, kspace_files, read_kspace
from nuvit_hf.io.particles import ParticleFiles
from nuvit_hf.io.scans import holds_scan, read_scan, scan_files
from nuvit_hf.models.mri_data import KSpace, Scan


def kind_of_item(path: Path) -> str:
    """Return "kspace", "scan" or, for anything else, "image". A complex `.npy` counts as k-space."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES and suffix != ".npy":
        return "image"
    return "kspace" if holds_kspace(path) else "scan" if path.is_dir() or holds_scan(path) else "image"


def read_item(path: Path, complex_images: bool = False, **options: Unpack[KSpaceOptions]) -> Picture | Scan | KSpace:
    """Read a file or DICOM folder as what it holds. With `complex_images`, a complex `.npy` is an image."""
    kind = "image" if complex_images and path.suffix.lower() == ".npy" else kind_of_item(path)
    return read_kspace(path, **options) if kind == "kspace" else read_scan(path) if kind == "scan" else read_image(path)


def item_files(path: Path, **options: Unpack[KSpaceOptions]) -> list[Path]:
    """Return the files whose bytes make up an item."""
    kind = kind_of_item(path)
    return kspace_files(path, **options) if kind == "kspace" else scan_files(path) if kind == "scan" else [path]


class FileOptions(ParticleFiles, KSpaceOptions, total=False):
    """The options of `io.read_particles` and `io.kspace.read_kspace`."""


def separate(files: FileOptions) -> tuple[ParticleFiles, KSpaceOptions]:
    """Return the options that are given, for each of the two readers."""
    if unknown := set(files) - set(FileOptions.__annotations__):
        raise TypeError(f"{min(unknown)} is not an option. These are: {', '.join(FileOptions.__annotations__)}.")
    parts: Any = [
        {name: value for name, value in files.items() if name in kind.__annotations__ and value is not None}
        for kind in (ParticleFiles, KSpaceOptions)
    ]
    return parts[0], parts[1]
