import numpy as np
import pytest
import torch

from nuvit_hf.models.grids import Grid
from nuvit_hf.models.transform import sample_spectrum
from nuvit_hf.models.wave_packets import Band, wave_packets


def packets(image, grid, band):
    spectrum = sample_spectrum(torch.tensor(image)[None, None], grid, "auto")
    values = wave_packets(spectrum.reshape(-1, 1).float(), grid, band)[..., 0].numpy()
    return values[:, 0] + 1j * values[:, 1]


def filtered(image, band, full_turn):
    """The windows applied on a fine Cartesian grid, and summed directly at the centres of equal cells."""
    size, axis = len(image), 2 * np.pi * np.fft.fftfreq(4 * len(image))
    k = np.stack(np.meshgrid(axis, axis, indexing="ij"), -1)
    windows = band.windows(k.reshape(-1, 2), full_turn).reshape(-1, *k.shape[:2]) * (np.hypot(*k.T) < np.pi)
    synthesis = np.exp(1j * np.outer((np.arange(band.side) + 0.5) * size / band.side - 0.5, axis)) / len(axis)
    return synthesis @ (windows * np.fft.fft2(image, k.shape[:2])) @ synthesis.T


@pytest.mark.parametrize(
    "grid",
    [
        Grid("polar", 24, 48, 1.0, False, 24),
        Grid("polar", 40, 55, 1.0, False, 21),
        Grid("polar", 24, 96, 1.0, True, 24),
        Grid("cartesian", 64, 64, 1.0, False, 24),
    ],
)
@pytest.mark.parametrize("band", [Band(2.2, 6, 12), Band(1.1, 4, 5), Band(0.9, 0, 8)])
def test_packets_are_the_filtered_image(grid, band):
    real, imaginary = np.random.default_rng(0).normal(size=(2, grid.image_size, grid.image_size))
    image = real + 1j * imaginary if grid.full_turn else real
    found, expected = packets(image, grid, band), filtered(image, band, grid.full_turn)
    if band.orientations:
        found, expected = np.abs(found), np.abs(expected)
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05


def test_a_wave_lights_the_wedge_of_its_direction_where_it_is():
    y, x = np.mgrid[:32, :32]
    image = np.cos(1.1 * x) * np.exp(-((y - 5.5) ** 2 + (x - 21.5) ** 2) / 30)
    moduli = np.abs(packets(image, Grid("polar", 24, 48, 1.0, False, 32), Band(1.1, 6, 8)))
    assert np.unravel_index(moduli.argmax(), moduli.shape) == (3, 1, 5)


def test_a_grid_too_coarse_for_its_wedges_is_refused():
    with pytest.raises(ValueError, match="Raise num_shells"):
        packets(np.ones((32, 32)), Grid("polar", 2, 2, 1.0, False, 32), Band(0.1, 8, 4))
