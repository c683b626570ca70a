"""Scans and k-space through the processor and the model."""

import operator
from functools import cache

import finufft
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from mri_files import coil_images, phantom, to_kspace
from scipy import ndimage
from torch.testing import assert_close

from nuvit_hf import KSpace, NUViTConfig, NUViTForImageClassification, NUViTImageProcessor, Scan
from nuvit_hf.classify.augmentation import Augmentation, Draws, MRIAugmentation
from nuvit_hf.io.kspace import read_kspace
from nuvit_hf.models.mri_images import magnitude_scan
from nuvit_hf.models.mri_sampling import density_weights
from nuvit_hf.models.nufft import load_torchkbnufft
from nuvit_hf.simulate.mri import Acquisition, sensitivities
from nuvit_hf.train.batches import BatchedArrays, Steps

HEAD = ndimage.gaussian_filter(phantom((3, 32, 32)), (0, 1, 1))
PROCESSOR = NUViTImageProcessor(32, num_shells=16, num_angles=32)


def direct_sum(images, trajectory):
    """The k-space of `(..., H, W)` images at `(samples, 2)` frequencies."""
    y, x = (
        np.exp(-1j * np.outer(k, np.arange(n) - n // 2)) for k, n in zip(trajectory.T, images.shape[-2:], strict=True)
    )
    return np.einsum("...yx,sy,sx->...s", images, y, x, optimize=True).astype(np.complex64)


@cache
def measured(sampling):
    if sampling == "cartesian":
        return KSpace(to_kspace(coil_images(HEAD)))
    trajectory = Acquisition(sampling="radial").trajectory(32).reshape(-1, 2)
    return KSpace(direct_sum(coil_images(HEAD), trajectory), trajectory, (32, 32))


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize(("sampling", "tolerance"), [("cartesian", 1e-5), ("radial", 0.03)])
def test_full_kspace_gives_what_its_image_gives(sampling, tolerance):
    assert relative_error(*(PROCESSOR.prepare_slices(x) for x in (measured(sampling), Scan(HEAD)))) < tolerance


@pytest.mark.parametrize("sampling", ["cartesian", "radial"])
@given(phase=st.floats(0, 7), exponent=st.integers(-24, 18), order=st.permutations(range(4)))
def test_phase_scale_and_coil_order_change_nothing(sampling, phase, exponent, order):
    kspace = measured(sampling)
    values = (kspace.values[:, order] * np.exp(1j * phase) * 10.0**exponent).astype(np.complex64)
    changed = KSpace(values, kspace.trajectory, kspace.shape)
    assert_close(PROCESSOR.prepare_slices(changed), PROCESSOR.prepare_slices(kspace), atol=1e-4, rtol=0)


def test_an_odd_image_comes_back_in_place_and_is_cropped_about_its_centre():
    image = phantom((1, 21, 15))
    found = magnitude_scan(KSpace(to_kspace(coil_images(image)), crop=(10, 15))).voxels
    np.testing.assert_allclose(found, image[:, 5:15], atol=0.01)


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_voxel_size_padding_and_unit_change_little(plane):
    fine = ndimage.gaussian_filter(np.pad(phantom((48, 60, 48)), 6), 2)
    coarse = fine.reshape(30, 2, 72, 1, 30, 2).mean((1, 3, 5))
    other = Scan(np.pad(coarse, [(7, 0), (0, 20), (3, 9)]) * 40, (4.0, 2.0, 4.0))
    processor = NUViTImageProcessor(32, num_slices=4, slice_plane=plane, field_of_view_mm=160)
    expected = processor.prepare_slices(Scan(fine, (2.0, 2.0, 2.0)))
    assert relative_error(processor.prepare_slices(other), expected) < 0.12
    assert relative_error(processor.prepare_slices(Scan(fine, (3.0, 3.0, 3.0))), expected) > 0.4  # a larger head


def test_a_slice_has_the_head_at_the_top_and_must_be_in_the_models_plane():
    voxels = np.ones((8, 8, 1), np.float32)
    voxels[-1, 0] = 3  # at the head, in front
    picture = NUViTImageProcessor(8).prepare_slices(Scan(voxels, (1.0, 1.0, 5.0)))[0, 0]
    assert picture.argmax() == 0
    with pytest.raises(ValueError, match="one sagittal slice, but the model reads axial"):
        NUViTImageProcessor(8, slice_plane="axial")(Scan(voxels, (1.0, 1.0, 5.0)))


def test_a_scans_logits_are_the_mean_of_its_slices():
    config = NUViTConfig(image_size=32, num_shells=16, num_angles=32, hidden_size=24, num_hidden_layers=1)
    model = NUViTForImageClassification(config).eval()
    inputs = PROCESSOR([Scan(HEAD), HEAD[0] / 500, measured("cartesian")], return_tensors="pt")
    assert inputs.slice_counts.tolist() == [3, 1, 3]
    alone = model(inputs.pixel_values).logits.split([3, 1, 3])
    assert_close(model(**inputs).logits, torch.stack([logits.mean(0) for logits in alone]))


def test_a_batch_keeps_each_scans_slices_together_and_changes_them_alike():
    arrays = {"pixel_values": np.arange(6.0), "slice_counts": np.array([2, 1, 3]), "labels": np.arange(3)}
    batch = Steps(BatchedArrays(arrays, np.array([2, 0])), 2, 1, 0, lambda rng, _, count: rng.random((count, 1)))[0]
    assert batch["pixel_values"].tolist() == [
        x for label in batch["labels"] for x in {0: [0, 1], 2: [3, 4, 5]}[int(label)]
    ]
    assert torch.tensor(batch["draws"]).unique_consecutive(return_counts=True)[1].equal(batch["slice_counts"])


@pytest.mark.parametrize("sampling", ["cartesian", "radial"])
def test_the_simulator_agrees_with_a_direct_sum(sampling):
    acquisition = Acquisition(sampling=sampling, coils=3, noise=0)
    maps = sensitivities(32, 3, np.random.default_rng(1))
    np.testing.assert_allclose(np.linalg.norm(maps, axis=0), 1, rtol=1e-5)
    grid = np.stack(np.mgrid[-16:16, -16:16], -1) * np.pi / 16
    points = (grid if sampling == "cartesian" else acquisition.trajectory(32)).reshape(-1, 2)
    values = acquisition.measure(HEAD, np.random.default_rng(1)).reshape(3, 3, -1)
    assert relative_error(values, direct_sum(HEAD[:, None] * maps, points)) < 1e-3


def test_the_simulators_noise_and_undersampling_are_as_stated():
    image, rng = np.zeros((1, 128, 128)), np.random.default_rng(0)
    image[0, 0, 0] = 5
    noise = np.fft.ifft2(Acquisition(noise=0.2, coils=2).measure(image, rng))
    assert noise.std() == pytest.approx(1, rel=0.02)
    columns = Acquisition(acceleration=4).measure(image, rng).any((0, 1, 2))
    assert columns.sum() == 32 and columns[59:70].all()
    assert len(Acquisition(sampling="radial", acceleration=8).trajectory(128)) == 26


@pytest.mark.parametrize("sampling", ["cartesian", "radial"])
def test_augmentation_adds_artefacts_to_its_share_of_the_images(sampling):
    images = torch.from_numpy(HEAD[:1] / 100 - 2).expand(40, 1, 32, 32)
    draws = torch.rand(40, len(Draws._fields), generator=torch.manual_seed(0)).numpy()

    def errors(**settings):
        changed = Augmentation(mri={"sampling": sampling, "noise": 0, **settings}).apply(images, draws, black=-2)
        return (changed - images).flatten(1).norm(dim=1) / (images[0] + 2).norm()

    assert errors(share=1).max() < 0.03
    assert 10 < (errors(acceleration=8) > 0.02).sum() == (errors(acceleration=8) > 1e-5).sum() < 30


@pytest.mark.parametrize("sampling", ["cartesian", "radial"])
def test_augmentation_measures_as_the_simulator_does(sampling):
    augmentation = MRIAugmentation(sampling=sampling, acceleration=3, noise=0.1, share=1)
    image, draws = HEAD[:1].astype(np.float32), Draws(*np.full((len(Draws._fields), 1), 2**-20))
    values, points = augmentation.measure(image, np.random.default_rng(16)), augmentation.trajectory(32)
    kspace = KSpace(values) if points is None else KSpace(values.reshape(1, 8, -1), points.reshape(-1, 2), (32, 32))
    expected = PROCESSOR.with_settings(size=32).prepare_slices(kspace)[0].numpy()
    found = augmentation.apply(torch.from_numpy(image[None]), draws)[0].numpy()
    assert relative_error(found / found.mean(), expected / expected.mean()) < 5e-3


def test_real_kspace_agrees_with_plain_reconstructions(shared_data):
    folder = shared_data / "kspace"
    radial = scipy.io.loadmat(folder / "radial_cardiac_25_projections.mat")
    k = 2 * np.pi * radial["k"].ravel().astype(complex)
    ramp = np.abs(k).clip(max=2 * 25 / 256)  # it levels off where the 25 spokes are a pixel of k-space apart
    ramped = np.ascontiguousarray(radial["rawdata"].reshape(-1, 12).T * ramp, complex)
    cartesian = {
        "cartesian_ksp.npy": np.load(folder / "cartesian_ksp.npy"),
        "se_t1_sag_data.mat": scipy.io.loadmat(folder / "se_t1_sag_data.mat")["data"][None],
    }
    expected = {name: np.fft.fftshift(np.fft.ifft2(values), (1, 2)) for name, values in cartesian.items()}
    expected["radial_cardiac_25_projections.mat"] = finufft.nufft2d1(k.imag.copy(), k.real.copy(), ramped, (256, 256))
    for name, images in expected.items():
        options = {} if name in cartesian else {"trajectory_unit": "cycles_per_pixel"}
        found = PROCESSOR.prepare_slices(magnitude_scan(read_kspace(folder / name, **options)))
        plain = PROCESSOR.prepare_slices(Scan(np.linalg.norm(images, axis=0)[None]))
        assert np.corrcoef(found.flatten(), plain.flatten())[0, 1] > 0.97


def test_density_weights_are_those_of_torchkbnufft(monkeypatch):
    monkeypatch.setattr(torch.jit, "fork", operator.call, raising=False)  # its threads, which torch no longer has
    monkeypatch.setattr(torch.jit, "wait", lambda result: result, raising=False)
    points = Acquisition(sampling="radial", acceleration=2).trajectory(32).reshape(-1, 2)
    expected = load_torchkbnufft().calc_density_compensation_function(torch.tensor(points.T), (32, 24), numpoints=3)
    errors = np.abs(density_weights(points, (32, 24)) / expected.real.flatten().numpy() - 1)
    assert np.median(errors) < 0.003 and errors.max() < 0.06  # its tabulated kernel ends a little differently
