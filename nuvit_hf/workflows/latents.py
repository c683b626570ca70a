"""`nuvit volumes`: latents to maps."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.cryoem.analysis.maps import write_numbered
from nuvit_hf.cryoem.reconstruction.embedding import load_reconstruction
from nuvit_hf.io import InputError
from nuvit_hf.io.files import refuse_existing
from nuvit_hf.io.latents import read_latents
from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import choose_device, enough_memory
from nuvit_hf.train.resources import Needs

MAX_VOLUMES = 2000


@enough_memory("Close other programs that use it.")
def volumes(
    model: str | Path, z: str | Path | NDArray[np.floating], out: str | Path, *, device: Device | None = None
) -> list[Path]:
    """Write a map for each row of `z`, a file or an array, into the new folder `out`. Names sort in row order."""
    device = choose_device(device)
    refuse_existing(Path(out))
    network, maps, _, width = load_reconstruction(model, device)
    latents = read_latents(z, maps.axes.shape[1])
    if len(latents) > MAX_VOLUMES:
        raise InputError(
            f"--z holds {len(latents):,} latents, over the limit of {MAX_VOLUMES:,} maps. A run's z.npy has a row for "
            "every particle: save the few that you want, such as np.load('z.npy')[:10]."
        )
    size = len(maps.consensus_support)
    needs = Needs(memory=0.6 + 25e-9 * size**3, disk=4e-9 * len(latents) * size**3)
    needs.require(Path(out), device, "Give fewer latents, or use a larger machine.")
    densities = (network.decode_volumes(torch.tensor(latent[None]))[0] for latent in latents)
    return write_numbered(densities, range(len(latents)), Path(out), "volume", width / size)
