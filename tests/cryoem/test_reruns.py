"""A run knows its images, checks that it has room, and clears up after a kill."""

import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import mrcfile
import numpy as np
import psutil
import pytest
from typer.testing import CliRunner

from nuvit_hf.cli.main import app
from nuvit_hf.cryoem import phase_flips, stream
from nuvit_hf.cryoem.reconstruction import fitting
from nuvit_hf.io import InputError, Particles
from nuvit_hf.io.errors import OutOfMemoryError
from nuvit_hf.io.files import atomic_path
from nuvit_hf.workflows import analyze, backproject, inspect, predict, reconstruct, train, volumes

TINY = {
    "model": {"image_size": 16, "hidden_size": 16, "num_hidden_layers": 1, "num_volumes": 2},
    "training": {"epochs": 1, "batch_size": 128},
    "maps": {"num_changes": 2},
}
WRITER = """
import sys, time
from pathlib import Path
from nuvit_hf import workflows
from nuvit_hf.cli.main import main
from nuvit_hf.io.files import atomic_path

def write(first, second, **options):
    with atomic_path(first) as path:
        path.write_text("half")
        print(flush=True)
        time.sleep(60)

workflows.fsc = write
main()
"""


@pytest.fixture(scope="module")
def finished(project):
    """A project with its run in it. The particles are clean enough for the consensus to reach Nyquist."""
    star = project(count=300, states=1, noise=0.0002, body=np.array([[0, 0, 0], [2, 1, 0.0]]))
    reconstruct(star, star.parent / "run", TINY)
    return star.parent


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def change_one_pixel(folder):
    with mrcfile.mmap(folder / "stack.mrcs", "r+") as mrc:
        mrc.data[217, 20, 3] += 1e-4


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_a_finished_run_takes_a_copy_of_its_stack_but_not_a_changed_one(copied):
    assert reconstruct(copied, copied / "run", TINY)["tested_particles"] > 290
    change_one_pixel(copied)
    with pytest.raises(InputError, match=r"different run: image 218 .*stack.mrcs has changed"):
        reconstruct(copied, copied / "run", TINY)
    assert (copied / "run" / "z.npy").is_file()


def test_an_interrupted_run_refuses_a_changed_stack_and_resumes_once_it_is_restored(finished, copied, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "fit", interrupt)
        reconstruct(copied, copied / "new", TINY, analysis=False)
    change_one_pixel(copied)
    with pytest.raises(InputError, match="image 218 "):
        reconstruct(copied, copied / "new", TINY, analysis=False)
    assert (copied / "new" / "checkpoints" / "half_maps.safetensors").is_file()
    shutil.copyfile(finished / "stack.mrcs", copied / "stack.mrcs")
    reconstruct(copied, copied / "new", TINY, analysis=False)
    np.testing.assert_array_equal(np.load(copied / "new" / "z.npy"), np.load(finished / "run" / "z.npy"))


def test_a_classifier_knows_its_images_too_and_reads_a_list_of_stacks(project):
    star, recipe = project(count=300), {"model": {"token_kind": "spectral"}, "training": {"epochs": 1}}
    folder, run = star.parent, star.parent / "run"
    scores = train(star, run, recipe)
    (folder / "list.txt").write_text("stack.mrcs\nstack.mrcs\n")
    mrcfile.write(folder / "stack.mrcs", mrcfile.read(folder / "stack.mrcs"), overwrite=True, voxel_size=8)
    assert [x["label"] for x in predict(run, folder / "list.txt")] == 2 * [x["label"] for x in predict(run, star)]
    assert train(star, run, recipe) == scores
    change_one_pixel(folder)
    with pytest.raises(InputError, match="image 218 "):
        train(star, run, recipe)


def test_only_a_touched_stack_is_read_again(project, tmp_path, monkeypatch):
    star = project(count=300, states=1)
    reconstruct(star, tmp_path, TINY, analysis=False)
    for module in (stream, phase_flips):  # so that the samples leave some images out
        monkeypatch.setattr(module, "sample_rows", lambda rows, _: rows[:150])
    read, seen = Particles.read_blocks, set()
    monkeypatch.setattr(Particles, "read_blocks", lambda x, rows: seen.update(rows) or read(x, rows))
    reconstruct(star, tmp_path, TINY, analysis=False)
    assert len(seen) == 150
    star.with_name("stack.mrcs").touch()
    reconstruct(star, tmp_path, TINY, analysis=False)
    assert len(seen) == 300


@pytest.mark.parametrize("missing", [["analysis", "report.html"], ["report.html"], ["analysis/report.html"]])
def test_a_rerun_clears_leftovers_and_names_only_files_that_are_there(copied, missing):
    run = copied / "run"
    (run / ".partial-k1ll3d00").mkdir()
    for number, name in enumerate(missing):
        (run / name).rename(run / ".partial-k1ll3d00" / str(number))
    output = command("reconstruct", copied, "--out", run, "--recipe", run / "recipe.yaml")
    named = re.findall(r"^(?:Report|ChimeraX): (.*)", output, re.MULTILINE)
    assert len(named) == 2 and all((run / path).is_file() for path in named) and not list(run.glob(".partial-*"))


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_scratch_is_cleared_once_its_process_is_dead_and_not_before(tmp_path, stop):
    def write(name):
        with atomic_path(tmp_path / name) as path:
            path.write_text(name)

    (tmp_path / ".partial-resumable").mkdir()  # as a simulation keeps its progress
    arguments = [sys.executable, "-c", WRITER, "fsc", tmp_path / "theirs", "unused"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            write("first")
            assert len(list(tmp_path.glob(".partial-*/theirs"))) == 1
        finally:
            writer.send_signal(stop)
    assert len(list(tmp_path.glob(".partial-*/theirs"))) == (stop == signal.SIGKILL)
    write("second")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-resumable", "first", "second"]


def test_disk_and_memory_are_checked_before_anything_is_written(finished, tmp_path, monkeypatch):
    out, run = tmp_path / "out", finished / "run"
    jobs = [
        lambda: reconstruct(finished, out, TINY),
        lambda: analyze(run, out),
        lambda: backproject(finished, out),
        lambda: volumes(run, np.load(run / "z.npy")[:9], out),
    ]
    for job in jobs:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="its disk has room for"):
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
            job()
        with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="but can get 0.3 GB"):
            patch.setattr(psutil.Process, "rlimit", lambda *_: (3 * 10**8, -1))
            job()
    assert not list(tmp_path.iterdir())


def test_an_fsc_that_never_falls_is_said_to_reach_nyquist(finished, project, tmp_path):
    run = finished / "run"
    halves = [run / "half1.mrc", run / "half2.mrc"]
    assert command("fsc", *halves).count("reaches Nyquist") == 2
    assert "reaches Nyquist" in command("backproject", finished, "--out", tmp_path / "map")
    assert "reaches Nyquist" in (run / "report.html").read_text()
    assert "reaches Nyquist" in inspect(finished, tmp_path / "clean.png")[0].facts["Quick map"]
    mrcfile.write(tmp_path / "noise.mrc", np.random.default_rng(0).normal(size=(24,) * 3).astype("f4"), voxel_size=8)
    assert "Nyquist" not in command("fsc", halves[0], tmp_path / "noise.mrc")
