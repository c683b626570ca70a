"""From closed-form maps to the volumes that a model slices."""

import math
from typing import NamedTuple

import torch

from nuvit_hf.cryoem.masks import diameter
from nuvit_hf.models.particle_batch import ParticleBatch
from nuvit_hf.models.particle_slicing import GPU_POINTS, Stencil, even_size, table_rows, to_table
from nuvit_hf.models.particle_volumes import CONTRAST_DEVIATION, FourierVolumes

_CPU_POINTS = 2**16
_VOLUMES_AT_ONCE = 4  # transforming more at once takes several times the memory, and longer
_OVERSAMPLING = 1.7  # of the mask's diameter, which is itself generous


def grid_size_for(mask: torch.Tensor, box_size: int) -> int:
    """Return the side of a Fourier grid on which what lies inside the mask interpolates well."""
    return even_size(box_size * max(1.0, _OVERSAMPLING * diameter(mask)))


class PoseErrors(NamedTuple):
    """The standard deviations of the poses' errors: about each axis, and along each."""

    turn_degrees: float
    shift_angstrom: float


USUAL_ERRORS = PoseErrors(2.0, 1.5)


def derivatives(volume: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return how a `(D, D, D)` map changes per radian about each axis, and per voxel along each: `(3, D, D, D)`."""
    size, device, shapes = len(volume), volume.device, [(-1, 1, 1), (1, -1, 1), (1, 1, -1)]
    frequency = 2j * math.pi * torch.fft.fftfreq(size, device=device)
    offsets = [(torch.arange(size, device=device) - size // 2).view(shape) for shape in shapes]
    slopes = [torch.fft.ifftn(torch.fft.fftn(volume) * frequency.view(shape)).real for shape in shapes]
    turns = [offsets[a] * slopes[b] - offsets[b] * slopes[a] for a, b in ((0, 1), (1, 2), (2, 0))]
    return torch.stack(turns), torch.stack(slopes)


def nuisance_volumes(consensus: torch.Tensor, pixel_size_angstrom: float, errors: PoseErrors) -> torch.Tensor:
    """Return `(7, D, D, D)`: how the consensus changes under a typical error of contrast, of turn and of shift.

    A model that could not explain those errors this way would mistake them for states of the molecule.
    """
    turns, slopes = derivatives(consensus)
    turn, shift = math.radians(errors.turn_degrees), errors.shift_angstrom / pixel_size_angstrom
    return torch.cat([CONTRAST_DEVIATION * consensus[None], turn * turns, shift * slopes])


class VolumeStart(NamedTuple):
    """What `FourierVolumes` starts from, on its own box.

    Attributes:
        fixed: `(7, D, D, D)` from `nuisance_volumes`.
        mask: `(D, D, D)`, around the whole molecule.
        scale: `(D, D, D)` factors on the K volumes' weights; zero where they may not vary.
        weight: `(K, D, D, D)`.
    """

    fixed: torch.Tensor
    mask: torch.Tensor
    scale: torch.Tensor
    weight: torch.Tensor

    def settings(self) -> dict[str, int]:
        """Return the `NUViTConfig` settings that give `FourierVolumes` room for this."""
        return {
            "num_volumes": len(self.weight),
            "num_voxels": int((self.mask > 0).sum()),
            "volume_grid_size": grid_size_for(self.mask, len(self.mask)),
        }

    def fill(self, volumes: FourierVolumes) -> None:
        """Copy the masked voxels into the module."""
        inside = self.mask > 0
        values = {name: getattr(self, name)[..., inside] for name in ("fixed", "scale", "weight")}
        volumes.load_state_dict({"voxels": inside.flatten().nonzero()[:, 0], **values})


class Projector:
    """Slices of fixed `(K, D, D, D)` volumes, as the microscope saw them."""

    def __init__(self, volumes: torch.Tensor, grid_size: int) -> None:
        self.box_size, self.grid_size = volumes.shape[-1], grid_size
        self.table = volumes.new_empty(table_rows(grid_size), 2, len(volumes))
        for start in range(0, len(volumes), _VOLUMES_AT_ONCE):
            some = slice(start, start + _VOLUMES_AT_ONCE)
            self.table[..., some] = to_table(volumes[some], grid_size)

    def __call__(self, batch: ParticleBatch) -> torch.Tensor:
        """Return `(B, P, 2, K)`, to compare with `batch.spectra`."""
        slices = self.table.new_empty(*batch.ctf.shape, *self.table.shape[1:])
        at_once = _CPU_POINTS if slices.is_cpu else GPU_POINTS
        for ring, stencil in Stencil.by_rings(batch.rotations, self.box_size, self.grid_size, at_once):
            part = stencil.scaled(batch.ctf[:, ring]).gather(self.table).view(slices[:, ring].shape)
            part[:, :, 1] *= 1 - 2 * stencil.flipped[..., None].float()
            slices[:, ring] = part
        return slices

    def subtract(self, batch: ParticleBatch) -> ParticleBatch:
        """Return the particles less the first volume."""
        return batch._replace(spectra=batch.spectra - self(batch)[..., 0])
