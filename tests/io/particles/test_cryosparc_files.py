import numpy as np
import pytest

from nuvit_hf.io import InputError, read_particles

UIDS = np.array([2**64 - 1, 5, 2**64 - 2], dtype=np.uint64)  # equal if they ever pass through floats
BLOBS = {
    "uid": UIDS,
    "blob/path": [b">a.mrcs", b"a.mrcs", b">a.mrcs"],
    "blob/idx": [2, 0, 1],
    "blob/shape": [[8, 8]] * 3,
    "blob/psize_A": [2.0] * 3,
}
POSES = {
    "uid": UIDS[[1, 2, 0]],
    "alignments3D/pose": [[0, 0, 0], [0, 0, 0], [0, 0, np.pi / 2]],
    "alignments3D/shift": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
    "alignments3D/psize_A": [4.0] * 3,
    "blob/psize_A": [9.0] * 3,
}


def test_poses_come_from_the_passthrough_file_by_uid(tmp_path, write_cs):
    write_cs("extracted_particles.cs", BLOBS)
    write_cs("J2_passthrough_particles.cs", POSES)
    write_cs("J2_passthrough_particles_rejected.cs", POSES | {"uid": np.arange(3, dtype=np.uint64)})
    write_cs("J2_passthrough_micrographs.cs", {"uid": UIDS[:0]})
    particles = read_particles(tmp_path)
    assert particles.pixel_size.tolist() == [2, 2, 2]
    assert particles.shifts.tolist() == [[10, 12], [2, 4], [6, 8]]  # aligned at twice the images' pixel size
    np.testing.assert_allclose(particles.rotations[0], [[0, 1, 0], [-1, 0, 0], [0, 0, 1]], atol=1e-12)
    assert particles.column("uid").tolist() == UIDS.tolist()
    assert particles.column("BLOB/PATH").tolist() == [">a.mrcs", "a.mrcs", ">a.mrcs"]


def test_two_passthrough_files_that_fit_need_a_choice(write_cs):
    path, chosen = write_cs("p.cs", BLOBS), write_cs("a_passthrough.cs", POSES)
    write_cs("b_passthrough.cs", POSES)
    with pytest.raises(InputError, match="a_passthrough.cs, b_passthrough.cs. Choose one with --passthrough"):
        read_particles(path)
    read_particles(path, passthrough=chosen).require("poses")


def test_a_passthrough_file_of_another_job_is_refused(write_cs):
    other = write_cs("other.cs", POSES | {"uid": UIDS[[0, 1, 1]]})
    with pytest.raises(InputError, match=f"p.cs, particle row 3: uid {2**64 - 2} is not in .*other.cs"):
        read_particles(write_cs("p.cs", BLOBS), passthrough=other)


def test_thousands_of_fields(write_cs):
    extra = {f"components_mode_{mode}/value": [mode, 0, 0] for mode in range(3000)}
    assert read_particles(write_cs("p.cs", BLOBS | extra)).column("components_mode_2999/value")[0] == 2999


def test_the_sign_applies_to_spectra_and_not_to_images(write_cs, write_stack):
    images = write_stack()[[2, 0, 1]]
    particles = read_particles(write_cs("p.cs", BLOBS | {"blob/sign": [-1.0, 1.0, -1.0]}))
    np.testing.assert_array_equal(particles.read_images(range(3)), images)
    means = particles.read_spectra([1, 2], 4)[:, 0, 0] / 8
    np.testing.assert_allclose(means, [images[1].mean(), -images[2].mean()], atol=1e-6)


@pytest.mark.parametrize(("stored", "scale"), [([1, 0.5, 2], [1, 0.5, 2]), ([0.0] * 3, None)])
def test_ctf_scale_and_bfactor(write_cs, stored, scale):
    particles = read_particles(write_cs("p.cs", BLOBS | {"ctf/scale": stored, "ctf/bfactor": [0, 10, 20]}))
    np.testing.assert_equal(particles.ctf_scale, scale)
    assert particles.ctf_bfactor.tolist() == [0, 10, 20]


@pytest.mark.parametrize("kept", [0, 40, -10])
def test_a_truncated_file(write_cs, kept):
    path = write_cs("p.cs", BLOBS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="p.cs is truncated"):
        read_particles(path)


def test_a_file_without_images_points_to_the_passthrough(write_cs):
    with pytest.raises(InputError, match="no blob/path.*passthrough"):
        read_particles(write_cs("p.cs", POSES))


def test_a_2d_classifications_shifts_are_read_unless_there_are_3d_ones(write_cs):
    flat = {"alignments2D/shift": [[1.0, -2], [3, 4], [0, 5]], "alignments2D/psize_A": [6.0] * 3}
    particles = read_particles(write_cs("p.cs", BLOBS | flat))
    assert particles.rotations is None and particles.shifts.tolist() == [[3, -6], [9, 12], [0, 15]]
    with_poses = read_particles(write_cs("q.cs", BLOBS | POSES | flat))
    assert with_poses.shifts.tolist() == read_particles(write_cs("r.cs", BLOBS | POSES)).shifts.tolist()
