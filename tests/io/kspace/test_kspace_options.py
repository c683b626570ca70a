"""Stated options are obeyed or refused, and other programs' files give those programs' images."""

import logging
import subprocess
import sys

import h5py
import numpy as np
import pytest
import scipy.io
from mri_files import coil_images, phantom, to_kspace, write_cfl, write_fastmri, write_ismrmrd

from nuvit_hf.io import InputError
from nuvit_hf.io.kspace import read_kspace
from nuvit_hf.models.mri_images import magnitude_scan

HEAD = phantom((3, 40, 32))
KSPACE = to_kspace(coil_images(HEAD))


def image(path, **options):
    return magnitude_scan(read_kspace(path, **options)).voxels


def assert_proportional(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    found, expected = (x / np.linalg.norm(x) for x in (found, expected))
    assert np.linalg.norm(found - expected) < tolerance


def read_cfl(path):
    sizes = map(int, path.with_suffix(".hdr").read_text().splitlines()[1].split())
    return np.fromfile(path, "<c8").reshape(tuple(sizes), order="F").squeeze()


@pytest.fixture
def bart(program, tmp_path):
    return lambda *commands: [program("bart", *command.split(), folder=tmp_path) for command in commands]


def test_fastmri_obeys_its_axes_and_refuses_to_misread_without_them(tmp_path):
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file["kspace"], file["reconstruction_rss"] = KSPACE.transpose(0, 2, 3, 1), HEAD
    np.testing.assert_array_equal(read_kspace(tmp_path / "k.h5", axes="slice,y,x,coil").values, KSPACE)
    with pytest.raises(InputError, match="k.h5.*axes 1 and 2.*--axes"):
        read_kspace(tmp_path / "k.h5")


@pytest.mark.parametrize("write", [np.save, write_cfl, write_fastmri])
def test_stated_centres_are_obeyed_where_the_values_give_no_sign(tmp_path, write, caplog):
    filling = HEAD[:1] + 2000
    path = tmp_path / {np.save: "k.npy", write_cfl: "k.cfl", write_fastmri: "k.h5"}[write]
    write(path, np.fft.fft2(filling if write is write_fastmri else filling[0]).astype(np.complex64))
    with caplog.at_level(logging.INFO, "nuvit_hf"):
        assert_proportional(image(path, kspace_centre="Corner", image_centre="corner"), filling)
    assert_proportional(image(path, kspace_centre="corner", image_centre="center, corner"), np.roll(filling, 20, 1))
    assert write is write_fastmri or "--image-centre corner --kspace-centre corner" in caplog.text


def test_a_stated_index_is_zero_filled_and_a_stated_shift_rolled(tmp_path):
    np.save(tmp_path / "k.npy", np.roll(KSPACE[0, :, 14:], -3, 2))
    found = read_kspace(tmp_path / "k.npy", axes="coil,y,x", kspace_centre="6,-3", image_centre="middle")
    np.testing.assert_array_equal(found.values, KSPACE[:1] * (np.arange(40) >= 14)[:, None])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("k.npy", {"matrix": 32}, "no use for --matrix"),
        ("k.npy", {"trajectory_unit": "cycles_per_pixel"}, "no use for --trajectory-unit"),
        ("k.npy", {"variable": "data"}, "no use for --variable"),
        ("k.npy", {"significant_bits": 12}, "no use for --significant-bits"),
        ("k.npy", {"kspace_centre": "left"}, "Give middle, corner or an index"),
        ("k.npy", {"kspace_centre": "99,middle"}, "no index 99"),
        ("k.mat", {"matrix": 32}, "no use for --matrix"),
        ("fast.h5", {"trajectory_unit": "cycles_per_fov"}, "no use for --trajectory-unit"),
        ("raw.h5", {"axes": "coil,y,x"}, "no use for --axes"),
        ("raw.h5", {"image_centre": "corner"}, "no use for --image-centre"),
        ("raw.h5", {"matrix": 64}, "no use for --matrix"),
    ],
)
def test_an_option_that_cannot_be_obeyed_is_refused(tmp_path, name, options, message):
    writers = {"k.npy": np.save, "fast.h5": write_fastmri, "raw.h5": write_ismrmrd}
    writers.get(name, lambda path, x: scipy.io.savemat(path, {"data": x}))(tmp_path / name, KSPACE[:1])
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_kspace(tmp_path / name, **options)


