"""Files that RELION, cryoSPARC and cryoDRGN wrote, against values that other software read from them."""

import numpy as np
import pytest
import starfile

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.maps import read_map
from nuvit_hf.io.particles.cryodrgn import read_ctf, read_poses

STAR_FILES = [
    "FinalRefinement-OriginalParticles-PfCRT.star",
    "empiar_10076_7.star",
    "relion31.6opticsgroups.star",
    "relion31.star",
    "relion5.star",
    "toy_projections.star",
]
CS_FILES = ["cryosparc_J2_particles_exported.cs", "cryosparc_P12_J24_001_particles.cs", "empiar_10076_7.cs"]
FIELDS = [
    "image_index",
    "image_path",
    "rotations",
    "defocus_u",
    "defocus_v",
    "defocus_angle",
    "voltage",
    "spherical_aberration",
    "phase_shift",
    "amplitude_contrast",
    "box_size",
    "pixel_size",
]


@pytest.fixture
def folder(shared_data):
    return shared_data / "cryoem"


def assert_expected(folder, name, count, found):
    expected = dict(np.load(folder / "expected" / f"{name}.npz"))
    assert count == expected.pop("n_rows")
    assert {key for key, values in found.items() if values is not None} == set(expected)
    for key, values in expected.items():
        if key == "image_path":
            assert found[key][: len(values)].tolist() == values.tolist()
        else:
            tolerance = {"atol": 1e-5, "rtol": 0} if key.startswith(("rotations", "shifts")) else {"rtol": 1e-6}
            np.testing.assert_allclose(found[key][: len(values)], values, **tolerance, err_msg=key)


@pytest.mark.parametrize("name", STAR_FILES + CS_FILES)
def test_metadata_gives_the_expected_values_and_no_others(folder, name):
    particles = read_particles(folder / name)
    found = {field: getattr(particles, field) for field in FIELDS}
    if "_J2_" in name:  # the expected values leave out the shifts of a 2D classification
        np.testing.assert_allclose(particles.shifts, np.load(folder / name)["alignments2D/shift"], atol=1e-4)
    elif particles.shifts is not None:
        found |= {"shifts_px": particles.shifts, "shifts_angstrom": particles.shifts * particles.pixel_size[:, None]}
        if particles.box_size is not None:
            found["shifts_frac"] = particles.shifts / particles.box_size[:, None]
    assert_expected(folder, name, len(particles), found)


@pytest.mark.parametrize("name", ["hand_rot.pkl", "hand_rot_trans.pkl", "toy_rot_trans.pkl"])
def test_pose_pickles(folder, name):
    rotations, shifts = read_poses(folder / name)
    assert_expected(folder, name, len(rotations), {"rotations": rotations, "shifts_frac": shifts})


@pytest.mark.parametrize("name", ["test_ctf.pkl", "test_ctf.100.pkl"])
def test_ctf_pickles(folder, name):
    parameters = read_ctf(folder / name)
    assert_expected(folder, name, len(parameters["voltage"]), parameters)


@pytest.mark.parametrize("name", STAR_FILES)
def test_every_column_agrees_with_starfile(folder, name):
    particles = read_particles(folder / name)
    table = list(starfile.read(folder / name, always_dict=True).values())[-1]
    for column in table:
        assert particles.column(column).tolist() == table[column].tolist()


def test_star_and_cs_give_the_same_images_and_the_sign_turns_them_light_on_dark(folder):
    star, cs = (read_particles(folder / f"empiar_10076_7.{suffix}") for suffix in ("star", "cs"))
    stored = np.fromfile(folder / "empiar_10076_7.mrc", "<f4", offset=1024).reshape(7, 320, 320)
    np.testing.assert_array_equal(star.read_images([6, 0]), stored[[6, 0]])
    np.testing.assert_array_equal(cs.read_images([6, 0]), stored[[6, 0]])
    np.testing.assert_array_equal(cs.read_spectra([3], 32), -star.read_spectra([3], 32))


@pytest.mark.parametrize(("name", "box"), [("relion31", 256), ("toy_projections", 30)])
def test_stacks_without_a_map_tag_are_read_without_warnings(folder, name, box, recwarn):
    stored = np.fromfile(folder / f"{name}.mrcs", "<f4", offset=1024).reshape(-1, box, box)
    np.testing.assert_array_equal(read_particles(folder / f"{name}.star").read_images([2, 0]), stored[[2, 0]])
    assert not [x for x in recwarn if x.category is not DeprecationWarning]  # which Python hides from users


def test_a_header_of_1_angstrom_is_not_taken_for_a_pixel_size(folder):
    assert read_particles(folder / "relion31.mrcs").pixel_size is None


def test_a_tilt_series_is_refused(folder):
    with pytest.raises(InputError, match="sta_testing_bin8.star describes a tilt series"):
        read_particles(folder / "sta_testing_bin8.star")


@pytest.mark.parametrize(
    ("name", "need", "column"),
    [
        ("FinalRefinement-OriginalParticles-PfCRT.star", "ctf", "rlnAmplitudeContrast"),
        ("toy_projections.star", "ctf", "rlnImagePixelSize"),
        ("cryosparc_J2_particles_exported.cs", "poses", "alignments3D/pose"),
    ],
)
def test_what_a_file_lacks_is_named(folder, name, need, column):
    with pytest.raises(InputError, match=f"{name} lacks {column}"):
        read_particles(folder / name).require(need)


def test_only_some_files_have_aberrations(folder):
    found = {name: read_particles(folder / name).aberrations for name in STAR_FILES + CS_FILES}
    assert {name for name, x in found.items() if x.odd is not None} == {"relion31.6opticsgroups.star", "relion5.star"}


def test_a_map_that_is_not_a_cube(folder):
    density, pixel_size = read_map(folder / "50S-vol.mrc")
    assert (density.shape, pixel_size) == ((128, 32, 32), 4.0)
    with pytest.raises(InputError, match="32 × 32 × 128 voxels"):
        read_map(folder / "50S-vol.mrc", cube=True)
