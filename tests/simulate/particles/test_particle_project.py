import io
import shutil
import tracemalloc
from types import SimpleNamespace

import mrcfile
import numpy as np
import pytest
import typer
from particle_oracle import LOPSIDED, Project, write_pdb
from typer.testing import CliRunner

from nuvit_hf.cli.simulate import particles
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.simulate.particles import microscope
from nuvit_hf.simulate.particles import project as relion_project
from nuvit_hf.simulate.particles.project import RelionProject
from nuvit_hf.workflows import simulate_particles

HINGE = {"preset": "hinge", "moving": "A:4-5", "hinge": "A:1", "states": 3}


def test_the_project_is_balanced_shuffled_and_read_back_by_read_particles(simulate, monkeypatch):
    whole = simulate(count=61, **HINGE)
    monkeypatch.setattr(relion_project, "IMAGES_PER_STACK", 20)
    project = simulate(count=61, **HINGE)
    np.testing.assert_array_equal(project.images, whole.images)
    stacks = list(project.folder.glob("stacks/*.mrcs"))
    assert len(stacks) == 4
    assert all(mrcfile.validate(stack, io.StringIO()) for stack in stacks)

    rows = project.rows
    assert np.bincount(rows.rlnClassNumber).tolist() == [0, 21, 20, 20]
    assert len(set(np.diff(rows.rlnClassNumber))) == 5
    assert np.bincount(rows.rlnRandomSubset).tolist() == [0, 31, 30]
    assert ((rows.rlnDefocusU + rows.rlnDefocusV) / 2).between(8e3, 3e4).all()
    assert (rows.rlnDefocusU > rows.rlnDefocusV).all()
    assert project.record["simulated"] is True
    assert "/" not in (project.folder / "simulation.json").read_text()

    read = read_particles(project.folder / "particles.star")
    np.testing.assert_allclose(read.rotations, project.truth["rotations"], atol=1e-5)
    np.testing.assert_array_equal(read.read_images([60, 3]), project.images[[60, 3]])


def test_a_stopped_run_resumes_to_the_same_project(lopsided, tmp_path, monkeypatch):
    options = {"count": 30, "box_size": 8, "junk": 0.2, **HINGE}
    expected = Project(simulate_particles(lopsided, tmp_path / "whole", **options))
    write_images, written = RelionProject.write_images, []

    def stop_at_the_third_batch(project, rows, images):
        written.append(len(rows))
        if len(written) == 3:
            raise KeyboardInterrupt
        write_images(project, rows, images)

    monkeypatch.setattr(RelionProject, "write_images", stop_at_the_third_batch)
    with pytest.raises(KeyboardInterrupt):
        simulate_particles(lopsided, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="unfinished simulation"):
        simulate_particles(lopsided, tmp_path / "out", seed=1, **options)

    resumed = Project(simulate_particles(lopsided, tmp_path / "out", **options))
    np.testing.assert_allclose(resumed.images, expected.images, atol=1e-5)
    assert sum(written) - written[2] == 30
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]
    names = sorted(path.name for path in resumed.folder.iterdir())
    assert names == ["particles.star", "simulation.json", "stacks", "truth"]


def test_memory_stays_far_below_the_size_of_the_stack(lopsided, tmp_path, monkeypatch):
    monkeypatch.setattr(microscope, "PIXELS_PER_BATCH", 50 * 48**2)
    tracemalloc.start()
    try:
        simulate_particles(lopsided, tmp_path / "out", count=2500, box_size=48)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * (tmp_path / "out" / "stacks" / "particles_0001.mrcs").stat().st_size


