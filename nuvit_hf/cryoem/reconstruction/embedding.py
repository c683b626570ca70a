"""Run a reconstruction's encoder over particles, and fit discrete states to them."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from tqdm.auto import trange

from nuvit_hf.cryoem.consensus import read_batches
from nuvit_hf.cryoem.pose_checks import require_same_frame
from nuvit_hf.cryoem.stream import Calibration, ParticleStream
from nuvit_hf.io import InputError, Particles
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction, prototype_posterior
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_maps import StateMaps
from nuvit_hf.models.particle_volumes import CONTRAST_DEVIATION
from nuvit_hf.train.saved_models import load_model

_ITERATIONS = 20
_FEWEST_MEMBERS = 20


def fit_prototypes(
    latents: torch.Tensor, gram: torch.Tensor, matches: torch.Tensor, count: int
) -> dict[str, torch.Tensor]:
    """Return the buffers of `Prototypes`, for at most `count` prototypes.

    Args:
        latents: `(N, L)` from the encoder.
        gram, matches: `(N, K, K)` and `(N, K)`, from `SliceFit.normal_equations`.
    """
    count, size = max(1, min(count, len(latents) // _FEWEST_MEMBERS)), matches.shape[1]
    shares = torch.eye(count)[torch.from_numpy(KMeans(count, random_state=0).fit_predict(latents.numpy())).long()]
    for _ in trange(_ITERATIONS, desc="Fitting prototypes", delay=2, leave=False):
        sums = (shares.T @ gram.flatten(1)).view(count, size, size) + torch.eye(size)
        coefficients, prior = torch.linalg.solve(sums, shares.T @ matches), shares.mean(0) + 1e-9
        shares = prototype_posterior(gram, matches, coefficients, prior)
    places = shares.T @ latents / (shares.sum(0)[:, None] + 1e-9)
    return {"coefficients": coefficients.contiguous(), "prior": prior, "places": places}


class Embedding(NamedTuple):
    """The `(N, L)` latents of particles, and `(N,)` measures of their fit.

    Attributes:
        contrast: Relative to the consensus, when the molecule may vary, and drawn towards 1 by a prior.
        match: The plain least-squares scale of the consensus in the image: near 0 if the molecule is not there.
        residual: The mean square of what no mixture of the model's volumes explains. Noise alone gives 1.
    """

    latents: torch.Tensor
    contrast: torch.Tensor
    match: torch.Tensor
    residual: torch.Tensor


@torch.no_grad()
def embed_batches(model: NUViTForReconstruction, batches: Iterable[ParticleBatch]) -> Embedding:
    """Embed particles on the model's box."""
    parts = []
    for batch, fit in model.volumes.fit_all(batches):
        match = 1 + CONTRAST_DEVIATION * fit.gram[:, 0, 1] / fit.gram[:, 1, 1].clamp(min=1e-12)
        residual = (fit.gram[:, 0, 0] - (fit.posterior * fit.gram[:, 0, 1:]).sum(1)) / batch.spectra[0].numel()
        parts.append((model.latents(batch, fit), fit.contrast, match, residual))
    return Embedding(*(torch.cat(values).cpu() for values in zip(*parts, strict=True)))


@torch.no_grad()
def add_prototypes(model: NUViTForReconstruction, batches: Iterable[ParticleBatch], count: int) -> None:
    """Fit at most `count` prototypes to these particles, whose normal equations are all held in memory."""
    parts = [(model.latents(batch, fit), *fit.normal_equations()) for batch, fit in model.volumes.fit_all(batches)]
    latents, gram, matches = (torch.cat(values).cpu() for values in zip(*parts, strict=True))
    model.set_prototypes(fit_prototypes(latents, gram, matches, count))


def load_reconstruction(model: str | Path) -> tuple[NUViTForReconstruction, StateMaps, Calibration]:
    """Load a finished reconstruction: the model, its maps, and what its training particles were like."""
    network, processor = load_model(model, NUViTForReconstruction)
    if network.state_maps is None or processor.particle_calibration is None:
        raise InputError(f"{model} is not a finished reconstruction. Give a run folder of nuvit reconstruct.")
    return network, network.state_maps, Calibration(**processor.particle_calibration)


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
