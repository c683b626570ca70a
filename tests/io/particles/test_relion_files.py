import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io import particles as particle_files
from nuvit_hf.io.particles.rotations import from_euler_angles

STAR = """data_optics
loop_
_rlnOpticsGroup #1
_rlnImagePixelSize #2
4 2.0
data_particles
loop_
_rlnImageName #1
_rlnOpticsGroup #2
_rlnDefocusU #3
_rlnMicrographName #4
2@a.mrcs 4 15000.5 data_1/m.mrc
1@b.mrcs 4 9000 data_1/n.mrc
"""
SPELLINGS = {
    "plain": STAR,
    "crlf": STAR.replace("\n", "\r\n"),
    "bom": "\ufeff" + STAR,
    "tabs": STAR.replace(" ", "\t"),
    "indented and padded": STAR.replace("\n", " \t\n  "),
    "blank lines": STAR.replace("\n", "\n\n \n"),
    "comment lines": STAR.replace("\n", "\n # Jo's data_set, 5\" loop_\n"),
    "comments after values": STAR.replace("\n", " # it's fine\n"),
    "upper-case keywords": re.sub(r"data_[op]\w+|loop_|_rln\w+", lambda match: match[0].upper(), STAR),
    "no final newline": STAR.rstrip(),
    "no column numbers": re.sub(r" #\d", "", STAR),
    "double quotes": re.sub(r"(\S+\.mrcs?)", r'"\1"', STAR),
    "single quotes": re.sub(r"(\S+\.mrcs?)", r"'\1'", STAR),
    "exponents": STAR.replace("15000.5", "+1.50005E+04").replace("2@", "000002@").replace(" 4 ", " 4.000 "),
    "rows over two lines": STAR.replace(" data_1", "\n data_1").replace("data_1", "'data_1").replace("mrc\n", "mrc'\n"),
    "optics as pairs": "data_optics\n_rlnOpticsGroup 4\n_rlnImagePixelSize 2.0\n" + STAR[STAR.index("data_p") :],
    "optics last": STAR[STAR.index("data_p") :] + STAR[: STAR.index("data_p")],
    "other blocks": "data_general\n_rlnTomoSubTomosAre2DStacks 0\ndata_empty\n" + STAR,
}


def read_text(tmp_path, text):
    (tmp_path / "p.STAR").write_bytes(text.encode())
    return read_particles(tmp_path / "p.STAR")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_values(tmp_path, spelling):
    particles = read_text(tmp_path, SPELLINGS[spelling])
    assert particles.image_index.tolist() == [1, 0]
    assert particles.image_path.tolist() == ["a.mrcs", "b.mrcs"]
    assert particles.defocus_u.tolist() == [15000.5, 9000]
    assert particles.pixel_size.tolist() == [2, 2]
    assert particles.column("rlnMicrographName").tolist() == ["data_1/m.mrc", "data_1/n.mrc"]