def test_the_command_passes_on_every_option(lopsided, tmp_path):
    app = typer.Typer()
    app.command()(particles)
    options = {
        "count": 5,
        "box_size": 8,
        "snr": 2,
        "seed": 3,
        "pixel_size": 11,
        "b_factor": 90,
        "max_shift": 4,
        **HINGE,
    }
    options |= {"swing": 20, "noise_colour": 1, "noise_box_size": 10, "pose_error": 6, "junk": 0.4}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    paths = [str(lopsided), "--out", str(tmp_path), "--junk-structure", str(lopsided)]
    result = CliRunner().invoke(app, [*paths, *flags, "--contrast", "0.7", "1.3"])
    assert result.exit_code == 0, result.output
    project = Project(tmp_path / "particles.star")
    assert project.record["settings"] == {
        **options,
        "contrast": [0.7, 1.3],
        "linker": None,
        "align": False,
        "ice": 0,
        "shares": None,
    }
    assert project.record["junk_structure"]["name"] == lopsided.name
    np.testing.assert_array_equal(np.isnan(project.truth["hinge_angle_degrees"]), project.rows.rlnClassNumber == 0)


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ([], {}, "0 structures"),
        (["absent.pdb"], {}, "absent.pdb does not exist"),
        (["folder"], {}, "folder is not a structure"),
        (["empty.pdb"], {}, "empty.pdb holds no atoms"),
        (["broken.cif"], {}, "broken.cif cannot be read"),
        (["nan.pdb"], {}, "nan.pdb has atoms whose coordinates"),
        (["unscaled.mrc"], {}, "unscaled.mrc has no pixel size"),
        (["negative.mrc"], {}, "negative.mrc has no positive density"),
        (["good.pdb", "negative.mrc"], {}, "no common density scale"),
        (["negative.mrc"], {"preset": "hinge"}, "one PDB or mmCIF file"),
        (["good.pdb"], {"preset": "hinge"}, "good.pdb: 'L' in --moving selects no atoms. Its chains are A"),
        (["good.pdb"], {**HINGE, "hinge": "A:40"}, "in --hinge selects no atoms"),
        (["good.pdb"], {**HINGE, "moving": "A/1"}, "is not a selection"),
        (["good.pdb"], {**HINGE, "moving": "A"}, "nothing to stay in place"),
        (["good.pdb"], {**HINGE, "hinge": "A:4-5"}, "lie on one line"),
        (["good.pdb"], {"preset": "linker", "moving": "A:1-2", "linker": "A:3"}, "not a peptide"),
        (["good.pdb"], {"pixel_size": 0.5}, "good.pdb needs a box"),
        (["good.pdb"], {"preset": "ring"}, "Choose one of"),
        (["good.pdb"], {"swing": 10}, "does not apply to the mixture"),
        (["good.pdb"], {"count": 10**8}, "from 1 to 10,000,000"),
        (["good.pdb"], {"snr": float("nan")}, "--snr is nan"),
        (["good.pdb"], {"box_size": 33}, "even"),
        (["good.pdb"], {"noise_box_size": 32}, "cannot be cropped to 64"),
        (["good.pdb"], {"contrast": (1.3, 0.7)}, "--contrast"),
        (["good.pdb"], {"junk_structure": "good.pdb"}, "--junk is 0"),
        (["good.pdb"], {"junk_structure": ".", "junk": 0.1}, "is a folder"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, monkeypatch, names, options, message):
    monkeypatch.chdir(tmp_path)
    write_pdb(tmp_path / "good.pdb", LOPSIDED)
    write_pdb(tmp_path / "nan.pdb", LOPSIDED * np.nan)
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.pdb").write_text("END\n")
    (tmp_path / "broken.cif").write_text("<html>Not found</html>")
    mrcfile.write(tmp_path / "unscaled.mrc", np.ones((4, 4, 4), "float32"))
    mrcfile.write(tmp_path / "negative.mrc", -np.ones((4, 4, 4), "float32"), voxel_size=2)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        simulate_particles(names, "out", **options)
    assert set(tmp_path.iterdir()) == before


def test_existing_files_are_kept(lopsided, tmp_path):
    (tmp_path / "particles.star").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        simulate_particles(lopsided, tmp_path)
    assert (tmp_path / "particles.star").read_text() == "mine"


def test_a_full_disk_is_refused_at_once(lopsided, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**8))
    with pytest.raises(InputError, match="needs 0.2 GB, but its disk has 0.1 GB free"):
        simulate_particles(lopsided, tmp_path / "out", count=10_000, box_size=64)
