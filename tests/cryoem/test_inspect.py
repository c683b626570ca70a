import mrcfile
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from nuvit_hf.io import InputError
from nuvit_hf.workflows import inspect

POSES, SHIFTS = ["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"], ["rlnOriginXAngst", "rlnOriginYAngst"]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(columns, change):
    def edit(table):
        table[columns] = change(table[columns].to_numpy())
        return table

    return edit


@pytest.mark.parametrize(("gain", "sign"), [(1.0, "light on dark"), (-1.0, "dark on light")])
def test_a_good_file_has_no_problem_and_its_sign_is_found(project, gain, sign):
    findings, picture = inspect(project(gain=gain))
    assert (findings.problems, findings.facts["Sign"], findings.facts["Pixel size"]) == ([], sign, "8 Å")
    assert picture.name == "particles-inspect.png" and Image.open(picture).height > 900


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (changed(POSES, lambda x: x[::-1]), "no better than random"),
        (
            changed(POSES, lambda x: Rotation.from_euler("ZYZ", x, True).inv().as_euler("ZYZ", True)),
            "inverted rotations",
        ),
        (changed(SHIFTS, np.negative), "reversed shifts"),
        (changed(["rlnDefocusU", "rlnDefocusV"], lambda x: x[::-1]), "CTFs fit the images no better"),
        (changed(["rlnDefocusU", "rlnDefocusV"], lambda x: x / 1e4), "looks like µm"),
        (lambda table: table.assign(rlnImageName="1@gone.mrcs"), "gone.mrcs"),
    ],
)
def test_a_mix_up_is_named(project, edit, message):
    problems = inspect(project(edit=edit))[0].problems
    assert len(problems) == 1 and message in problems[0]


@pytest.mark.parametrize(
    ("name", "fact", "expected"),
    [
        ("empiar_10076_7.star", "Sign", "dark on light"),
        ("empiar_10076_7.cs", "Sign", "dark on light"),
        ("empiar_10076_7.mrc", "Holds", "7 particles"),
        ("relion31.star", "Sign", "light on dark"),
        ("cryosparc_P12_J24_001_particles.cs", "Holds", "2,019 particles"),
        ("hand-vol.mrc", "Holds", "a map"),
    ],
)
def test_real_files(shared_data, name, fact, expected):
    assert expected in inspect(shared_data / "cryoem" / name)[0].facts[fact]


def test_a_map_as_emdb_serves_it(truth):
    with mrcfile.new("emd_1.map.gz", truth(0), compression="gzip") as mrc:
        mrc.voxel_size = 8
    assert inspect("emd_1.map.gz")[0].facts["Pixel size"] == "8 Å"


def test_an_image_and_its_picture_which_is_never_overwritten():
    np.save("scan.npy", np.where(np.eye(9, 12), np.nan, 1.5))
    findings, first = inspect("scan.npy")
    assert "12 × 9" in findings.facts["Holds"] and findings.problems == ["9 values are NaN or infinite. Replace them."]
    assert inspect("scan.npy")[1].name == "scan-inspect-2.png"
    with pytest.raises(InputError, match="already exists"):
        inspect("scan.npy", first)
