"""A reconstruction's maps in the hand, sharpness and box that the user asks for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from nuvit_hf.cryoem.sharpening import apply_b_factor, flip_hand
from nuvit_hf.io.files import atomic_path
from nuvit_hf.io.maps import write_map
from nuvit_hf.models.particle_maps import StateMaps, kernel_weights
from nuvit_hf.models.transform import crop_volume, fourier_resize
from nuvit_hf.train.resources import release_freed_memory

_PREVIEW_VOXELS, _PREVIEW_BOX = 4e6, 64


class Preview(NamedTuple):
    """Every state's map, small: `basis[0]` plus the rest weighted by `kernel_weights(latent, anchors, width) @ mixing`.

    `basis` is `(1 + J, d, d, d)`, trimmed to the mask. Its `pixel_size` and the place of its first voxel are in Å.
    """

    basis: torch.Tensor
    anchors: torch.Tensor
    width: torch.Tensor
    mixing: torch.Tensor
    pixel_size: float
    origin: float


@dataclass(frozen=True)
class StyledMaps:
    """Makes `(box_size,) * 3` maps that all share the density scale of `maps`. `b_factor` is in Å²."""

    maps: StateMaps
    field_of_view_angstrom: float
    box_size: int
    flip: bool = False
    b_factor: float = 0.0

    @property
    def pixel_size(self) -> float:
        """In Å."""
        return self.field_of_view_angstrom / self.box_size

    def place(self, volume: torch.Tensor) -> torch.Tensor:
        """Give a map or mask the box, the hand and the device."""
        volume = fourier_resize(volume.to(self.maps.anchors.device), self.box_size, 3)
        return flip_hand(volume) if self.flip else volume

    def consensus(self) -> torch.Tensor:
        """Return the map of the mean state."""
        return self._styled(self.maps.consensus_map())

    def state(self, latent: torch.Tensor) -> torch.Tensor:
        """Return the map of an `(L,)` latent."""
        return self._styled(self.maps(latent[None].to(self.maps.anchors))[0])

    def variance(self, latents: torch.Tensor) -> torch.Tensor:
        """Return each voxel's variance over the maps of `(N, L)` latents."""
        weights = kernel_weights(latents.to(self.maps.anchors), self.maps.anchors, self.maps.width) @ self.maps.mixing
        variances, axes = torch.linalg.eigh(torch.atleast_2d(weights.T.cov()).cpu())
        changes = self._changes((axes * variances.clamp(min=0).sqrt()).T)
        return sum((change.square() for change in changes), weights.new_zeros((self.box_size,) * 3))

    def preview(self) -> Preview:
        """Return the maps in a form that fits in a web page."""
        support, count = self.maps.consensus_support, len(self.maps.changes)
        reach = (support.nonzero() / len(support) - 0.5).abs().max()
        margin = max(0, int((0.5 - reach) * self.box_size) - 1)
        inside = (slice(margin, self.box_size - margin),) * 3
        size = min(self.box_size - 2 * margin, _PREVIEW_BOX, int((_PREVIEW_VOXELS / (1 + count)) ** (1 / 3)) // 2 * 2)
        basis = torch.empty(1 + count, size, size, size)
        for number, volume in enumerate(chain([self.consensus()], self._changes(torch.eye(count)))):
            basis[number] = fourier_resize(volume[inside], size, 3)
        anchors, width, mixing = (x.cpu() for x in (self.maps.anchors, self.maps.width, self.maps.mixing))
        pixel_size = self.pixel_size * (self.box_size - 2 * margin) / size
        return Preview(basis, anchors, width, mixing, pixel_size, margin * self.pixel_size)

    def _styled(self, volume: torch.Tensor) -> torch.Tensor:
        return apply_b_factor(self.place(volume), self.b_factor, self.pixel_size)

    def _changes(self, weights: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield what each row of `(n, J)` weights adds to the consensus."""
        inside, support = self.maps.change_support, self.maps.consensus_support
        for row in weights.to(inside.device):
            change = row.new_zeros(inside.shape).masked_scatter(inside, row @ self.maps.changes)
            yield self._styled(crop_volume(change, len(support)) * support)


def write_numbered(
    densities: Iterable[torch.Tensor], numbers: range, out: Path, stem: str, pixel_size: float
) -> list[Path]:
    """Write `(D, D, D)` maps into the new folder `out`, under names that sort in their order."""
    names = [f"{stem}_{number:0{max(3, len(str(numbers[-1])))}d}.mrc" for number in numbers]
    with atomic_path(out) as folder:
        progress = tqdm(names, desc="Writing maps", unit="", delay=2, leave=False)
        for name, density in zip(progress, densities, strict=True):
            write_map(folder / name, density.cpu().numpy(), pixel_size)
            release_freed_memory()
    return [out / name for name in names]
