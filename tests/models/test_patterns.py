"""Polar views of diffraction patterns, against pyFAI and against patterns whose geometry is known."""

import numpy as np
import pytest
import torch
from pyFAI.detectors import Detector as PyfaiDetector
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

from nuvit_hf import Diffraction, NUViTConfig, NUViTForImageClassification, NUViTImageProcessor
from nuvit_hf.models.grids import Grid
from nuvit_hf.models.pattern_views import frames_of, polar_means, polar_views
from nuvit_hf.models.tokens_patterns import PATTERN_SETTINGS
from nuvit_hf.simulate.diffraction import CLASSES, Detector, diffraction_pattern, powder_lines

GRID = Grid("polar", 48, 64, 1, True, 0)
SMALL = {"num_shells": 32, "num_angles": 64, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
SMALL |= PATTERN_SETTINGS | {"diffraction": True, "intermediate_size": 16, "pooling": "mean", "initializer_range": 0.2}


def simulated(kind="hexagonal", size=128, seed=0):
    rng = np.random.default_rng(seed)
    detector = Detector.draw(size, rng)
    return *diffraction_pattern(kind, detector, rng), detector


def view(pattern):
    return polar_views([pattern], GRID, 1.0)


@pytest.mark.parametrize(("shape", "centre"), [((120, 150), (81.3, 52.6)), ((600, 500), (230.2, 310.9))])
def test_the_cells_are_pyfais(shape, centre):
    y, x = np.indices(shape)
    radius = 0.4 * min(shape)
    z = (x - centre[0] + 1j * (y - centre[1])) / radius
    counts = 1 + 5 * np.exp(-(abs(z - 0.5 + 0.3j) ** 2) / 0.02) + 2 * np.exp(-((abs(z) - 0.7) ** 2) / 0.02)
    mask = abs(x - 0.3 * shape[1]) < 1.5
    detector = PyfaiDetector(1e-4, 1e-4, max_shape=shape)  # pyFAI counts from the first pixel's corner
    geometry = AzimuthalIntegrator(1.0, (centre[1] + 0.5) * 1e-4, (centre[0] + 0.5) * 1e-4, detector=detector)
    settings = {"radial_range": (0, radius / 10), "azimuth_range": (-180, 180), "correctSolidAngle": False}
    theirs = geometry.integrate2d(
        counts, 48, 64, unit="r_mm", mask=mask, method=("bbox", "histogram", "cython"), **settings
    )
    frames = frames_of([Diffraction(np.where(mask, 1e3, counts), mask)])
    means, coverage = (x[0].numpy() for x in polar_means(*frames, np.array([centre]), radius, GRID))
    expected = np.roll(theirs.intensity.T, -16, 1)  # its angles start at -x, and ours at -y
    difference = np.abs(means * counts[~mask].max() - expected)[coverage > 0.5]
    assert difference.max() < 0.15 and difference.mean() < 0.01


def test_a_peak_of_one_pixel_survives_wherever_it_lies():
    places = np.random.default_rng(0).integers(200, 800, (12, 2))
    counts = np.zeros((12, 1000, 1000), np.float32)
    counts[np.arange(12), *places.T] = 1
    means, _ = polar_means(*frames_of(list(map(Diffraction, counts))), np.full((12, 2), 499.5), 480, GRID)
    areas = GRID.areas() * (480 / np.pi) ** 2
    np.testing.assert_allclose((means.numpy() * areas).sum((1, 2)), 1, atol=0.1)


@pytest.mark.parametrize("kind", [*CLASSES["spots"], *CLASSES["rings"]])
def test_the_centre_is_found_behind_an_unmasked_stop(kind):
    counts, centre, _ = simulated(kind, 256, seed=len(kind))
    np.testing.assert_allclose(view(Diffraction(counts)).centres[0], centre, atol=0.4)
    np.testing.assert_allclose(view(Diffraction(counts[60:, :210])).centres[0], centre - [0, 60], atol=0.7)


@pytest.mark.parametrize("name", ["discs", "halo", "falling"])
def test_the_centre_is_found_without_narrow_peaks(name):
    y, x = np.indices((200, 200))
    radius = np.hypot(x - 93.4, y - 108.2)
    in_disc = np.hypot((x - 93.4 + 13) % 26 - 13, (y - 108.2 + 13) % 26 - 13) < 8
    shapes = {
        "discs": 100 * in_disc * np.exp(-radius / 40),
        "halo": 30 * np.exp(-(((radius - 50) / 12) ** 2)),
        "falling": 1e5 / (1 + (radius / 6) ** 3) * (np.hypot(x - 98, y - 104) > 12),
    }
    counts = np.random.default_rng(0).poisson(0.5 + shapes[name])
    np.testing.assert_allclose(view(Diffraction(counts)).centres[0], (93.4, 108.2), atol=0.8)


def test_neither_the_exposure_nor_the_way_of_marking_matters():
    counts, _, detector = simulated()
    missing, expected = detector.gaps | detector.dead, view(Diffraction(counts)).values
    for pattern in [
        Diffraction(np.where(missing, np.nan, counts * 1e-20)),
        Diffraction(np.where(missing, -1, counts.astype(np.int32) * 7)),
        Diffraction(np.where(missing, 2**32 - 1, counts.astype(np.int64)).astype(">u4")),
        Diffraction(np.where(missing, 9e9, counts), missing),
    ]:
        torch.testing.assert_close(view(pattern).values, expected, atol=2e-3, rtol=0)


def test_a_gap_is_not_read_as_darkness():
    y, x = np.indices((128, 128))
    counts = 2 + 50 * np.exp(-((np.hypot(x - 63.5, y - 63.5) - 35) ** 2) / 18)
    whole, gapped, zeroed = (
        view(Diffraction(np.where(abs(y - 66) < 6, value, counts), None, (63.5, 63.5))).values
        for value in (counts, -1, 0)
    )
    assert (gapped - whole).abs().max() < 0.25 < 2 < (zeroed - whole).abs().max()


def test_the_powders_have_the_textbook_lines():
    for kind, squares in {"fcc": [3, 4, 8, 11, 12], "bcc": [2, 4, 6, 8, 10], "diamond": [3, 8, 11, 16, 19]}.items():
        np.testing.assert_allclose(powder_lines(kind)[0][:5] ** 2 * squares[0], squares, rtol=1e-5)


@pytest.mark.parametrize("fixed_direction", [False, True])
def test_a_turn_changes_the_answer_only_with_a_fixed_direction(fixed_direction):
    torch.manual_seed(0)
    model = NUViTForImageClassification(NUViTConfig(**SMALL, fixed_direction=fixed_direction)).eval()
    processor, counts = NUViTImageProcessor.from_config(model.config), simulated()[0]
    logits = model(**processor([counts, np.rot90(counts)], return_tensors="pt")).logits
    assert ((logits[0] - logits[1]).abs().max() > 1e-3) == fixed_direction


def test_patterns_and_pictures_are_not_mistaken_for_each_other():
    with pytest.raises(ValueError, match="Train one with --diffraction"):
        NUViTImageProcessor()(Diffraction(simulated()[0]))
    with pytest.raises(ValueError, match="polar views"):
        NUViTForImageClassification(NUViTConfig(**SMALL))(torch.ones(1, 1, 128, 128))
