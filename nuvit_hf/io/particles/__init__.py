"""Choose the reader for a particle file."""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

import numpy as np

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.indices import Indices, read_indices
from nuvit_hf.io.maps import open_mrc
from nuvit_hf.io.particles.cryodrgn import LIST_SUFFIX, STACK_SUFFIXES, is_stack_list, read_bare_stacks, with_pickles
from nuvit_hf.io.particles.cryosparc import is_passthrough, read_cryosparc
from nuvit_hf.io.particles.relion import read_relion
from nuvit_hf.io.particles.table import Particles

PARTICLE_SUFFIXES = (".star", ".cs", *STACK_SUFFIXES)
_GIVE_ONE = f"Give one that ends in {', '.join(PARTICLE_SUFFIXES)}, or a {LIST_SUFFIX} file that lists stacks."
MAX_STAR_BYTES = 16 * 2**30  # about 40 million particles
# In a folder, the first of these groups of patterns that matches anything decides.
FOLDER_PATTERNS = (("particles.star",), ("run_data.star",), ("*.star", "*.cs"), ("*.txt",), ("*.mrcs",), ("*.mrc",))


class ParticleFiles(TypedDict, total=False):
    """The options of `read_particles`."""

    data_dir: str | Path | None
    passthrough: str | Path | None
    poses: str | Path | None
    ctf: str | Path | None


def read_particles(
    path: str | Path,
    *,
    indices: Indices | None = None,
    data_dir: str | Path | None = None,
    poses: str | Path | None = None,
    ctf: str | Path | None = None,
    passthrough: str | Path | None = None,
) -> Particles:
    """Read the metadata of a set of particles. Images are read later, when they are asked for.

    Args:
        path: A RELION `.star`, a cryoSPARC `.cs`, an `.mrcs` or `.mrc` stack, cryoDRGN's `.txt` list of stacks, or a
            folder that holds one of them.
        indices: The rows to keep, in any form that `read_indices` takes. `Particles.rows` then holds them.
        data_dir: Where to look first for the stacks that the file names.
        poses, ctf: cryoDRGN's pickles, which replace the file's own values. For bare stacks they are by default
            `poses.pkl` and `ctf.pkl` beside it.
        passthrough: The passthrough file of a `.cs`. By default, the one beside it that lists the same particles.
    """
    try:
        particles = _read(Path(path).expanduser(), *map(_optional_path, (data_dir, poses, ctf, passthrough)))
    except OSError as error:
        raise InputError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from error
    particles = _with_pixel_size(particles)
    return particles if indices is None else particles.subset(read_indices(indices, len(particles)))


def holds_particles(path: Path) -> bool:
    """Tell a particle file, or a folder with one in it, from images and maps."""
    if path.is_dir():
        return any(file.suffix.lower() in (".star", ".cs", ".mrcs") for file in path.glob("[!.]*"))
    if path.suffix.lower() != ".mrc":
        return path.suffix.lower() in PARTICLE_SUFFIXES or is_stack_list(path)
    with open_mrc(path) as mrc:
        depth, height, width = (int(mrc.header[name]) for name in ("nz", "ny", "nx"))
        claims_a_volume = mrc.header.ispg != 0 and mrc.header.cella.x > 0
    return 1 < depth != height == width and not claims_a_volume  # a cube is a map, whatever its header says


def _optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _read(
    path: Path, data_dir: Path | None, poses: Path | None, ctf: Path | None, passthrough: Path | None
) -> Particles:
    if path.is_dir():
        path = _file_in_folder(path)
    size, suffix = path.stat().st_size, path.suffix.lower()
    if suffix not in PARTICLE_SUFFIXES and not is_stack_list(path):
        raise InputError(f"{path} is not a particle file. {_GIVE_ONE}")
    if data_dir and not data_dir.is_dir():
        raise InputError(f"--data-dir {data_dir} is not a folder. Give the project's folder or that of the stacks.")
    if passthrough and suffix != ".cs":
        raise InputError(f"--passthrough goes with a cryoSPARC .cs file, not with {path}. Leave it out.")
    if suffix == ".cs":
        return with_pickles(read_cryosparc(path, data_dir, passthrough), poses, ctf)
    if suffix != ".star":
        return read_bare_stacks(path, data_dir, poses, ctf)
    if size > MAX_STAR_BYTES:
        raise InputError(
            f"{path} has {size / 2**30:.0f} GiB, past the limit of {MAX_STAR_BYTES / 2**30:.0f} GiB. "
            "Split it with relion_star_handler --split."
        )
    return with_pickles(read_relion(path, data_dir), poses, ctf)


def _with_pixel_size(particles: Particles) -> Particles:
    """Take a missing pixel size from the stacks' headers, and turn any shifts that awaited it into pixels."""
    pixel_size, source = particles.pixel_size, particles.source
    if pixel_size is None:
        with suppress(InputError):  # metadata load without the stacks
            sizes = list(takewhile(bool, map(source.stacks.pixel_size, range(len(source.stacks.names)))))
            pixel_size = np.array(sizes)[particles.stack_ids] if len(sizes) == len(source.stacks.names) else None
    if pixel_size is None or source.shifts_angstrom is None:
        return replace(particles, pixel_size=pixel_size)
    with np.errstate(divide="ignore", invalid="ignore"):  # `require` reports a pixel size of 0
        return replace(particles, pixel_size=pixel_size, shifts=source.shifts_angstrom / pixel_size[:, None])


def _file_in_folder(folder: Path) -> Path:
    files = sorted(path for path in folder.glob("[!.]*") if path.is_file() and not is_passthrough(path))
    files = [path for path in files if path.suffix.lower() != LIST_SUFFIX or is_stack_list(path)]
    for patterns in FOLDER_PATTERNS:
        found = [path for path in files if any(Path(path.name.lower()).match(pattern) for pattern in patterns)]
        if len(found) == 1:
            return found[0]
        if found:
            listed = ", ".join(path.name for path in found[:8]) + (", ..." if len(found) > 8 else "")
            raise InputError(f"{folder} holds {len(found)} particle files ({listed}). Name the one to read.")
    raise InputError(f"{folder} holds no particle file. {_GIVE_ONE}")
