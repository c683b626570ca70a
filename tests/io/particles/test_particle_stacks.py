import pickle
import tracemalloc
from pathlib import Path

import mrcfile
import numpy as np
import pytest

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.particles import stacks


def test_shuffled_rows_pair_by_name_and_open_each_stack_once(write_star, write_stack, monkeypatch):
    images = np.concatenate([write_stack(f"{stack}.mrcs", count=20) for stack in range(10)])
    order = np.random.default_rng(1).permutation(200)
    particles = read_particles(write_star(rlnImageName=[f"{i % 20 + 1}@{i // 20}.mrcs" for i in order]))
    particles.check_stacks()
    opened, open_file = [], Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: opened.append(path) or open_file(path, mode))
    rows = [*range(199, -1, -1), 7, 7]
    np.testing.assert_array_equal(particles.read_images(rows), images[order[rows]])
    assert len(opened) == 10


def test_streaming_holds_one_block_at_a_time(tmp_path, write_stack, monkeypatch):
    monkeypatch.setattr(stacks, "BLOCK_BYTES", 7 * 4 * 64**2)
    images, order = write_stack(count=400, box=64), np.random.default_rng(2).permutation(400)
    particles = read_particles(tmp_path / "a.mrcs")
    np.testing.assert_array_equal(particles.read_images(order[:300]), images[order[:300]])
    particles.read_spectra([0], 4)
    tracemalloc.start()
    try:
        particles.read_spectra(order, 4)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 5


def test_a_stack_that_changes_during_a_run(tmp_path, write_stack):
    write_stack()
    particles = read_particles(tmp_path / "a.mrcs")
    write_stack(count=2)
    with pytest.raises(InputError, match="a.mrcs became shorter"):
        particles.read_images([2])
    (tmp_path / "a.mrcs").unlink()
    with pytest.raises(InputError, match="a.mrcs can no longer be read"):
        particles.read_images([0])


def test_paths_start_from_a_project_folder_above_and_data_dir_wins(tmp_path, write_star, write_stack):
    path = write_star("Refine3D/job9/run_data.star", rlnImageName=["2@Extract/job7/a.mrcs"])
    in_project, moved = write_stack("Extract/job7/a.mrcs"), write_stack("scratch/a.mrcs")
    np.testing.assert_array_equal(read_particles(path).read_images([0]), in_project[[1]])
    np.testing.assert_array_equal(read_particles(path, data_dir=tmp_path / "scratch").read_images([0]), moved[[1]])


def test_an_absolute_path_from_another_machine_is_found_beside_the_file(write_star, write_stack):
    images = write_stack("job7/a.mrcs")
    particles = read_particles(write_star(rlnImageName=["3@/no/such/project/job7/a.mrcs"]))
    np.testing.assert_array_equal(particles.read_images([0]), images[[2]])


def test_two_stacks_with_one_file_name_are_never_confused(write_star, write_stack):
    write_stack()
    particles = read_particles(write_star(rlnImageName=["1@job1/a.mrcs", "1@job2/a.mrcs"]))
    with pytest.raises(InputError, match="job1/a.mrcs was not found"):
        particles.check_stacks()


def test_a_missing_stack_lists_the_paths_tried(tmp_path, write_star, write_stack):
    write_stack()
    (tmp_path / "b.mrcs").symlink_to(tmp_path / "gone")
    particles = read_particles(write_star(rlnImageName=["1@a.mrcs", "1@b.mrcs"]))
    with pytest.raises(InputError, match="particle row 2: The stack b.mrcs was not found. Pass --data-dir") as error:
        particles.check_stacks()
    assert f"{tmp_path / 'b.mrcs'} (a broken link)\n  {tmp_path.parent / 'b.mrcs'}" in str(error.value)


