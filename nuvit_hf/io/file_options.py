"""What particle files and k-space files may not say themselves, as one set of options."""

from typing import Any

from nuvit_hf.io.kspace import KSpaceOptions
from nuvit_hf.io.particle_files import ParticleFiles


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
