import mrcfile
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from particle_oracle import LOPSIDED, NOISELESS, fitted_error, relative_error, write_pdb
from scipy.spatial.transform import Rotation

from nuvit_hf.simulate.particles.microscope import contrast_transfer
from nuvit_hf.simulate.particles.survey import TRIAL_IMAGES


def test_images_match_a_direct_sum_over_atoms(simulate, tmp_path):
    model = write_pdb(tmp_path / "off_centre.pdb", LOPSIDED + [40, -7, 3], ["C", "S"])
    project = simulate([model], box_size=32, pixel_size=2.5, b_factor=400, snr=NOISELESS, contrast=(0.5, 1.5))
    scattering = np.resize([2.509, 5.161], len(LOPSIDED))  # of electrons by C and S at zero angle, in Å
    expected = [
        contrast * project.image_of_points(row, LOPSIDED, scattering, 400)
        for row, contrast in enumerate(project.truth["contrast"])
    ]
    assert fitted_error(project.images, np.stack(expected)) < 3e-3


@settings(max_examples=6)
@given(seed=st.integers(0, 2**32), box_size=st.sampled_from([8, 10, 16]), count=st.integers(1, 4))
def test_images_are_projections_of_their_class_volumes_on_the_same_scale(simulate, seed, box_size, count):
    options = {"preset": "hinge", "moving": "A:4-5", "hinge": "A:1", "states": 3, "pixel_size": 12}
    project = simulate(seed=seed, box_size=box_size, count=count, snr=NOISELESS, **options)
    for row, number in enumerate(project.rows.rlnClassNumber):
        expected = project.image_of_points(row, project.voxel_positions(), project.volumes[number - 1].ravel())
        assert relative_error(project.images[row], expected) < 5e-3


def test_ctf_is_the_negative_of_cryodrgns(shared_data):
    reference = np.load(shared_data / "cryoem" / "expected" / "ctf_image.npz")
    frequencies = (np.indices((64, 64)).reshape(2, -1).T[:, ::-1] - 32) / (64 * reference["pixel_size"])
    defocus = np.array([[reference[name] for name in ("defocus_u", "defocus_v", "defocus_angle")]])
    optics = [reference[name] for name in ("voltage", "spherical_aberration", "amplitude_contrast", "phase_shift")]
    ctf = contrast_transfer(frequencies, defocus, *optics)
    np.testing.assert_allclose(ctf.reshape(64, 64), -reference["ctf"], atol=2e-4)


