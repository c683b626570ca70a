"""`nuvit embed` and `nuvit volumes`: particles to latents, and latents to maps."""

from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.analysis.maps import write_numbered
from nuvit_hf.cryoem.reconstruction.embedding import embed_particles, load_reconstruction
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.io.latents import read_latents
from nuvit_hf.io.particles import ParticleFiles

MAX_VOLUMES = 2000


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
