"""Maps from particles with known poses, by weighted insertion of their slices."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from nuvit_hf.metrics.fsc import (
    HALF_MAP_THRESHOLD,
    last_shell_above,
    shell_numbers,
    shell_sums,
    spectra_correlation,
)
from nuvit_hf.models.particle_batch import ParticleBatch, half_disc
from nuvit_hf.models.particle_slicing import GPU_POINTS, Stencil, table_rows, taper

_AXES = (-3, -2, -1)
# How many points a CPU inserts at once. With features, many must share a cell of the grid for sorting them to pay.
_CPU_POINTS, _CPU_POINTS_WITH_FEATURES = 2**15, 2**18
_WORTH_COMPILING = 2**21  # points in a batch. Compiling takes two seconds, which smaller jobs would not win back
_REGULARISATION = 0.01  # of a shell's mean weight: tames voxels that few particles reach


def _zeros(device: torch.device, *shape: int) -> torch.Tensor:
    if device.type == "cpu":  # NumPy asks Linux for huge pages, which scattered writes to a large grid need
        return torch.from_numpy(np.zeros(shape, np.float32))
    return torch.zeros(shape, device=device)


class Backprojection:
    """Accumulates F maps at once: the regression of the particles on F features of each.

    With the single feature 1 that is the ordinary CTF-corrected map. Several features must be uncorrelated with each
    other and with the views, and have a mean square of 1.

    Args:
        grid_size: The side of the Fourier grid, at least `box_size`. Twice the molecule's diameter is accurate.
    """

    def __init__(self, box_size: int, grid_size: int, device: torch.device, num_features: int = 1) -> None:
        self.box_size, self.grid_size = box_size, grid_size
        self.sums = _zeros(device, table_rows(grid_size), 2, num_features)
        self.weights = _zeros(device, table_rows(grid_size))
        self.interpolated_share = 0.0  # of the sums: what `symmetrise` has interpolated a second time

    def add(self, batch: ParticleBatch, features: torch.Tensor | None = None) -> None:
        """Insert particles, with their `(B, F)` features if there are any. Thousands at once are fastest."""
        spectra, ctf, rotations = batch.cropped(self.box_size)
        if not len(ctf):
            return
        if features is None and ctf.is_cpu and ctf.numel() >= _WORTH_COMPILING:
            from nuvit_hf.cryoem.insertion import insert_slices

            points = half_disc(self.box_size, ctf.device).T * (self.grid_size / self.box_size)
            inputs = (values.contiguous().numpy() for values in (spectra, ctf, rotations, points))
            tables = self.sums.view(-1, 2).numpy(), self.weights.numpy()
            insert_slices(*inputs, self.grid_size, *tables)  # type: ignore[call-arg, arg-type]  # numba's stubs
            return
        at_once = GPU_POINTS if not ctf.is_cpu else _CPU_POINTS if features is None else _CPU_POINTS_WITH_FEATURES
        for ring, stencil in Stencil.by_rings(rotations, self.box_size, self.grid_size, at_once):
            values, transfer = stencil.oriented(spectra[:, ring]) * ctf[:, ring, None], ctf[:, ring].square()
            if features is None:
                sums = torch.view_as_complex(self.sums[..., 0])
                stencil.spread((transfer, self.weights), (torch.view_as_complex(values), sums))
            else:
                stencil.spread((transfer, self.weights))
                stencil.spread_products(values, features, self.sums)

    def symmetrise(self, rotations: torch.Tensor) -> None:
        """Add one feature's copies under a point group's `(G, 3, 3)` rotations, of which the first is the identity."""
        if len(rotations) == 1:
            return
        grid, device = self.grid_size, self.sums.device
        table = torch.stack([self.sums[..., 0], torch.nn.functional.pad(self.weights[:, None], (0, 1))], 2)
        plane = table.view(grid, grid, -1, 2, 2)[:, :, 0]
        plane += plane.flip(0, 1).roll((1, 1), (0, 1)) * table.new_tensor([[1], [-1]])
        axis = torch.arange(grid, device=device) - grid // 2
        within = (
            axis[:, None, None] ** 2 + axis[:, None] ** 2 + torch.arange(grid // 2 + 1, device=device) ** 2
        ).flatten()
        for rows in (within < (grid // 2 - 1) ** 2).nonzero()[:, 0].split(_CPU_POINTS if table.is_cpu else GPU_POINTS):
            z, y, x = torch.unravel_index(rows, (grid, grid, grid // 2 + 1))
            points, total = torch.stack([x, y - grid // 2, z - grid // 2]).float(), table.new_zeros(len(rows), 2, 2)
            for rotation in rotations[1:]:
                stencil = Stencil.at((rotation @ points)[:, None], grid)
                copies = stencil.gather(table).view_as(total)
                total += copies * torch.stack([torch.ones_like(x), 1 - 2 * stencil.flipped[0]], 1)[..., None]
            total *= (1 - (x == 0) / 2)[:, None, None]  # `_spectrum` counts that plane twice
            self.sums[rows, :, 0] += total[..., 0]
            self.weights[rows] += total[:, 0, 1]
        self.interpolated_share = float(((rotations - rotations.round()).abs().amax((1, 2)) > 1e-4).float().mean())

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
        return torch.stack(list(self.each_map(range(self.sums.shape[2]), noise_to_signal)))

    def each_map(self, numbers: Iterable[int], noise_to_signal: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        """Yield some of the `maps`, one at a time."""
        size, grid, device = self.box_size, self.grid_size, self.sums.device
        weights, shells = self._spectrum(self.weights), shell_numbers(grid, device)
        voxels, nearest = shell_sums(torch.ones_like(weights), shells), shells.clamp(max=grid // 2 - 1)
        typical = (shell_sums(weights, shells) / voxels).float()
        if noise_to_signal is None:
            weights += (_REGULARISATION * typical).clamp(min=1e-30)[nearest]
        else:
            ratios = noise_to_signal[torch.arange(grid // 2, device=device) * size // grid].clamp(min=_REGULARISATION)
            damped = weights + (ratios * typical).clamp(min=1e-30)[nearest]
            weights = damped * (shell_sums(weights / damped, shells) / voxels).float().clamp(min=1e-3)[nearest]
        inside, dimming = (torch.arange(size, device=device) - size // 2) % grid, taper(size, grid, device)
        dimming *= 1 + self.interpolated_share * (dimming - 1)
        del shells, nearest
        for number in numbers:
            sums = self._spectrum(torch.complex(*self.sums[..., number].unbind(1)))
            partial = torch.fft.ifft(torch.fft.ifft(sums.div_(weights), dim=0)[inside], dim=1)[:, inside]
            yield torch.fft.irfft(partial)[:, :, inside] / dimming


class HalfMaps:
    """Two `Backprojection`s, one for each half of the particles."""

    def __init__(self, box_size: int, grid_size: int, device: torch.device, num_features: int = 1) -> None:
        self.halves = [Backprojection(box_size, grid_size, device, num_features) for _ in range(2)]

    @property
    def totals(self) -> list[torch.Tensor]:
        """All that `add` adds to."""
        return [values for half in self.halves for values in (half.sums, half.weights)]

    def add(self, batch: ParticleBatch, half_set: NDArray[np.integer], features: torch.Tensor | None = None) -> None:
        """Insert each particle into the half, 0 or 1, that `(B,)` `half_set` gives."""

        def insert(number: int) -> None:
            members = np.flatnonzero(half_set == number)
            rows = slice(None) if len(members) == len(half_set) else torch.from_numpy(members).to(batch.ctf.device)
            self.halves[number].add(batch.select(rows), None if features is None else features[rows])

        # The compiled loop uses one core, so the halves get one each.
        with ThreadPoolExecutor(2) as pool:
            is_shared = features is None and batch.ctf.is_cpu and torch.get_num_threads() > 1
            list((pool.map if is_shared else map)(insert, range(2)))

    def symmetrise(self, rotations: torch.Tensor) -> None:
        """Apply `Backprojection.symmetrise` to each half."""
        for half in self.halves:
            half.symmetrise(rotations)

    def maps(self) -> torch.Tensor:
        """Return `(2, F, D, D, D)` maps."""
        return torch.stack([half.maps() for half in self.halves])

    def merged(self) -> Backprojection:
        """Return the backprojection of all the particles. Unlike the mean of two maps, it suits unequal halves.

        The halves are used up, which saves a third of the memory.
        """
        second, both = self.halves.pop(), self.halves.pop()
        both.sums += second.sums
        both.weights += second.weights
        return both


def flatten_outside(volume: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Fade a `(D, D, D)` map, where a soft mask falls to 0, into its mean value there."""
    outside = 1 - mask
    return volume * mask + outside * ((volume * outside).sum() / outside.sum())


def filter_shells(volumes: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Multiply the shells of `(..., D, D, D)` maps by `(..., D // 2)` gains, and clear the corners beyond them."""
    size = volumes.shape[-1]
    shells = shell_numbers(size, volumes.device).clamp(max=size // 2)
    spectra = (
        torch.fft.rfftn(volumes, dim=_AXES) * torch.nn.functional.pad(gains.to(volumes.device), (0, 1))[..., shells]
    )
    return torch.fft.irfftn(spectra, dim=_AXES)


def half_agreement(halves: torch.Tensor) -> torch.Tensor:
    """Return the `(..., D // 2)` correlation of `(2, ..., D, D, D)` half maps, averaged over neighbouring shells."""
    spectra = torch.fft.rfftn(halves, dim=_AXES)
    curves = spectra_correlation(spectra[0], spectra[1], shell_numbers(halves.shape[-1], halves.device))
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