@pytest.mark.parametrize("gains", [(1, 3, 1), (1, 30, 1), (1, 1, 1, 1, 9, 1, 1, 1, 1), (1, 3, 6, 9, 10, 9, 6, 3)])
def test_bart_slices_stay_slices_when_one_is_bright(tmp_path, gains):
    volume = phantom((len(gains), 32, 24)) * np.reshape(gains, (-1, 1, 1))
    assert_proportional(image(write_cfl(tmp_path / "k.cfl", to_kspace(volume).transpose(1, 2, 0))), volume)


def test_barts_own_2d_3d_and_stacked_files_give_barts_images(bart, tmp_path):
    bart("phantom -k -s 4 -x 32 flat", "phantom -3 -k -s 2 -x 24 deep", "scale 5 flat bright")
    bart("join 2 flat bright flat stack", "join 13 flat bright sliced")
    for name, frequencies in {"flat": 3, "deep": 7, "stack": 3, "sliced": 3}.items():
        bart(f"fft -i {frequencies} {name} coils", "rss 8 coils image")
        expected = np.abs(np.atleast_3d(read_cfl(tmp_path / "image.cfl"))).transpose(2, 0, 1)
        assert_proportional(image(tmp_path / f"{name}.cfl"), expected)


def test_barts_radial_file_gives_its_phantom_and_other_units_are_refused(bart, tmp_path):
    bart("traj -r -x 64 -y 80 wide", "scale 0.5 wide traj", "phantom -k -t traj data")
    bart("phantom -k -x 32 grid", "fft -i 3 grid image", f"scale {2 * np.pi / 32} traj radians")
    found = image(tmp_path / "data.cfl", trajectory=tmp_path / "traj")
    assert np.corrcoef(found.ravel(), np.abs(read_cfl(tmp_path / "image.cfl")).ravel())[0, 1] > 0.95
    in_radians = {"trajectory": tmp_path / "radians", "trajectory_unit": "radians_per_pixel", "matrix": 32}
    assert_proportional(image(tmp_path / "data.cfl", **in_radians), found, 1e-3)
    for options in {}, {"matrix": 16}:
        with pytest.raises(InputError, match="does not fit cycles_per_fov"):
            read_kspace(tmp_path / "data.cfl", trajectory=tmp_path / "radians", **options)


def test_the_ismrmrd_tools_file_gives_their_reconstruction(program, tmp_path):
    program("ismrmrd_generate_cartesian_shepp_logan", "-m", 48, "-c", 3, "-C", "-o", "k.h5", folder=tmp_path)
    found = image(tmp_path / "k.h5")
    program("ismrmrd_recon_cartesian_2d", "k.h5", folder=tmp_path)
    with h5py.File(tmp_path / "k.h5") as file:
        assert_proportional(found[0], file["dataset/cpp/data"][()].squeeze().T)


@pytest.mark.parametrize("locking", [None, True, False, "best-effort"])
@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_this_process_has_open_is_read(tmp_path, mode, locking):
    with h5py.File(write_fastmri(tmp_path / "k.h5", KSPACE), mode, locking=locking) as file:
        np.testing.assert_array_equal(read_kspace(tmp_path / "k.h5").values, KSPACE)
        assert file["kspace"][0].any()


def test_radial_kspace_is_processed_in_a_forked_worker_after_the_parent_has_processed_some():
    script = """
import numpy as np, torch
from nuvit_hf.models.mri_data import KSpace
from nuvit_hf.models.mri_images import magnitude_scan
points = np.random.default_rng(0).uniform(-3, 3, (2, 500, 2)).astype("f4")
scans = [KSpace(np.ones((1, 1, 500), "c8"), own, (16, 16)) for own in points]
magnitude_scan(scans[0])
loader = torch.utils.data.DataLoader(
    scans, None, num_workers=1, collate_fn=magnitude_scan, timeout=20, multiprocessing_context="fork"
)
assert len(list(loader)) == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("shape", [(6, 400), (2400,)])
def test_a_spirals_matrix_is_not_taken_from_the_spacing_of_its_samples(tmp_path, shape):
    along = np.linspace(0, 1, 400)
    points = (0.5 * along * np.exp(2j * np.pi * (3 * along + np.arange(6)[:, None] / 6))).reshape(shape)
    np.save(tmp_path / "t.npy", points)
    np.save(tmp_path / "k.npy", np.exp(-30 * np.abs(points)) + 0j)
    options = {"trajectory": tmp_path / "t.npy", "trajectory_unit": "cycles_per_pixel"}
    assert read_kspace(tmp_path / "k.npy", matrix=36, **options).shape == (36, 36)
    with pytest.raises(InputError, match="readouts curve.*--matrix"):
        read_kspace(tmp_path / "k.npy", **options)