@pytest.mark.parametrize(
    ("written", "path"),
    [('"2@my # é.mrcs"', "my # é.mrcs"), ("2@grid#3.mrcs", "grid#3.mrcs"), ("2@Jo's@x.mrcs", "Jo's@x.mrcs")],
)
def test_paths_may_hold_spaces_and_punctuation(tmp_path, written, path):
    assert read_text(tmp_path, STAR.replace("2@a.mrcs", written)).image_path[0] == path


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a STAR file"),
        (STAR[:-16], r"row 2 \(starting '1@b.mrcs'\) has 3 values for 4 columns"),
        (STAR.replace("15000.5 ", ""), "row 1 .* has 3 values for 4 columns"),
        (STAR.replace("n.mrc", "n 2.mrc"), "row 2 .* has 5 values for 4 columns"),
        (STAR.replace("2@a", '"2@a'), "never closed"),
        (STAR.replace("9000", "9000,5"), "particle row 2: rlnDefocusU is '9000,5', which is not a number"),
        (STAR.replace("1@b", "0@b"), "particle row 2: rlnImageName is '0@b.mrcs'.*counting from 1"),
        (STAR.replace("1@b", "b"), "particle row 2: rlnImageName is 'b.mrcs'"),
        (STAR.replace("4 9000", "7 9000"), r"particle row 2: rlnOpticsGroup is 7, but data_optics has only \[4\]"),
        (STAR.replace("4 2.0", "4 2.0\n4 3.0"), "repeats an rlnOpticsGroup"),
        (STAR.replace("_rlnDefocusU", "_rlnImageName"), "lists the column rlnImageName twice"),
        (STAR.replace("_rlnDefocusU", "_rlnOriginX"), "only one of rlnOriginX and rlnOriginY"),
        (STAR.replace("_rlnImageName", "_rlnOther"), "block with the column rlnImageName"),
        (STAR.replace("_rlnMicrographName", "_rlnTomoName"), "tilt series"),
        (STAR[: STAR.index("2@")], "lists no particles"),
        (STAR + STAR, "two blocks named data_optics"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=f"p.STAR.*{message}"):
        read_text(tmp_path, text)


@given(st.lists(st.floats(-720, 720), min_size=3, max_size=3))
def test_euler_angles_are_the_transposed_intrinsic_zyz_rotation(angles):
    expected = Rotation.from_euler("ZYZ", angles, degrees=True).as_matrix().T
    np.testing.assert_allclose(from_euler_angles(np.array([angles]))[0], expected, atol=1e-12)


def test_optics_groups_join_on_their_number(write_star):
    optics = {"rlnOpticsGroup": [7, 2], "rlnImagePixelSize": [1.0, 4.0], "rlnCtfDataAreCtfPremultiplied": [1, 0]}
    path = write_star(optics=optics, rlnOpticsGroup=[2, 7, 2], rlnCtfBfactor=[0, 5, 9], rlnCtfScalefactor=[1, 0.5, 2])
    particles = read_particles(path)
    assert particles.shifts.tolist() == [[0.75, -0.25], [3, -1], [0.75, -0.25]]
    assert particles.optics_group.tolist() == [2, 7, 2]
    assert particles.ctf_premultiplied.tolist() == [False, True, False]
    assert (particles.ctf_bfactor.tolist(), particles.ctf_scale.tolist()) == ([0, 5, 9], [1, 0.5, 2])


def test_copies_of_an_image_share_an_id_and_a_half_set(write_star):
    names = ["1@a.mrcs", "1@b.mrcs", "000001@a.mrcs", "2@a.mrcs"]
    particles = read_particles(write_star(rlnImageName=names, rlnRandomSubset=[2, 1, 1, 1]))
    assert particles.image_ids[0] == particles.image_ids[2]
    assert len(set(particles.image_ids)) == 3
    assert particles.half_set.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("random_subset", [None, 0, 1])
def test_a_file_without_both_halves_has_no_half_sets(write_star, random_subset):
    assert read_particles(write_star(rlnRandomSubset=random_subset)).half_set is None


