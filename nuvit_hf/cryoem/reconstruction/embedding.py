"""Run a reconstruction's encoder over particles, and fit discrete states to them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm.auto import trange

from nuvit_hf.cryoem.pose_checks import require_same_frame
from nuvit_hf.cryoem.reconstruction.band import Band
from nuvit_hf.cryoem.stream import ParticleStream, batch_size
from nuvit_hf.io import InputError, Particles
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction, prototype_posterior
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_images import Calibration
from nuvit_hf.models.particle_maps import StateMaps
from nuvit_hf.models.particle_volumes import SliceFit
from nuvit_hf.train.rows import Arrays, Rows, sample_rows
from nuvit_hf.train.saved_models import load_model
from nuvit_hf.train.stages import Tensors, stage, sweep

_ITERATIONS = 20
_FEWEST_MEMBERS = 20
_PROTOTYPE_VALUES = 2**27  # half a gigabyte

Measure = Callable[[NUViTForReconstruction, ParticleBatch, SliceFit], Tensors]


class Embedding(NamedTuple):
    """The `(N, L)` latents of particles, and `(N,)` measures of their fit, on the host.

    Attributes:
        contrast: Relative to the consensus, when the molecule may vary, and drawn towards 1 by a prior.
        match: The plain least-squares scale of the consensus in the image: near 0 if the molecule is not there.
        residual: The mean square of what no mixture of the model's volumes explains. Noise alone gives 1.
    """

    latents: torch.Tensor
    contrast: torch.Tensor
    match: torch.Tensor
    residual: torch.Tensor


class Reconstruction(NamedTuple):
    """A finished reconstruction: the model, its maps, and what its training particles were like."""

    model: NUViTForReconstruction
    maps: StateMaps
    calibration: Calibration
    field_of_view_angstrom: float


def load_reconstruction(model: str | Path, device: torch.device) -> Reconstruction:
    """Load a run folder, a model's folder or a Hub repository onto a device."""
    network, processor = load_model(model, NUViTForReconstruction, device)
    if network.state_maps is None or (stored := processor.particle_calibration) is None:
        raise InputError(f"{model} is not a finished reconstruction. Give a run folder of nuvit reconstruct.")
    return Reconstruction(network, network.state_maps, Calibration(**stored), stored["field_of_view_angstrom"])


def _embedding(model: NUViTForReconstruction, batch: ParticleBatch, fit: SliceFit) -> Tensors:
    residual = fit.unexplained() / batch.spectra[0].numel()
    return Embedding(model.latents(batch, fit), fit.contrast, fit.consensus_scale(), residual)._asdict()


def _normal_equations(model: NUViTForReconstruction, batch: ParticleBatch, fit: SliceFit) -> Tensors:
    gram, matches = fit.normal_equations()
    return {"latents": model.latents(batch, fit), "gram": gram, "matches": matches}


@torch.no_grad()
def _measure_all(
    model: NUViTForReconstruction,
    measure: Measure,
    read: Callable[[list[Rows]], Iterable[ParticleBatch]],
    rows: Rows,
    folder: Path | None,
) -> Tensors:
    """Fit these rows to the model's volumes, and return what `measure` makes of the fits, on the host."""
    tables = model.volumes.tables()

    def measured(batch: ParticleBatch) -> Arrays:
        parts = [measure(model, part, fit) for part, fit in model.volumes.fit_each(batch, tables)]
        return {name: torch.cat([part[name] for part in parts]).numpy(force=True) for name in parts[0]}

    step = batch_size(model.config.image_size)
    arrays = sweep(lambda chunks: map(measured, read(chunks)), rows, step, "Embedding", folder)
    return {name: torch.tensor(values) for name, values in arrays.items()}


def embed_band(model: NUViTForReconstruction, band: Band, folder: Path) -> Embedding:
    """Embed the particles of a run. The result is kept in `folder`."""
    return Embedding(**_measure_all(model, _embedding, band.batches, np.arange(len(band)), folder))


def embed_particles(saved: Reconstruction, particles: Particles) -> NDArray[np.float32]:
    """Return the `(N, L)` latents of a file's particles."""
    particles.require("poses", "ctf")
    particles.check_stacks()
    model, size = saved.model, saved.model.config.image_size
    stream = ParticleStream.like(particles, saved.calibration, size, model.device).announced()
    require_same_frame(stream, model.volumes)
    return _measure_all(model, _embedding, lambda x: stream.batches(x, size), stream.rows, None)["latents"].numpy()


def add_prototypes(model: NUViTForReconstruction, band: Band, rows: Rows, count: int, folder: Path) -> None:
    """Fit at most `count` prototypes to a sample of these rows. The work is kept in `folder`."""
    rows = sample_rows(rows, _PROTOTYPE_VALUES // max(model.config.num_volumes**2, count, 2**12))
    found = _measure_all(model, _normal_equations, band.batches, rows, folder)

    def compute() -> Tensors:
        return fit_prototypes(**{name: values.to(model.device) for name, values in found.items()}, count=count)

    model.set_prototypes(stage(folder / "prototypes.safetensors", compute, model.device))


def fit_prototypes(latents: torch.Tensor, gram: torch.Tensor, matches: torch.Tensor, count: int) -> Tensors:
    """Return the buffers of at most `count` `Prototypes`, by expectation-maximisation from the encoder's latents.

    A Gaussian prior keeps the latents of unrelated species in one cloud. Moving each particle to the prototypes that
    explain it best separates them.

    Args:
        latents: `(N, L)` from the encoder.
        gram, matches: `(N, K, K)` and `(N, K)`, from `SliceFit.normal_equations`.
    """
    from sklearn.cluster import KMeans  # which takes longer to import than a small `embed` takes to run

    count, size = max(1, min(count, len(latents) // _FEWEST_MEMBERS)), matches.shape[1]
    clusters = KMeans(count, random_state=0).fit_predict(latents.numpy(force=True))
    shares, identity = torch.eye(count)[clusters].to(gram.device), torch.eye(size, device=gram.device)
    for _ in trange(_ITERATIONS, desc="Fitting prototypes", delay=2, leave=False):
        sums = (shares.T @ gram.flatten(1)).view(count, size, size) + identity
        coefficients, prior = torch.linalg.solve(sums, shares.T @ matches), shares.mean(0) + 1e-9
        shares = prototype_posterior(gram, matches, coefficients, prior)
    places = shares.T @ latents / (shares.sum(0)[:, None] + 1e-9)
    return {"coefficients": coefficients, "prior": prior, "places": places}
