"""`nuvit embed` and `nuvit volumes`: particles to latents, and latents to maps."""

from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from nuvit_hf.data.particle_stream import Calibration, ParticleStream
from nuvit_hf.io import InputError, Particles, read_particles
from nuvit_hf.io.atomic import atomic_path, refuse_existing
from nuvit_hf.io.latents import read_latents
from nuvit_hf.io.maps import write_map
from nuvit_hf.io.particle_files import ParticleFiles
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction
from nuvit_hf.models.state_maps import StateMaps
from nuvit_hf.workflows.consensus import read_batches
from nuvit_hf.workflows.embedding import embed_batches
from nuvit_hf.workflows.inference import load_model
from nuvit_hf.workflows.pose_checking import require_same_frame

MAX_VOLUMES = 2000


def load_reconstruction(model: str | Path) -> tuple[NUViTForReconstruction, StateMaps, Calibration]:
    """Load a finished reconstruction: the model, its maps, and what its training particles were like."""
    network, processor = load_model(model, NUViTForReconstruction)
    if network.state_maps is None or processor.particle_calibration is None:
        raise InputError(f"{model} is not a finished reconstruction. Give a run folder of nuvit reconstruct.")
    return network, network.state_maps, Calibration(**processor.particle_calibration)


def embed(
    model: str | Path, particles: str | Path, out: str | Path | None = None, **files: Unpack[ParticleFiles]
) -> NDArray[np.float32]:
    """Return the `(N, L)` latents of particles, seen in training or not, and save them to the `.npy` file `out`.

    Their poses must be in the frame of the particles that the model was trained on.
    """
    if out is not None:
        refuse_existing(Path(out))
    found = read_particles(particles, **files)
    network, _, calibration = load_reconstruction(model)
    latents = embed_particles(network, calibration, found)
    if out is not None:
        with atomic_path(Path(out)) as path, path.open("wb") as file:
            np.save(file, latents)
    return latents


def embed_particles(
    network: NUViTForReconstruction, calibration: Calibration, particles: Particles
) -> NDArray[np.float32]:
    """Return the `(N, L)` latents of particles that have been read."""
    particles.require("poses", "ctf")
    particles.check_stacks()
    size = network.config.image_size
    stream = ParticleStream.like(particles, calibration, size)
    require_same_frame(stream, network.volumes)
    batches = read_batches(stream, np.arange(len(particles)), size, "Embedding")
    return embed_batches(network, (batch for _, batch in batches)).latents.numpy()


def volumes(model: str | Path, z: str | Path | NDArray[np.floating], out: str | Path) -> list[Path]:
    """Write a map for each row of `z`, a file or an array, into the new folder `out`. Names sort in row order."""
    refuse_existing(Path(out))
    network, maps, calibration = load_reconstruction(model)
    latents = read_latents(z, maps.axes.shape[1])
    if len(latents) > MAX_VOLUMES:
        raise InputError(
            f"--z holds {len(latents):,} latents, over the limit of {MAX_VOLUMES:,} maps. A run's z.npy has a row for "
            "every particle: save the few that you want, such as np.load('z.npy')[:10]."
        )
    pixel_size = (calibration.field_of_view_angstrom or np.nan) / len(maps.consensus_support)
    densities = (network.decode_volumes(torch.tensor(latent[None]))[0] for latent in latents)
    return write_numbered(densities, range(len(latents)), Path(out), "volume", pixel_size)


def write_numbered(
    densities: Iterable[torch.Tensor], numbers: range, out: Path, stem: str, pixel_size: float
) -> list[Path]:
    """Write `(D, D, D)` maps into the new folder `out`, under names that sort in their order."""
    names = [f"{stem}_{number:0{max(3, len(str(numbers[-1])))}d}.mrc" for number in numbers]
    with atomic_path(out) as folder:
        progress = tqdm(names, desc="Writing maps", unit="", delay=2, leave=False)
        for name, density in zip(progress, densities, strict=True):
            write_map(folder / name, density.cpu().numpy(), pixel_size)
    return [out / name for name in names]
