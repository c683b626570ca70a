"""Check, on a sample, that particles' poses fit their images and a model's frame."""

import numpy as np
import torch

from nuvit_hf.analysis.model_volumes import Projector
from nuvit_hf.analysis.pose_checks import PoseCheck, check_poses, in_another_frame
from nuvit_hf.data.examples import Rows, sample_rows
from nuvit_hf.data.particle_stream import ParticleStream, centring
from nuvit_hf.io import InputError
from nuvit_hf.models.volumes import FourierVolumes

FEWEST_TO_CHECK = 300
POSES_DO_NOT_MATTER = (
    "The poses fit the images no better than random ones. Check that the rows belong to this stack, in this order. "
    "A mixture of species, or a nearly spherical or very faint particle, gives the same result."
)


def check_sample(stream: ParticleStream, rows: Rows, box_size: int) -> PoseCheck | None:
    """Check these rows, if there are enough of them."""
    units, numbers = np.unique(stream.particles.independent_units[rows], return_inverse=True)
    if len(rows) < FEWEST_TO_CHECK or len(units) < 3:
        return None
    batch, factors = stream.batch(rows, box_size), centring(stream.particles, rows, box_size)
    return check_poses(batch, factors, torch.tensor(numbers % 3), box_size)


def require_same_frame(stream: ParticleStream, volumes: FourierVolumes) -> None:
    """Refuse particles whose poses do not fit the model's consensus."""
    batch = stream.batch(sample_rows(np.arange(len(stream.particles)), 500), volumes.box_size)
    if in_another_frame(batch, Projector(volumes.unmask(volumes.fixed[:1]).cpu(), volumes.grid_size)):
        raise InputError(
            f"The poses in {stream.particles.path} do not fit the model's map: they are in another frame, or of "
            "another molecule. Refine the particles against the map that the model's own were refined to."
        )
