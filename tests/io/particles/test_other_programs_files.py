"""Files as cryoDRGN, cryoSPARC's jobs with several classes, RELION's subtraction and EMDB leave them."""

import bz2
import gzip
import json
import pickle

import mrcfile
import numpy as np
import pyarrow
import pytest
import starfile
from scipy.spatial.transform import Rotation

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.maps import read_map, read_mask
from nuvit_hf.io.particles import holds_particles
from nuvit_hf.train.splits import held_out
from nuvit_hf.workflows import select

ROTATIONS = Rotation.random(5, rng=0).as_matrix()
BLOBS = {"uid": np.uint64([7, 8, 9]), "blob/path": [b"a.mrcs"] * 3, "blob/idx": [0, 1, 2], "blob/psize_A": [2.0] * 3}
POSES, SHIFTS = np.random.default_rng(0).normal(size=(3, 2, 3)), np.arange(12.0).reshape(3, 2, 2)
CLASSES = {
    "pose": POSES,
    "shift": SHIFTS,
    "psize_A": np.full((3, 2), 4.0),
    "class_posterior": np.array([[0.2, 0.8], [0.9, 0.1], [0.4, 0.6]]),
}


def dump(path, content):
    path.write_bytes(pickle.dumps(content))
    return path


def test_a_list_of_stacks_is_read_in_its_own_order(tmp_path, write_stack):
    images = np.concatenate([write_stack("set/z.mrcs", count=2), write_stack("set/parts/a.mrcs", count=3)])
    (listing := tmp_path / "set" / "all.txt").write_bytes(b"z.mrcs\r\nparts/a.mrcs \r\n\r\n")
    (notes := tmp_path / "set" / "notes.txt").write_text("Collected on Monday\n")
    dump(tmp_path / "set" / "poses.pkl", ROTATIONS)
    assert holds_particles(listing) and not holds_particles(notes)
    for path in (listing, listing.parent):
        particles = read_particles(path, indices=[1, 4])
        np.testing.assert_array_equal(particles.read_images([0, 1]), images[[1, 4]])
        np.testing.assert_array_equal(particles.rotations, ROTATIONS[[1, 4]])
        assert particles.file_length == 5
    notes.write_text("z.mrcs\nCollected on Monday\n")
    with pytest.raises(InputError, match="notes.txt lists 'Collected on Monday', which is no stack"):
        read_particles(notes)
    with pytest.raises(InputError, match="has 4 rows, but .*all.txt holds 5"):
        read_particles(listing, poses=dump(tmp_path / "short.pkl", ROTATIONS[:4]))


def test_pickles_replace_the_values_of_a_star_or_cs_file(tmp_path, write_stack, write_star, write_cs):
    write_stack()
    poses = dump(tmp_path / "p.pkl", (ROTATIONS[:3], np.tile([0.25, -0.125], (3, 1))))
    ctf = dump(tmp_path / "c.pkl", np.tile([16, 1.5, 2e4, 1.9e4, 10, 200, 2, 0.07, 0], (3, 1)))
    for path in (write_star(), write_cs("p.cs", BLOBS)):
        particles = read_particles(path, poses=poses, ctf=ctf)
        np.testing.assert_array_equal(particles.rotations, ROTATIONS[:3])
        assert (particles.shifts[0].tolist(), particles.pixel_size[0], particles.defocus_u[0]) == ([2, -1], 3, 2e4)
    assert read_particles(write_star(), poses=poses).defocus_u[0] == 15000
    assert read_particles(write_star(optics={"rlnImagePixelSize": None}), ctf=ctf).shifts[0].tolist() == [1, -1 / 3]


def test_a_missing_pixel_size_comes_from_each_stacks_header(write_stack, write_star):
    write_stack(pixel_size=2.0), write_stack("b.mrcs", pixel_size=0.5)
    star = write_star(optics={"rlnImagePixelSize": None}, rlnImageName=["1@a.mrcs", "1@b.mrcs", "2@a.mrcs"])
    particles = read_particles(star)
    assert (particles.pixel_size.tolist(), particles.shifts[:, 0].tolist()) == ([2, 0.5, 2], [1.5, 6, 1.5])
    write_stack("b.mrcs", pixel_size=1.0)
    with pytest.raises(InputError, match="lacks rlnImagePixelSize"):
        read_particles(star).require("poses")


@pytest.mark.parametrize(
    "fields",
    [
        {f"alignments3D_multi/{name}": x for name, x in (CLASSES | {"split": [0, 1, 1]}).items()},
        {f"alignments_class_{k}/{name}": x[:, k] for name, x in CLASSES.items() for k in (1, 0)},
    ],
)
def test_the_most_probable_class_gives_the_pose_before_any_that_was_passed_through(write_cs, fields):
    older = {"alignments3D/pose": np.ones((3, 3)), "alignments3D/class": [0, 0, 0], "alignments3D/psize_A": [1.0] * 3}
    write_cs("p_passthrough.cs", BLOBS | older)
    particles, best = read_particles(write_cs("p.cs", {"uid": BLOBS["uid"]} | fields)), ([0, 1, 2], [1, 0, 1])
    np.testing.assert_allclose(particles.rotations, Rotation.from_rotvec(POSES[best]).as_matrix().mT, atol=1e-6)
    np.testing.assert_allclose(particles.shifts, 2 * SHIFTS[best])
    assert particles.column("alignments3D/class").tolist() == [1, 0, 1]