@pytest.mark.parametrize(("size", "voxel"), [(48, 1.5), (31, 2.0)])
def test_a_map_gives_the_images_of_its_atoms(simulate, tmp_path, size, voxel):
    b_factor = 400
    grid = (np.moveaxis(np.indices((size,) * 3), 0, -1)[..., ::-1] - size // 2) * voxel
    density = sum(np.exp(-4 * np.pi**2 * ((grid - atom) ** 2).sum(-1) / b_factor) for atom in LOPSIDED)
    mrcfile.write(tmp_path / "lopsided.mrc", density.astype("float32"), voxel_size=voxel)
    options = {"box_size": 24, "pixel_size": 3.5, "snr": NOISELESS}
    from_map, from_atoms = simulate(tmp_path / "lopsided.mrc", **options), simulate(b_factor=b_factor, **options)
    assert relative_error(from_map.images, from_atoms.images) < 5e-3
    assert relative_error(from_map.volumes, from_atoms.volumes) < 5e-3
    assert simulate(tmp_path / "lopsided.mrc").pixel == pytest.approx(size * voxel / 16)


def split_signal_and_noise(simulate, **options):
    """The same seed at another SNR has the same clean images, up to the scale of the true volumes."""
    noisy = simulate(count=1500, trial_images=TRIAL_IMAGES, **options)
    quiet = simulate(count=1500, **{**options, "snr": NOISELESS})
    signal = quiet.images * noisy.volumes.sum() / quiet.volumes.sum()
    return signal, noisy.images - signal


@pytest.mark.parametrize("colour", [0, 2])
def test_noise_has_unit_variance_and_the_asked_snr_and_colour(simulate, colour):
    signal, noise = split_signal_and_noise(simulate, snr=0.3, noise_colour=colour, pixel_size=5, contrast=(0.5, 2))
    assert noise.var() == pytest.approx(1, rel=0.02)
    assert signal.var() == pytest.approx(0.3, rel=0.05)
    s = np.fft.fftfreq(16, 5)
    expected = (1 + 50**2 * (s[:, None] ** 2 + s**2)) ** (-colour / 2)
    power = (np.abs(np.fft.fft2(noise)) ** 2).mean(0)
    np.testing.assert_allclose(power / power.mean(), expected / expected.mean(), rtol=0.13)


@pytest.mark.parametrize("colour", [0, 1])
def test_noise_before_cropping_equals_cropping_a_larger_simulation(simulate, colour):
    options = {"snr": 0.1, "noise_colour": colour, "b_factor": 100}
    large = split_signal_and_noise(simulate, box_size=16, **options)
    signal, noise = (np.abs(np.fft.fftshift(np.fft.fft2(x), (1, 2))[:, 4:12, 4:12]) ** 2 for x in large)
    kept = np.hypot(*(np.indices((8, 8)) - 4)) < 4
    cropped = simulate(box_size=8, noise_box_size=16, count=1500, trial_images=TRIAL_IMAGES, **options)
    assert cropped.record["stack_snr"] == pytest.approx((signal * kept).sum() / noise.sum(), rel=0.06)
    assert cropped.images.var() == pytest.approx(1 + cropped.record["stack_snr"], rel=0.02)


def degrees_between(first, second):
    return np.degrees((Rotation.from_matrix(first) * Rotation.from_matrix(second).inv()).magnitude())


def test_pose_error_is_in_the_star_file_and_not_in_the_images(simulate):
    exact, rough = simulate(count=1000), simulate(count=1000, pose_error=2)
    np.testing.assert_array_equal(rough.images, exact.images)
    np.testing.assert_allclose(rough.truth["rotations"], exact.rotations, atol=1e-6)
    assert np.sqrt(np.mean(degrees_between(rough.rotations, exact.rotations) ** 2)) == pytest.approx(2, rel=0.04)


def test_each_kind_of_junk_shows_what_it_should(simulate, tmp_path):
    other = np.array([[-9.0, 0, 0], [9, 0, 0]])
    options = {"box_size": 24, "pixel_size": 3, "b_factor": 800, "snr": NOISELESS}
    project = simulate(count=60, junk=0.5, junk_structure=write_pdb(tmp_path / "other.pdb", other), **options)
    kinds = np.array(project.record["junk_kinds"])[project.truth["junk_kind"]]
    shown = {"none": LOPSIDED, "wrong_pose": LOPSIDED, "other_protein": other, "empty": np.zeros((0, 3))}
    assert [np.sum(kinds == kind) for kind in shown] == [30, 10, 10, 10]
    np.testing.assert_array_equal(project.rows.rlnClassNumber, kinds == "none")
    expected = [
        project.image_of_points(row, shown[kind], np.ones(len(shown[kind])), 800, project.truth["rotations"][row])
        for row, kind in enumerate(kinds)
    ]
    assert fitted_error(project.images, np.stack(expected)) < 5e-3
    assert project.images[kinds == "empty"].var() == pytest.approx(1, rel=0.1)
    errors = degrees_between(project.rotations, project.truth["rotations"])
    assert errors[kinds != "wrong_pose"].max() < 1e-3
    assert errors[kinds == "wrong_pose"].mean() > 90


def test_junk_without_another_protein_has_two_kinds_and_says_so(simulate, caplog):
    project = simulate(count=40, junk=0.2)
    assert np.bincount(project.truth["junk_kind"]).tolist() == [32, 4, 0, 4]
    assert "--junk-structure" in caplog.text
