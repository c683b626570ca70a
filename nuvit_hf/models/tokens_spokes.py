"""Tokens that turn with the image: token t is one fixed function of the polar spectrum, rolled by t steps.

A turn of the image by a token's angle then only passes each token's values on to the next. Attention sees nothing but
differences of angle, so what is pooled from the tokens does not change.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn.functional import gelu

from .cache import cached_tables
from .devices import full_precision
from .grids import Grid
from .packet_stems import NormalisedSum
from .polar import resampled, times_phase
from .tokens_images import GridTokenizer

if TYPE_CHECKING:
    from .configuration_nuvit import NUViTConfig

_AMPLITUDE_FLOOR = 0.01  # in standard deviations of the pixels
_PEAK_WIDTHS = (16, 32)
_PEAK_SHELLS, _INNERMOST = 32, 0.12  # the peak stem's shells, from this fraction of the grid's reach to its edge
_CENTRE_RINGS, _CENTRE_REACH = 8, 1 / 6  # the centre is sought on rings out to this fraction of the image's side
_OBJECT_RADIUS = 0.3  # of the side: where the rings' weights start to fall, before training
_CENTRE_BLUR = 1 / 19  # of the side: the standard deviation of the blur that the search starts with


def _table(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@cached_tables
def log_shells(grid: Grid, count: int, innermost: float, device: torch.device) -> torch.Tensor:
    """Return the `(count, shells)` weights that average a grid's shells into ones with a constant ratio of radii."""
    radii = np.geomspace(innermost * grid.num_shells, grid.num_shells, count + 1)
    middles, widths = np.sqrt(radii[1:] * radii[:-1]), np.maximum(np.diff(radii), 1)
    distances = np.abs(np.clip(middles, 0.5, grid.num_shells - 0.5)[:, None] - np.arange(grid.num_shells) - 0.5)
    weights = np.maximum(1 - distances / widths[:, None], 0)
    return _table(weights / weights.sum(1, keepdims=True), device)


