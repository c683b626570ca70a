"""Unaliasing and the local phase, against the images that the k-space was made from and against BART."""

import numpy as np
import pytest
import torch
from mri_files import to_kspace, write_cfl
from scipy.ndimage import gaussian_filter

from nuvit_hf import KSpace, NUViTImageProcessor, Scan
from nuvit_hf.models.mri_coils import root_sum_of_squares
from nuvit_hf.models.mri_images import coil_images
from nuvit_hf.models.mri_sampling import acceleration_of
from nuvit_hf.simulate.mri import Acquisition, sensitivities

RNG, (Y, X) = np.random.default_rng(0), np.indices((64, 64)) - 32
HEAD = (np.hypot(Y / 28, X / 22) < 1) * (1 + 0.6 * np.sign(gaussian_filter(RNG.normal(size=(64, 64)), 2)))
MAPS = sensitivities(64, 8, RNG)
SPOT = np.exp(1j * np.exp(-((Y - 6) ** 2 + (X + 5) ** 2) / 8))
LINES = (X % 2 == 0) | (abs(X) < 8)


def error(image, truth=HEAD):
    image = np.abs(image) * np.vdot(np.abs(image), truth) / np.vdot(image, image).real
    return np.linalg.norm(image - truth) / np.linalg.norm(truth)


def reconstructed(kspace, unalias=True):
    return root_sum_of_squares(coil_images(kspace, 0, unalias)).numpy()


@pytest.mark.parametrize("mask", [LINES, LINES.T, ((X + Y) % 3 == 0) | (np.hypot(X, Y) < 12), None])
def test_unaliasing_is_as_good_as_barts_pics(mask, program, tmp_path):
    if mask is None:
        acquisition = Acquisition(sampling="radial", acceleration=4, noise=0)
        values, points = acquisition.measure(HEAD[None], RNG), acquisition.trajectory(64)
        kspace = KSpace(values.reshape(1, 8, -1), points.reshape(-1, 2), (64, 64))
        write_cfl(tmp_path / "k.cfl", values[0].T[None])
        write_cfl(tmp_path / "t.cfl", np.concatenate([points.T * 32 / np.pi, np.zeros((1, *points.T.shape[1:]))]))
        program("bart", "nufft", "-i", "-d", "64:64:1", "t", "k", "images", folder=tmp_path)
        program("bart", "fft", "3", "images", "grid", folder=tmp_path)
        program("bart", "ecalib", "-m1", "-r16", "grid", "maps", folder=tmp_path)
    else:
        kspace = KSpace(to_kspace(HEAD * MAPS)[None] * mask)
        write_cfl(tmp_path / "k.cfl", kspace.values[0].transpose(1, 2, 0)[:, :, None])
        program("bart", "ecalib", "-m1", "k", "maps", folder=tmp_path)
    program("bart", "pics", "-l2", "-r0.001", *["-t", "t"] * (mask is None), "k", "maps", "out", folder=tmp_path)
    theirs = error(np.fromfile(tmp_path / "out.cfl", np.complex64).reshape(64, 64).T)
    assert theirs < 0.25 and error(reconstructed(kspace)) < min(
        theirs + 0.04, 0.7 * error(reconstructed(kspace, False))
    )


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (X > -12, 1),  # partial Fourier
        (abs(Y) < 20, 1),  # zero padding
        (np.hypot(X, Y) < 32, 1),  # an elliptical shutter
        ((X > -12) & (np.hypot(X, Y) < 32), 1),
        (LINES, 64 / 40),
        ((Y % 4 == 0) | (abs(Y) < 3), 64 / 20),
    ],
)
def test_only_gaps_count_as_undersampling(mask, expected):
    assert acceleration_of(KSpace(to_kspace(HEAD * MAPS)[None] * mask)) == pytest.approx(expected, abs=0.05)


def test_sparser_data_than_a_model_has_seen_is_refused():
    processor, full = NUViTImageProcessor(32, max_acceleration=1), to_kspace(HEAD * MAPS)[None]
    with pytest.raises(ValueError, match=r"undersampled 1.6 times.*`augmentation: \{mri: \{acceleration: 2\}\}`"):
        processor(KSpace(full * LINES))
    assert len(processor.with_settings(max_acceleration=2)(KSpace(full * LINES)).pixel_values) == 1
    for mask in (X % 2 == 0, (X % 2 == 1) | (abs(X) > 20)):
        with pytest.raises(ValueError, match="no block of measured lines at its centre"):
            NUViTImageProcessor(32)(KSpace(full * mask))


def test_the_local_phase_survives_and_nothing_else_matters():
    processor = NUViTImageProcessor(64, full_turn=True, local_phase=True, value_scale="bright_level")
    values = to_kspace(HEAD * SPOT * MAPS)[None]
    image = processor.prepare_slices(KSpace(values))
    assert 0.5 < image[0, 0, 38, 27].angle() < 1 and image[0, 0, 20:28, 34:44].angle().abs().max() < 0.1
    torch.testing.assert_close(processor.prepare_slices(KSpace(values[:, ::-1] * 3e-9j)), image, atol=1e-4, rtol=0)
    others = [
        KSpace(to_kspace(HEAD * SPOT * sensitivities(64, 3, RNG))[None]),
        HEAD * SPOT * 5j,
        KSpace(values * LINES),
    ]
    for other, tolerance in zip(others, (0.1, 0.1, 0.15), strict=True):
        assert (processor.prepare_slices(other) - image).norm() < tolerance * image.norm()
    for magnitude in (HEAD, Scan(HEAD[None])):
        with pytest.raises(ValueError, match="reads the phase too"):
            processor(magnitude)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_a_model_of_complex_images_reads_their_kspace_alike(norm):
    processor, image = NUViTImageProcessor(32, full_turn=True, value_scale="as_stored"), HEAD * SPOT * MAPS[0]
    values = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image), norm=norm))[None, None]
    torch.testing.assert_close(
        processor.prepare_slices(KSpace(values)), processor.prepare_slices(image), atol=1e-4, rtol=0
    )
    with pytest.raises(ValueError, match="several coils.*local_phase"):
        processor(KSpace(to_kspace(image * MAPS)[None]))
