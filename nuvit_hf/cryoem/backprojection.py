"""Maps from particles with known poses, by weighted insertion of their slices."""

from copy import copy

import numpy as np
import torch

from nuvit_hf.metrics.fsc import HALF_MAP_THRESHOLD, last_shell_above, shell_radii, shell_sums, spectra_correlation
from nuvit_hf.models.particle_batch import CPU, ParticleBatch, half_disc
from nuvit_hf.models.particle_slicing import Stencil, table_rows, taper

_AXES = (-3, -2, -1)
_CACHED_POINTS = 2**16
_REGULARISATION = 0.01  # of a shell's mean weight: tames voxels that few particles reach


class Backprojection:
    """Accumulates F maps at once: the regression of the particles on F features of each.

    With the single feature 1 that is the ordinary CTF-corrected map. Several features must be uncorrelated with each
    other and with the views, and have a mean square of 1.

    Args:
        grid_size: The side of the Fourier grid, at least `box_size`. Twice the molecule's diameter is accurate.
    """

    def __init__(self, box_size: int, grid_size: int, num_features: int = 1) -> None:
        self.box_size, self.grid_size = box_size, grid_size
        # NumPy asks Linux for huge pages, which scattered writes to a large grid need.
        self.sums = torch.from_numpy(np.zeros((table_rows(grid_size), 2, num_features), np.float32))
        self.weights = torch.from_numpy(np.zeros(table_rows(grid_size), np.float32))

    def add(self, batch: ParticleBatch, features: torch.Tensor | None = None) -> None:
        """Insert particles, with their `(B, F)` features if there are any."""
        spectra, ctf, rotations = batch.cropped(self.box_size)
        if not len(ctf):
            return
        points = half_disc(self.box_size, CPU)
        if features is not None:
            stencil = Stencil.of(rotations, points, self.box_size, self.grid_size).scaled(ctf)
            stencil.spread((ctf, self.weights))
            stencil.spread_products(stencil.oriented(spectra), features, self.sums)
            return
        # The points are sorted by radius, so a run of them in every image falls in one shell, which fits the cache.
        step, sums = max(1, _CACHED_POINTS // len(ctf)), torch.view_as_complex(self.sums[..., 0])
        for ring, values, gains in zip(points.split(step), spectra.split(step, 1), ctf.split(step, 1), strict=True):
            stencil = Stencil.of(rotations, ring, self.box_size, self.grid_size)
            weighted = torch.view_as_complex(stencil.oriented(values)) * gains
            stencil.spread((gains.square(), self.weights), (weighted, sums))

    def _spectrum(self, values: torch.Tensor) -> torch.Tensor:
        """Bring a column to the layout of `rfftn`, adding the opposite half plane's share to the plane x = 0."""
        spectrum = torch.fft.ifftshift(values.view(self.grid_size, self.grid_size, -1), (0, 1))
        spectrum[:, :, 0] += spectrum[:, :, 0].flip(0, 1).roll((1, 1), (0, 1)).conj()
        return spectrum

    def maps(self, noise_to_signal: torch.Tensor | None = None) -> torch.Tensor:
        """Return the `(F, D, D, D)` maps, indexed [z, y, x] and centred on voxel D // 2.

        Args:
            noise_to_signal: `(D // 2,)` power ratios for a voxel of its shell's mean weight. Voxels then get Wiener's
                gains, scaled to a mean of 1 in each shell: the well-measured ones count more, and nothing is blurred.
        """
        size, grid, count = self.box_size, self.grid_size, self.sums.shape[2]
        weights, shells = self._spectrum(self.weights), shell_radii(grid).round().long()
        voxels, nearest = shell_sums(torch.ones_like(weights), shells), shells.clamp(max=grid // 2 - 1)
        typical = (shell_sums(weights, shells) / voxels).float()
        if noise_to_signal is None:
            weights += (_REGULARISATION * typical).clamp(min=1e-30)[nearest]
        else:
            ratios = noise_to_signal[torch.arange(grid // 2) * size // grid].clamp(min=_REGULARISATION)
            damped = weights + (ratios * typical).clamp(min=1e-30)[nearest]
            weights = damped * (shell_sums(weights / damped, shells) / voxels).float().clamp(min=1e-3)[nearest]
        inside, dimming = (torch.arange(size) - size // 2) % grid, taper(size, grid)
        maps = torch.empty(count, size, size, size)
        for number in range(count):
            sums = self._spectrum(torch.complex(*self.sums[..., number].unbind(1)))
            maps[number] = torch.fft.irfftn(sums.div_(weights))[inside][:, inside][:, :, inside] / dimming
        return maps


class HalfMaps:
    """Two `Backprojection`s, one for each half of the particles."""

    def __init__(self, box_size: int, grid_size: int, num_features: int = 1) -> None:
        self.halves = [Backprojection(box_size, grid_size, num_features) for _ in range(2)]

    def add(self, batch: ParticleBatch, half_set: torch.Tensor, features: torch.Tensor | None = None) -> None:
        """Insert each particle into the half, 0 or 1, that `(B,)` `half_set` gives."""
        for number, half in enumerate(self.halves):
            rows = half_set == number
            half.add(batch.select(rows), None if features is None else features[rows])

    def maps(self) -> torch.Tensor:
        """Return `(2, F, D, D, D)` maps."""
        return torch.stack([half.maps() for half in self.halves])

    def merged(self) -> Backprojection:
        """Return the backprojection of all the particles. Unlike the mean of two maps, it suits unequal halves."""
        first, second = self.halves
        both = copy(first)
        both.sums, both.weights = first.sums + second.sums, first.weights + second.weights
        return both


def flatten_outside(volume: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Fade a `(D, D, D)` map, where a soft mask falls to 0, into its mean value there."""
    outside = 1 - mask
    return volume * mask + outside * ((volume * outside).sum() / outside.sum())


def filter_shells(volumes: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Multiply the shells of `(..., D, D, D)` maps by `(..., D // 2)` gains, and clear the corners beyond them."""
    size = volumes.shape[-1]
    shells = shell_radii(size).round().long().clamp(max=size // 2)
    spectra = torch.fft.rfftn(volumes, dim=_AXES) * torch.nn.functional.pad(gains, (0, 1))[..., shells]
    return torch.fft.irfftn(spectra, dim=_AXES)


def half_agreement(halves: torch.Tensor) -> torch.Tensor:
    """Return the `(..., D // 2)` correlation of `(2, ..., D, D, D)` half maps, averaged over neighbouring shells."""
    spectra = torch.fft.rfftn(halves, dim=_AXES)
    curves = spectra_correlation(spectra[0], spectra[1], shell_radii(halves.shape[-1]).round().long())
    curves[..., 0] = curves[..., 1]
    rows = curves.reshape(-1, 1, curves.shape[-1])
    return torch.avg_pool1d(rows, 3, 1, 1, count_include_pad=False).reshape(curves.shape).clamp(0, 1)


def wiener_gains(halves: torch.Tensor) -> torch.Tensor:
    """Return the `(D // 2,)` share of signal in each shell of the mean of `(2, D, D, D)` half maps."""
    agreement = half_agreement(halves)
    return 2 * agreement / (1 + agreement)


def fsc_gains(curve: torch.Tensor) -> torch.Tensor:
    """Return Rosenthal and Henderson's weights √(2 FSC / (1 + FSC)), faded out over two shells past the resolution."""
    fade = 1 - (torch.arange(len(curve)) - last_shell_above(curve, HALF_MAP_THRESHOLD)) / 2
    agreement = curve.clamp(0, 1)
    return (2 * agreement / (1 + agreement)).sqrt() * fade.clamp(0, 1)


def denoise(halves: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Merge `(2, F, D, D, D)` half maps into `(F, D, D, D)`, masked and Wiener-filtered by their agreement."""
    merged = torch.empty_like(halves[0])
    for number in range(len(merged)):
        pair = halves[:, number] * mask
        merged[number] = filter_shells(pair.mean(0), wiener_gains(pair)) * mask
    return merged