class PeakStem(nn.Module):
    """For lattices and textures: small convolutions of the amplitudes, which ignore where things are.

    They wrap round the angles, on shells whose radii grow by a constant ratio, where a change of scale is a shift too.
    They see the square of each amplitude over its shell's mean, in which peaks stand out, and that mean's logarithm.
    """

    def __init__(self, config: NUViTConfig, step: int, shells: int = _PEAK_SHELLS) -> None:
        """`step` is the number of the grid's angles from one token to the next."""
        super().__init__()
        first, second = _PEAK_WIDTHS
        stride = 1 if step % 2 else 2
        self.step, self.shells = step // stride, shells
        self.first, self.second = (
            NormalisedSum([nn.Conv2d(before, after, 3, steps, (0, 1), bias=False)], config.norm_group_size)
            for before, after, steps in ((2 * config.num_channels, first, (stride, 2)), (first, second, (1, 2)))
        )
        self.projection = nn.Linear(second * shells // 4 * (self.step + 1), config.hidden_size)

    def features(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Return what the convolutions see, `(B, 2C, self.shells, angles)`."""
        real, imaginary = spectra.unbind(-1)
        amplitudes = torch.addcmul(real.square(), imaginary, imaginary).add(_AMPLITUDE_FLOOR**2).sqrt()
        amplitudes = log_shells(grid, self.shells, _INNERMOST, spectra.device) @ amplitudes
        means = amplitudes.mean(3, keepdim=True)
        return torch.cat([(amplitudes / means).square() - 1, (means.log() / 4).expand_as(amplitudes)], 1)

    def forward(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Map `(B, C, shells, angles, 2)` spectra to `(B, angles / step, hidden)` tokens."""
        with full_precision(spectra):
            values = self.features(spectra, grid)
        values = values.to(self.projection.weight.dtype).permute(0, 3, 2, 1)  # channels last, which convolves fastest
        for layer in (self.first, self.second):
            wrapped = torch.cat([values[:, -1:], values, values[:, :1]], 1)
            values = layer(wrapped.contiguous().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        blocks = values.flatten(2).unflatten(1, (-1, self.step))
        return self.projection(torch.cat([blocks.flatten(2), blocks[:, :, 0].roll(-1, 1)], 2))


@cached_tables
def _centre_tables(grid: Grid, directions: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return the `(P, 2)` frequencies, `(N, 2)` candidate centres in pixels, the `(2P, N)` inverse transform at those,
    and the `(shells,)` blur and `(rings, 1)` log prior that the search starts with."""
    points, size = grid.points(), grid.image_size
    rings = (np.arange(_CENTRE_RINGS)[:, None] + 0.5) / _CENTRE_RINGS
    angles = np.arange(directions) * 2 * math.pi / directions
    centres = (rings[..., None] * np.stack([np.sin(angles), np.cos(angles)], -1)).reshape(-1, 2) * _CENTRE_REACH * size
    phase = points.reshape(-1, 2) @ centres.T
    inverse = np.stack([np.cos(phase), -np.sin(phase)], 1).reshape(-1, len(centres)) / grid.num_angles
    radii = np.linalg.norm(points[:, 0], axis=1)
    blur = radii * np.exp(-((radii * _CENTRE_BLUR * size) ** 2) / 2)
    tables = (points.reshape(-1, 2), centres, inverse, blur / np.linalg.norm(blur), np.log(rings) - (rings / 0.75) ** 4)
    return tuple(_table(values, device) for values in tables)


class Centring(nn.Module):
    """Moves a bright object to the origin: to the soft arg-max of the image under a learned, round filter."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.directions = math.lcm(config.num_spokes, 16)
        self.filter = nn.Parameter(torch.empty(config.num_shells))
        self.prior = nn.Parameter(torch.empty(_CENTRE_RINGS, 1))
        self.sharpness = nn.Parameter(torch.empty(()))

    def centres(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Return the `(B, 2)` centres (y, x) of `(B, C, shells, angles, 2)` spectra, in pixels from the middle."""
        _, candidates, inverse, blur, prior = _centre_tables(grid, self.directions, spectra.device)
        weights = (blur + self.filter.float() / 5) * self.sharpness.float().exp()
        heights = (spectra.mean(1) * weights[:, None, None]).flatten(1) @ inverse
        logits = heights.unflatten(1, (_CENTRE_RINGS, -1)) + prior + self.prior.float()
        return logits.flatten(1).softmax(1) @ candidates

    def forward(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        phase = self.centres(spectra, grid) @ _centre_tables(grid, self.directions, spectra.device)[0].T
        return times_phase(spectra, phase.unflatten(1, (1, grid.num_shells, -1)))


def _ring_count(grid: Grid) -> int:
    """Return how many rings the image's disc holds, at the spacing that the grid's reach resolves."""
    return math.ceil(grid.image_size * grid.max_frequency / 2)


@cached_tables
def _harmonic_tables(grid: Grid, count: int, tokens: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Return the tables between a spectrum and the H = 2 · count - 1 lowest cosines and sines round the image's rings.

    Returns:
        The `(whole turn, H)` waves; each one's `(H, rings, shells)` Hankel transform, scaled so that white noise stays
        white; the `(H, tokens · H)` rotations of the harmonics to each token's angle; and a `(rings, 1)` window.
    """
    orders, angles = np.r_[0:count, 1:count], round(grid.num_angles * 2 * math.pi / grid.span)

    def waves(start: float) -> np.ndarray:
        phase = (
            2 * math.pi * np.outer(np.arange(angles) / angles - start, orders)
            - (np.arange(len(orders)) >= count) * math.pi / 2
        )
        return np.cos(phase) * np.sqrt(np.where(orders, 2, 1) / angles)

    rotations = np.concatenate([waves(0).T @ waves(token / tokens) for token in range(tokens)], 1)
    radii = (np.arange(_ring_count(grid)) + 0.5) / _ring_count(grid) / 2
    frequencies = np.linalg.norm(grid.points()[:, 0], axis=1)
    steps = np.linspace(0, math.pi, 2 * grid.image_size + count, endpoint=False)
    steps += steps[1] / 2
    arguments = np.outer(radii * grid.image_size, frequencies)[..., None] * np.sin(steps)
    bessel = np.cos(arguments) @ np.cos(np.outer(steps, orders)) + np.sin(arguments) @ np.sin(np.outer(steps, orders))
    hankel = np.moveaxis(bessel / len(steps), 2, 0) * frequencies * np.sqrt(radii)[:, None]
    hankel /= np.linalg.norm(hankel[0], axis=1).mean() * math.sqrt(angles / 32)
    window = np.exp(-((radii[:, None] / _OBJECT_RADIUS) ** 4))
    return tuple(_table(values, device) for values in (waves(0), hankel, rotations, window))


class ObjectStem(nn.Module):
    """For one compact object: a bank of templates, each tried at every token's angle.

    They see the lowest angular harmonics on rings about the centre. Each ring has a learned weight, so that the noise
    outside the object drops out.
    """

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.harmonics, self.tokens, rings = config.num_harmonics, config.num_spokes, _ring_count(config.grid)
        self.centring = Centring(config) if config.find_centre else None
        self.log_weights = nn.Parameter(torch.empty(rings, 1))
        rows = config.num_channels * rings * (2 if config.full_turn else 1)
        self.templates = nn.Linear(rows * (2 * config.num_harmonics - 1), config.stem_size)
        self.projection = nn.Linear(config.stem_size, config.hidden_size)

    def forward(self, spectra: torch.Tensor, grid: Grid) -> torch.Tensor:
        """Map `(B, C, shells, angles, 2)` spectra to `(B, num_spokes, hidden)` tokens."""
        waves, hankel, rotations, window = _harmonic_tables(grid, self.harmonics, self.tokens, spectra.device)
        with full_precision(spectra):
            real, imaginary = (self.centring(spectra, grid) if self.centring else spectra).unbind(-1)
            # The Hartley transform, real plus imaginary part, holds all of a real image in one number a frequency.
            circles = (
                torch.cat([real, imaginary], 1)
                if grid.full_turn
                else torch.cat([real + imaginary, real - imaginary], 3)
            )
            on_rings = torch.einsum(
                "bcsh,hrs->bcrh", circles @ waves, hankel * (window * self.log_weights.float().exp())
            )
        rolled = (on_rings.flatten(1, 2) @ rotations).unflatten(2, (self.tokens, -1)).transpose(1, 2).flatten(2)
        return self.projection(gelu(self.templates(rolled.to(self.templates.weight.dtype))))


class TokenLayer(nn.Module):
    """A pre-norm residual layer that works on each token alone."""

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__()
        self.layernorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.widen = nn.Linear(config.hidden_size, config.intermediate_size)
        self.narrow = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens + self.narrow(gelu(self.widen(self.layernorm(tokens))))


@cached_tables
def ring(count: int, span: float, device: torch.device) -> torch.Tensor:
    angles = np.arange(count) * span / count - math.pi / 2
    return _table(np.stack([np.sin(angles), np.cos(angles)], -1), device)


class SpokeTokens(GridTokenizer):
    """`num_spokes` tokens at equal steps of angle, from a `PeakStem`, an `ObjectStem` or the sum of both.

    They go round the whole turn, except that a real image's amplitudes repeat after half of it. So the tokens of peaks
    alone share that half.
    """

    settings = (
        *(name for name in GridTokenizer.settings if name not in ("patch_size", "grid_kind")),
        *("spoke_stem", "num_spokes", "num_harmonics", "find_centre", "diffraction", "fixed_direction"),
        *("stem_size", "num_token_layers", "norm_group_size"),
    )
    turns_with_image = True
    peak_stem: ClassVar[type[PeakStem]] = PeakStem

    def __init__(self, config: NUViTConfig) -> None:
        super().__init__(config)
        self.span = self._span(config)
        self.peaks = None if config.spoke_stem == "object" else self.peak_stem(config, round(self._step(config)))
        self.object = None if config.spoke_stem == "peaks" else ObjectStem(config)
        self.layers = nn.Sequential(*(TokenLayer(config) for _ in range(config.num_token_layers)))

    @staticmethod
    def _span(config: NUViTConfig) -> float:
        return config.grid.span if config.spoke_stem == "peaks" else 2 * math.pi

    @classmethod
    def _step(cls, config: NUViTConfig) -> float:
        """Return the number of the grid's angles from one token to the next."""
        return config.num_angles * round(cls._span(config) / config.grid.span) / config.num_spokes

    @classmethod
    def check(cls, config: NUViTConfig) -> None:
        if config.grid_kind != "polar":
            raise ValueError("Spoke tokens need grid_kind polar, on which a turn is a roll.")
        if config.num_spokes % 4 or cls._step(config) % 1:
            raise ValueError(
                f"num_spokes is {config.num_spokes} and num_angles is {config.num_angles}, but num_spokes must be a "
                "multiple of 4, and num_angles a multiple of num_spokes. Change one of them."
            )
        if config.hidden_size // config.num_attention_heads % 2:
            raise ValueError(
                "Spoke tokens need an even width for each head. Change hidden_size or num_attention_heads."
            )
        angles = config.num_angles * (1 if config.full_turn else 2)
        if config.spoke_stem != "peaks" and 2 * config.num_harmonics > angles:
            raise ValueError(
                f"num_harmonics is {config.num_harmonics}, but {angles} angles to a whole turn hold at most "
                f"{angles // 2}. Lower it, or raise num_angles."
            )

    @classmethod
    def unused_by_stem(cls, config: NUViTConfig) -> tuple[str, ...]:
        unused = {"peaks": ("num_harmonics", "find_centre", "stem_size"), "object": ("norm_group_size",), "both": ()}
        return unused[config.spoke_stem]

    @classmethod
    def fits_other_sizes(cls, config: NUViTConfig) -> bool:
        return config.spoke_stem == "peaks"  # the object stem has weights for each of the image's rings

    def embed(self, spectra: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
        own = self.config.grid
        with full_precision(spectra):
            spectra = resampled(spectra, grid, own)
        parts = [stem(spectra, own) for stem in (self.peaks, self.object) if stem is not None]
        if parts[0].shape[1] < self.config.num_spokes:
            parts[0] = parts[0].repeat(1, 2, 1)
        return self.layers(sum(parts[1:], parts[0])), ring(self.config.num_spokes, self.span, spectra.device)


@cached_tables
def ring_rotations(count: int, width: int, has_cls: bool, device: torch.device) -> torch.Tensor:
    """Return the `(2, T, width)` factors with which `rotated` turns the features of `count` tokens on a ring.

    Each pair of features turns by a whole multiple of its token's angle, so the ring has no seam. A CLS token has no
    angle: it gets the mean of all tokens' factors, which keeps only the pairs that do not turn.
    """
    phase = 2 * math.pi * np.outer(np.arange(count) / count, np.arange(width // 2) % (count // 2))
    factors = np.stack([np.tile(np.cos(phase), 2), np.concatenate([-np.sin(phase), np.sin(phase)], 1)])
    return _table(np.concatenate([factors.mean(1, keepdims=True), factors], 1) if has_cls else factors, device)


def rotated(values: torch.Tensor, rotations: torch.Tensor, sign: int = 1) -> torch.Tensor:
    """Turn `(B, heads, T, width)` features by `ring_rotations`, or with a `sign` of -1 turn them back."""
    cos, sin = rotations.to(values.dtype)
    return torch.addcmul(values * cos, values.roll(values.shape[-1] // 2, -1), sin, value=sign)