def test_one_class_needs_no_posterior_and_a_classification_without_poses_keeps_the_consensus_ones(write_cs):
    expected = Rotation.from_rotvec(POSES[:, 0]).as_matrix().mT
    consensus = {"alignments3D/pose": POSES[:, 0], "alignments3D/class": [0, 0, 0]}
    for fields, classes in [
        ({"alignments_class_0/pose": POSES[:, 0]}, [0, 0, 0]),
        (consensus | {"alignments3D_multi/class_posterior": CLASSES["class_posterior"]}, [1, 0, 1]),
    ]:
        particles = read_particles(write_cs("p.cs", BLOBS | fields))
        np.testing.assert_allclose(particles.rotations, expected, atol=1e-6)
        assert particles.column("alignments3D/class").tolist() == classes


def test_a_compressed_cs_file_is_read_and_filtered_or_named(tmp_path):
    fields = {"uid": BLOBS["uid"], "blob/path": np.uint64([8, 1, 8]), "blob/idx": np.uint32([2, 0, 1])}
    fields["alignments3D/shift"] = SHIFTS[:, 0]
    layout = [["uid", "<u8"], ["blob/path", "|O"], ["blob/idx", "<u4"], ["alignments3D/shift", "<f8", [2]]]
    header = {"length": 3, "dtype": layout, "compression": "lz4", "compressed_fields": list(fields)[1:]}
    blocks = [json.dumps(header).encode(), fields["uid"].tobytes()]
    blocks += [pyarrow.compress(x.tobytes(), "lz4_raw", asbytes=True) for x in list(fields.values())[1:]]
    data = b"\x95CSDAT" + b"".join(len(x).to_bytes(4, "little") + x for x in blocks) + b"\0a.mrcs\0long.mrcs\0"
    (path := tmp_path / "p.cs").write_bytes(data)
    select(path, tmp_path / "kept.cs", indices=[1, 2])
    for particles in (read_particles(path, indices=[1, 2]), read_particles(tmp_path / "kept.cs")):
        assert (particles.image_path.tolist(), particles.image_index.tolist()) == (["a.mrcs", "long.mrcs"], [0, 1])
        np.testing.assert_array_equal(particles.shifts, SHIFTS[1:, 0])
    for length in (8, 250, len(data) - 30, len(data) - 3):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="p.cs is in cryosparc-tools' compressed format"):
            read_particles(path)


def test_copies_that_relion_expanded_and_subtracted_share_a_split_and_a_half(project, program):
    star = project(count=30, states=1)
    folder = star.parent
    star.write_text(star.read_text().replace("data_", "# version 30001\ndata_"))
    program("relion_particle_symmetry_expand", "--i", star.name, "--o", "expanded.star", "--sym", "C3", folder=folder)
    blocks = starfile.read(folder / "expanded.star")
    rows = blocks["particles"]
    originals = rows["rlnImageName"].to_numpy(str)
    # Subtraction gives each copy an image of its own, and keeps the name of the one that it came from.
    rows["rlnImageOriginalName"], rows["rlnImageName"] = originals, [f"{n + 1}@subtracted.mrcs" for n in range(90)]
    rows["rlnRandomSubset"] = np.arange(90) % 2 + 1
    starfile.write(blocks, folder / "subtracted.star")
    particles = read_particles(folder / "subtracted.star")
    same = originals[:, None] == originals
    assert same.sum() == 270
    np.testing.assert_array_equal(particles.independent_units[:, None] == particles.independent_units, same)
    for side in (particles.half_set, held_out(particles.independent_units, None, 0.3, 0)):
        assert (side[:, None] == side)[same].all() and 0 < side.mean() < 1


def test_copies_are_joined_by_either_name_but_not_by_a_placeholder(write_star, write_cs):
    names = {"rlnImageName": ["1@a", "2@a", "2@a", "3@a", "4@a"], "rlnImageOriginalName": ["5@b", "005@b", "6@b"]}
    names["rlnImageOriginalName"] += ["None", "None"]
    assert read_particles(write_star(**names)).independent_units.tolist() == [0, 0, 0, 1, 2]
    for sources, units in [([2**63 + 1, 2**63, 2**63 + 1], [0, 1, 0]), ([0, 0, 0], [0, 1, 2])]:
        particles = read_particles(write_cs("p.cs", BLOBS | {"sym_expand/src_uid": np.uint64(sources)}))
        assert particles.independent_units.tolist() == units


@pytest.mark.parametrize("packer", [gzip, bz2])
def test_compressed_maps_and_masks_are_read_but_not_damaged_ones_or_stacks(tmp_path, packer):
    density = np.random.default_rng(0).random((6, 6, 6), np.float32)
    mrcfile.write(tmp_path / "plain.mrc", density, voxel_size=1.5)
    data, path = (tmp_path / "plain.mrc").read_bytes(), tmp_path / "emd_1.map.gz"
    path.write_bytes(packer.compress(data))
    assert read_map(path).pixel_size == 1.5
    np.testing.assert_array_equal(read_map(path).density, density)
    np.testing.assert_allclose(read_mask(path, 6, 1.5), density, atol=1e-6)
    with pytest.raises(InputError, match="is compressed.*Unpack it"):
        read_particles(path.rename(tmp_path / "stack.mrcs"))
    for damaged, message in [
        (packer.compress(data)[:-200], "not a whole compressed map"),
        (packer.compress(data[:-200]), "not a whole compressed map"),
        (packer.compress(b"text"), "not a whole compressed map"),
        (packer.compress(np.int32([2000] * 3).tobytes() + data[12:]), "past the limit"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=message):
            read_map(path)