@pytest.mark.parametrize("bfactor", [np.arange(12.0), np.arange(12) // 4], ids=["per particle", "per micrograph"])
def test_named_groups_of_single_particles_are_not_a_tilt_series(write_star, bfactor):
    groups = [f"group_{row // 4}" for row in range(12)]
    names = [f"{row + 1}@a.mrcs" for row in range(12)]
    path = write_star(rlnImageName=names, rlnGroupName=groups, rlnMicrographName=groups, rlnCtfBfactor=bfactor)
    assert len(read_particles(path)) == 12


def test_require_names_every_missing_column_at_once(write_star):
    particles = read_particles(write_star(optics={"rlnVoltage": None}, rlnDefocusV=None, rlnAngleRot=None))
    particles.require("pixel_size")
    with pytest.raises(InputError, match="particles.star lacks rlnAngleRot.*, rlnDefocusV, rlnVoltage. Use"):
        particles.require("poses", "ctf")


def test_shifts_in_angstrom_are_not_dropped_for_want_of_a_pixel_size(write_star):
    with pytest.raises(InputError, match="lacks rlnImagePixelSize"):
        read_particles(write_star(optics={"rlnImagePixelSize": None})).require("poses")


@pytest.mark.parametrize(
    ("column", "value", "need"),
    [
        ("rlnDefocusU", "nan", "ctf"),
        ("rlnAngleTilt", "-nan", "poses"),
        ("rlnOriginYAngst", "inf", "poses"),
        ("rlnVoltage", "300000", "ctf"),
        ("rlnImagePixelSize", "0", "pixel_size"),
    ],
)
def test_require_names_the_file_row_of_an_unusable_value(write_star, column, value, need):
    particles = read_particles(write_star(**{column: ["200", "200", value]}))
    particles.subset([0, 1]).require(need)
    with pytest.raises(InputError, match=f"particle row 3: .*{column[:10]}"):
        particles.subset([2, 0]).require(need)


def test_2d_class_alignments_are_not_poses(write_star):
    names = [f"{row + 1}@a.mrcs" for row in range(100)]
    path = write_star(rlnImageName=names, rlnAngleRot=0, rlnAngleTilt=0, rlnAnglePsi=np.arange(100))
    with pytest.raises(InputError, match="same view"):
        read_particles(path).require("poses")


def test_columns_and_subsets(write_star):
    particles = read_particles(write_star(rlnClassNumber=[5, 6, 7], rlnDefocusU=[1, 2, 3]))
    subset = particles.subset([2, 0, 1]).subset(np.array([True, True, False]))
    assert (subset.rows.tolist(), subset.defocus_u.tolist()) == ([2, 0], [3, 1])
    assert subset.column("_RLNclassnumber").tolist() == [7, 5]
    assert subset.column("rlnVoltage").tolist() == [300, 300]
    with pytest.raises(InputError, match="no column rlnClass. Choose one of: rlnImageName, .*rlnClassNumber"):
        subset.column("rlnClass")
    with pytest.raises(InputError, match="no particle 2"):
        subset.subset([2])


def test_a_folder_gives_its_one_obvious_file(tmp_path, write_star, write_stack):
    with pytest.raises(InputError, match="holds no particle file"):
        read_particles(tmp_path)
    write_stack("a.MRCS")
    assert read_particles(tmp_path).path.name == "a.MRCS"
    assert write_star("x.star") == read_particles(tmp_path).path
    write_star("y.star")
    with pytest.raises(InputError, match=r"2 particle files \(x.star, y.star\)"):
        read_particles(tmp_path)
    assert write_star("particles.star") == read_particles(tmp_path).path


def test_wrong_paths_and_options(tmp_path, write_star, monkeypatch):
    path = write_star()
    with pytest.raises(InputError, match="absent.star cannot be read: No such file"):
        read_particles(tmp_path / "absent.star")
    with pytest.raises(InputError, match="is not a particle file"):
        read_particles(write_star("particles.txt"))
    for option, message in {"data_dir": "not a folder", "poses": "absent can", "passthrough": "goes with a"}.items():
        with pytest.raises(InputError, match=message):
            read_particles(path, **{option: tmp_path / "absent"})
    monkeypatch.setattr(particle_files, "MAX_STAR_BYTES", 100)
    with pytest.raises(InputError, match="past the limit"):
        read_particles(path)


def test_importing_the_readers_loads_nothing_heavy():
    code = "import sys, nuvit_hf.io; print(sorted({'torch', 'pandas', 'scipy', 'starfile'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_chosen_particles_keep_their_rows(write_star, write_stack):
    images = write_stack()
    particles = read_particles(write_star(), indices=[2, 0])
    assert particles.rows.tolist() == [0, 2] and particles.file_length == 3
    np.testing.assert_array_equal(particles.read_images([0, 1]), images[[0, 2]])