def test_the_box_comes_from_the_stack_when_the_file_has_none(write_star, write_stack):
    path = write_star(optics={"rlnImageSize": None})
    particles = read_particles(path)
    assert particles.box_size is None and particles.field_of_view_angstrom is None
    with pytest.raises(InputError, match="was not found"):
        particles.read_spectra([0], 4)
    write_stack(box=6)
    assert read_particles(path).field_of_view_angstrom == 12


@pytest.mark.parametrize("use", [lambda p: p.check_stacks(), lambda p: p.read_images([2])], ids=["check", "read"])
@pytest.mark.parametrize(
    ("shape", "kept", "message"),
    [
        ((2, 8, 8), None, r"row 3: it asks for image 3 \(counting from 1\) of .*a.mrcs, which holds 2"),
        ((3, 6, 6), None, "the box should be 8 pixels, but .*a.mrcs has 6"),
        ((3, 6, 8), None, "8 × 6 pixels, but particles are square"),
        ((3, 8, 8), -1, "a.mrcs is truncated: .*1,792 bytes.* 1,791 bytes"),
        ((3, 8, 8), 100, "a.mrcs has no valid MRC header"),
    ],
)
def test_a_stack_that_does_not_fit(tmp_path, write_star, write_stack, use, shape, kept, message):
    write_stack(images=np.ones(shape, np.float32))
    (tmp_path / "a.mrcs").write_bytes((tmp_path / "a.mrcs").read_bytes()[:kept])
    with pytest.raises(InputError, match=f"particles.star, particle .*{message}"):
        use(read_particles(write_star()))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "holds NaN"), (-np.inf, "holds NaN"), (0, "is constant")])
def test_an_unusable_image_is_named(write_star, write_stack, value, message):
    images = write_stack()
    images[1] = 0
    images[1, 2, 3] = value
    write_stack(images=images)
    particles = read_particles(write_star(rlnImageName=["3@a.mrcs", "1@a.mrcs", "2@a.mrcs"]))
    particles.read_spectra([0, 1], 4)
    with pytest.raises(InputError, match=rf"row 3: image 2 \(counting from 1\) of .*a.mrcs {message}"):
        particles.read_spectra([2, 0, 1], 4)


@pytest.mark.parametrize("dtype", ["i1", "<i2", "<u2", "<f2", "<f4", ">f4", ">i2"])
def test_every_real_mode_and_byte_order_with_an_extended_header(tmp_path, dtype):
    images = (np.arange(128).reshape(2, 8, 8) - (0 if "u" in dtype else 60)).astype(dtype)
    with mrcfile.new(tmp_path / "a.mrcs", images) as mrc:
        mrc.set_extended_header(np.zeros(100, "V1"))
    found = read_particles(tmp_path / "a.mrcs").read_images([1, 0])
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, images[::-1])


def test_complex_images_are_refused(tmp_path):
    mrcfile.write(tmp_path / "a.mrcs", np.ones((2, 8, 8), np.complex64))
    with pytest.raises(InputError, match="MRC mode 4"):
        read_particles(tmp_path / "a.mrcs")


def test_a_stack_of_one_image(write_star, write_stack):
    image = write_stack(images=np.eye(8, dtype=np.float32))
    particles = read_particles(write_star(rlnImageName=["1@a.mrcs"]))
    np.testing.assert_array_equal(particles.read_images([0]), [image])
    assert particles.read_images([]).shape == (0, 8, 8)


def test_an_image_past_4_gib_in_a_sparse_file(tmp_path):
    with mrcfile.new_mmap(tmp_path / "a.mrcs", (17000, 256, 256), mrc_mode=2) as mrc:
        mrc.data[-1] = np.eye(256)
    np.testing.assert_array_equal(read_particles(tmp_path / "a.mrcs").read_images([16999])[0], np.eye(256))


def test_particles_can_be_sent_to_a_worker_process(write_star, write_stack):
    images = write_stack()
    particles = read_particles(write_star()).subset([2])
    particles.check_stacks()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(particles)).read_images([0]), images[[2]])
