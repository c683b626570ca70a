import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import starfile
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf.cryoem.reconstruction.saved import describe_file
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.workflows import select

HEAD = b"\xef\xbb\xbf# caf\xe9\ndata_particles\nloop_\n_rlnImageName #1\n_note #2\n# the first\n"
TAIL = b"\n# version 30001\ndata_after\nloop_\n_a\n1\n2"
SPELLINGS = [
    b"%d@a.mrcs  1.50\n",
    b"\t%d@a.mrcs\t'a #b' # why\r\n",
    b'%d@a.mrcs # wrapped\n  "c d"\n',
    b"%d@a.mrcs x#y \n",
]
TEN = {"rlnImageName": [f"{n}@a.mrcs" for n in range(1, 11)], "rlnAngleRot": np.arange(10.0)}


def listing(folder):
    return sorted(folder.rglob("*"))


@given(st.lists(st.tuples(st.sampled_from(SPELLINGS), st.sampled_from([b"", b" \n", b" # note\n"]), st.booleans())))
def test_only_the_dropped_rows_bytes_go(rows):
    rows = [*rows, (SPELLINGS[0], b"", True)][::-1] if len(rows) % 2 else [*rows, (SPELLINGS[0], b"", True)]

    def text(everything):
        body = (row % number * (keep or everything) + gap for number, (row, gap, keep) in enumerate(rows, 1))
        return HEAD + b"".join(body) + TAIL

    with tempfile.TemporaryDirectory() as name:
        original, out = Path(name, "all.star"), Path(name, "some.star")
        original.write_bytes(text(True))
        select(original, out, indices=[keep for *_, keep in rows])
        assert out.read_bytes() == text(False)


@pytest.mark.parametrize(
    ("text", "row"),
    [("data_\n_rlnImageName 2@a.mrcs\n", 0), ("data_\nloop_ _rlnImageName 1@a.mrcs\n2@a.mrcs", 1)],
)
def test_rows_on_the_labels_line(tmp_path, text, row):
    (tmp_path / "all.star").write_text(text)
    select(tmp_path / "all.star", tmp_path / "one.star", indices=[row])
    assert read_particles(tmp_path / "one.star").image_index.tolist() == [1]


@pytest.mark.parametrize("name", ["relion31.6opticsgroups.star", "relion5.star", "empiar_10076_7.star"])
def test_real_star_files(shared_data, tmp_path, name):
    original = shared_data / "cryoem" / name
    select(original, tmp_path / name, indices=[5, 1, 4])
    before, after = (starfile.read(path, always_dict=True) for path in (original, tmp_path / name))
    block = list(before)[-1]
    before[block] = before[block].iloc[[1, 4, 5]].reset_index(drop=True)
    assert list(after) == list(before)
    for key in before:
        pd.testing.assert_frame_equal(after[key], before[key])


def test_a_real_cs_file(shared_data, tmp_path):
    original = shared_data / "cryoem" / "cryosparc_P12_J24_001_particles.cs"
    select(original, tmp_path / "rest.cs", indices=range(3, 2019), complement=True)
    before, after = np.load(original), np.load(tmp_path / "rest.cs")
    assert after.dtype == before.dtype and after.tobytes() == before[:3].tobytes()


def test_the_passthrough_file_is_filtered_too(write_cs, tmp_path):
    uids = np.array([2**63 + 5, 7, 2**63 + 6], np.uint64)
    original = write_cs("J1_particles.cs", {"uid": uids, "alignments3D/pose": np.eye(3)})
    blobs = {"uid": uids[::-1], "blob/path": [b">a.mrc"] * 3, "blob/idx": [2, 1, 0]}
    passthrough = write_cs("J1_passthrough_particles.cs", blobs)
    for name, rows in {"a.cs": [0, 1], "same.cs": [0, 1], "all.cs": [0, 1, 2]}.items():
        select(original, tmp_path / name, indices=rows)
        assert read_particles(tmp_path / name).image_index.tolist() == rows
    assert np.load(tmp_path / "a_passthrough.cs").tobytes() == np.load(passthrough)[1:].tobytes()
    assert read_particles(original).source.passthrough == passthrough


def test_written_indices_mean_the_first_file(write_star, tmp_path):
    original = write_star(**TEN)
    select(original, tmp_path / "odd.star", indices=[1, 3, 5, 7, 9])
    twice = select(tmp_path / "odd.star", tmp_path / "twice.star", indices=[1, 3], complement=True)
    with pytest.raises(InputError, match="is a subset, .* whose row 0 is not among"):
        select(tmp_path / "odd.star", tmp_path / "own_rows.star", indices=[0, 1])
    assert np.load(twice["files"]["indices"]).tolist() == [5, 7, 9]
    select(original, tmp_path / "once.star", indices=twice["files"]["indices"])
    assert (tmp_path / "once.star").read_bytes() == (tmp_path / "twice.star").read_bytes()


