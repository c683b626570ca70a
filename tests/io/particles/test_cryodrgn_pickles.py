import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.pickles import read_arrays

ROTATIONS = Rotation.random(3, rng=0).as_matrix()
SHIFTS = np.array([[0.25, -0.125], [0, 0], [0.5, 0]])
CTF = np.array([[32, pixel_size, 15000, 14000, 30, 300, 2.7, 0.1, 20] for pixel_size in (1.0, 1.5, 1.0)])


def dump(path, content, protocol=None):
    path.write_bytes(pickle.dumps(content, protocol))
    return path


def test_pickles_beside_a_downsampled_stack(tmp_path, write_stack):
    write_stack(pixel_size=7.0)
    dump(tmp_path / "pose.pkl", (ROTATIONS, SHIFTS))
    dump(tmp_path / "ctf.pkl", CTF)
    particles = read_particles(tmp_path / "a.mrcs")
    particles.require("poses", "ctf")
    np.testing.assert_array_equal(particles.rotations, ROTATIONS)
    assert particles.shifts[0].tolist() == [2, -1]
    assert (particles.pixel_size.tolist(), particles.box_size.tolist()) == ([4, 6, 4], [8, 8, 8])

    dump(tmp_path / "poses.pkl", ROTATIONS)
    with pytest.raises(InputError, match="both poses.pkl and pose.pkl"):
        read_particles(tmp_path / "a.mrcs")
    assert read_particles(tmp_path / "a.mrcs", poses=tmp_path / "poses.pkl").shifts is None


def test_a_stack_alone_has_only_its_header(tmp_path, write_stack):
    write_stack(pixel_size=1.35)
    particles = read_particles(tmp_path / "a.mrcs")
    assert (particles.pixel_size.tolist(), particles.phase_shift) == ([1.35] * 3, None)
    with pytest.raises(InputError, match="a.mrcs lacks rotations, defocus_u.*--poses.*--ctf"):
        particles.require("poses", "ctf")


def test_a_map_is_not_taken_for_a_stack(tmp_path, write_stack):
    write_stack("map.mrc", count=8)
    with pytest.raises(InputError, match="looks like a map"):
        read_particles(tmp_path / "map.mrc")


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
def test_every_protocol_byte_order_and_memory_layout(tmp_path, protocol, dtype):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype)
    arrays = [values, np.asfortranarray(values), values.transpose(1, 2, 0), values[:, ::2]]
    for found, expected in zip(read_arrays(dump(tmp_path / "p.pkl", arrays, protocol)), arrays, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_numpy_1_spelling(tmp_path):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(CTF, 2).replace(b"numpy._core", b"numpy.core"))
    np.testing.assert_array_equal(read_arrays(tmp_path / "p.pkl")[0], CTF)


def test_a_pickle_never_runs_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    with pytest.raises(InputError, match="could run code"):
        read_arrays(dump(tmp_path / "p.pkl", MakesAFile()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("option", "content", "message"),
    [
        ("poses", ROTATIONS[:2], "has 2 rows, but .*a.mrcs holds 3 images"),
        ("ctf", CTF[:2], "has 2 rows, but .*a.mrcs holds 3 images"),
        ("poses", CTF, r"shape \(3, 9\), but poses"),
        ("poses", (ROTATIONS, SHIFTS[:2]), "but poses"),
        ("ctf", (ROTATIONS, SHIFTS), "but CTF parameters"),
        ("poses", ROTATIONS * [[[1]], [[2]], [[1]]], "row 2: the matrix is not a rotation"),
        ("poses", (ROTATIONS, SHIFTS * 4), "row 3: .* not a fraction of the box"),
        ("ctf", {"ctf": CTF}, "something other than NumPy arrays"),
        ("ctf", CTF.astype(object), "not of real numbers"),
    ],
)
def test_pickles_that_do_not_fit(tmp_path, write_stack, option, content, message):
    write_stack()
    with pytest.raises(InputError, match=f"p.pkl.*{message}"):
        read_particles(tmp_path / "a.mrcs", **{option: dump(tmp_path / "p.pkl", content)})


def test_a_truncated_pickle(tmp_path):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps(CTF)[:-30])
    with pytest.raises(InputError, match="p.pkl is not a pickle"):
        read_arrays(tmp_path / "p.pkl")