def test_a_subset_outside_the_project_is_told_where_its_stacks_are(write_star, write_stack, tmp_path):
    images = write_stack("project/Extract/a.mrcs")
    original = write_star("project/Refine3D/run_data.star", rlnImageName=[f"{n}@Extract/a.mrcs" for n in (1, 2, 3)])
    for name, needed in {"project/Select/s.star": None, "elsewhere/s.star": (tmp_path / "project").resolve()}.items():
        assert select(original, tmp_path / name, indices=[2])["data_dir"] == needed
        np.testing.assert_array_equal(read_particles(tmp_path / name, data_dir=needed).read_images([0]), images[2:])


def test_a_bare_stack_gives_indices_alone(write_stack, tmp_path):
    write_stack()
    with pytest.raises(InputError, match="bare stack"):
        select(tmp_path / "a.mrcs", tmp_path / "b.mrcs", indices=[1])
    select(tmp_path / "a.mrcs", tmp_path / "rest.npy", indices=[1], complement=True)
    assert np.load(tmp_path / "rest.npy").tolist() == [0, 2]


@pytest.fixture
def run(write_star, tmp_path):
    """A run on six of ten rows."""
    folder, rows = tmp_path / "run", [1, 2, 4, 6, 8, 9]
    (folder / "analysis").mkdir(parents=True)
    record = {"particle_file": describe_file(read_particles(write_star(**TEN), indices=rows))}
    (folder / "run.json").write_text(json.dumps(record))
    np.save(folder / "indices.npy", rows)
    np.save(folder / "analysis" / "clusters.npy", [1, 2, 3, 1, 2, 3])
    np.save(folder / "analysis" / "outlier_scores.npy", [0.0, 5, 3, -1, 1, 4])
    return folder


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"clusters": [1, 3]}, [1, 4, 6, 9]),
        ({"max_outlier_score": 3}, [1, 4, 6, 8]),
        ({"max_outlier_score": 0}, [1, 6]),
        ({"clusters": [2], "max_outlier_score": 3}, [8]),
        ({"clusters": [2], "complement": True}, [1, 4, 6, 9]),
        ({"indices": [0, 2, 9], "complement": True}, [1, 4, 6, 8]),
    ],
)
def test_selecting_by_a_run(run, tmp_path, options, rows):
    result = select(tmp_path / "particles.star", tmp_path / "s.star", run=run, **options)
    assert starfile.read(tmp_path / "s.star")["particles"]["rlnAngleRot"].tolist() == rows
    assert np.load(result["files"]["indices"]).tolist() == rows and result["total"] == 10


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("new/s.star", {"indices": [10]}, "run from 0 to 9"),
        ("new/s.star", {"clusters": [4]}, "no cluster 4. Choose from 1 to 3"),
        ("new/s.star", {"max_outlier_score": -2}, "None of the 6 particles"),
        ("new/s.star", {"complement": True}, "complement is empty"),
        ("new/s.star", {"run": None, "clusters": [1]}, "Add --run"),
        ("new/s.star", {"run": None}, "Nothing says"),
        ("new/s.cs", {}, r"must end in \.star"),
        ("particles.star", {}, "already exists"),
        ("taken.star", {}, r"indices\.npy already exists"),
    ],
)
def test_bad_selections_write_nothing(run, tmp_path, name, options, message):
    (tmp_path / "taken.star.indices.npy").touch()
    before = listing(tmp_path)
    with pytest.raises(InputError, match=message):
        select(tmp_path / "particles.star", tmp_path / name, **{"run": run} | options)
    assert listing(tmp_path) == before


def test_another_file_than_the_runs_is_refused(run, write_star, tmp_path):
    other = write_star("other.star", **TEN | {"rlnAngleRot": np.arange(10.0)[::-1]})
    with pytest.raises(InputError, match="not the particle file of"):
        select(other, tmp_path / "s.star", run=run, clusters=[1])
    assert not list(tmp_path.glob("s.*"))


def test_a_runs_indices_count_the_original_in_a_subset_too(run, tmp_path):
    subset = select(tmp_path / "particles.star", tmp_path / "own.star", run=run)["files"]["subset"]
    record = {"particle_file": describe_file(read_particles(subset))}
    (run / "run.json").write_text(json.dumps(record))
    wanted = np.load(run / "indices.npy")[-2:]
    written = select(subset, tmp_path / "s.star", run=run, indices=wanted)["files"]
    assert np.load(written["indices"]).tolist() == sorted(wanted)


def test_the_command_needs_no_torch(run, tmp_path):
    script = "import sys, nuvit_hf.cli.main as cli; cli.app(standalone_mode=False); assert 'torch' not in sys.modules"
    arguments = ["select", "particles.star", "--run", "run", "--cluster", "1", "--cluster", "2", "--out", "s.star"]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=tmp_path, text=True)
    assert output.startswith("Kept 4 of 10 particles.")
