"""Stacks that were phase-flipped, in files that do not say so. RELION writes some of them, and maps them too."""

import json
import shutil

import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
from particle_projects import particle_arguments
from transformers import AutoImageProcessor, AutoModelForPreTraining

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.workflows import backproject, embed, inspect, predict, reconstruct, train

SAID = "were phase-flipped, which"
TINY = {
    "model": {"image_size": 24, "hidden_size": 16, "num_hidden_layers": 1, "num_volumes": 2},
    "training": {"epochs": 1, "batch_size": 128},
}


def marked(star, flag):
    """Copy a STAR file with another mark, or as RELION leaves it: with none."""
    blocks, out = starfile.read(star), star.with_name(f"marked_{flag}.star")
    blocks["optics"] = blocks["optics"].drop(columns="rlnCtfDataArePhaseFlipped")
    if flag is not None:
        blocks["optics"]["rlnCtfDataArePhaseFlipped"] = flag
    starfile.write(blocks, out)
    return out


def mapped(star, out, **options):
    backproject(star, out, **options)
    return mrcfile.read(out / "map.mrc")


def correlation(first, second, lowest=0.0, highest=0.5):
    """Correlate two maps within a band, in cycles per voxel."""
    radii = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(len(first))] * 3), axis=0)
    first, second = (np.fft.fftn(x)[(radii > lowest) & (radii < highest)] for x in (first, second))
    return np.vdot(first, second).real / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.fixture(scope="module")
def flipped(project):
    """The same flipped stack, with its mark and without."""
    star = project(count=400, noise=0.01, flipped=True)
    return star, marked(star, None)


@pytest.mark.parametrize("flip", [False, True])
def test_relions_projections_give_the_true_map_and_relions_own(project, program, truth, tmp_path, caplog, flip):
    star = marked(project(count=500, states=1), None)
    folder = star.parent
    star.write_text(star.read_text().replace("data_", "# version 30001\ndata_"))
    projecting = ["--i", "truth/volume_001.mrc", "--ang", star.name, "--o", "relion", "--ctf", "--angpix", 8]
    program("relion_project", *projecting, *["--ctf_phase_flip"] * flip, folder=folder)
    mapping = ["--i", "relion.star", "--o", "relion.mrc", "--ctf", *["--ctf_phase_flipped"] * flip]
    program("relion_reconstruct", *mapping, folder=folder)
    assert "PhaseFlipped" not in (folder / "relion.star").read_text()

    ours = mapped(folder / "relion.star", tmp_path / "out")
    for reference in (truth(0), mrcfile.read(folder / "relion.mrc")):
        assert correlation(ours, reference) > 0.98 and correlation(ours, reference, 0.3, 0.42) > 0.9
    assert (SAID in caplog.text) == flip == json.loads((tmp_path / "out" / "results.json").read_text())["phase_flipped"]


def test_real_particles_of_a_narrow_range_of_defocus(shared_data, tmp_path, caplog):
    folder = shutil.copytree(shared_data / "betagal", tmp_path / "project", copy_function=shutil.copyfile)
    plain = mapped(folder, tmp_path / "plain")
    assert "phase-flipped" not in caplog.text
    rows = starfile.read(folder / "particles.star")["particles"]
    y, x = np.meshgrid(*[np.fft.fftfreq(64, 3.54)] * 2, indexing="ij")
    for row in rows.itertuples():
        number, stack = row.rlnImageName.split("@")
        swing = np.cos(2 * (np.arctan2(y, x) - np.radians(row.rlnDefocusAngle))) * (row.rlnDefocusU - row.rlnDefocusV)
        s2, defocus = x**2 + y**2, (row.rlnDefocusU + row.rlnDefocusV + swing) / 2
        signs = np.sign(np.sin(np.pi * 0.025079 * s2 * (defocus - 0.7e7 * 0.025079**2 * s2) + np.arcsin(0.1)))
        with mrcfile.mmap(folder / stack, "r+") as mrc:
            mrc.data[int(number) - 1] = np.fft.ifft2(np.fft.fft2(mrc.data[int(number) - 1]) * signs).real
    assert correlation(mapped(folder, tmp_path / "flipped"), plain, 0.25, 0.4) > 0.97 and SAID in caplog.text


def test_a_few_particles_are_judged_by_their_whole_file_or_left_in_stated_doubt(flipped, project, tmp_path, caplog):
    expected, found = (mapped(star, tmp_path / star.stem, indices=np.arange(12)) for star in flipped)
    np.testing.assert_array_equal(found, expected)
    assert caplog.text.count(SAID) == 1 and "too few" not in caplog.text
    backproject(project(count=12), tmp_path / "few")
    assert "too few" in caplog.text and "set rlnCtfDataArePhaseFlipped" in caplog.text


def test_a_false_mark_is_overruled(project, tmp_path, caplog):
    star = project(count=300, noise=0.01)
    np.testing.assert_array_equal(mapped(marked(star, 1), tmp_path / "marked"), mapped(star, tmp_path / "plain"))
    assert "wrongly marked" in caplog.text


def test_one_flipped_optics_group_of_two(flipped, project, tmp_path, caplog):
    stars = [flipped[0], project(count=300, noise=0.01, seed=1)]
    blocks = [starfile.read(star) for star in stars]
    for group, (star, own) in enumerate(zip(stars, blocks, strict=True), 1):
        own["particles"]["rlnImageName"] = own["particles"]["rlnImageName"].str.replace("@", f"@{star.parent}/")
        own["particles"]["rlnOpticsGroup"] = own["optics"]["rlnOpticsGroup"] = group
    starfile.write({name: pd.concat([x[name] for x in blocks]) for name in blocks[0]}, both := tmp_path / "both.star")
    np.testing.assert_array_equal(mapped(marked(both, None), tmp_path / "found"), mapped(both, tmp_path / "expected"))
    assert f"400 of the images {SAID}" in caplog.text


def test_inspect_says_so(flipped, tmp_path):
    findings = inspect(flipped[1], tmp_path / "picture.png")[0]
    assert not findings.problems and SAID in findings.notes[0]


def test_a_reconstruction_and_every_way_to_embed_agree_with_the_marked_file(flipped, tmp_path, caplog):
    for star in flipped:
        reconstruct(star, run := tmp_path / star.stem, TINY | {"maps": {"num_changes": 2}}, analysis=False)
    latents = np.load(tmp_path / flipped[0].stem / "z.npy")
    np.testing.assert_array_equal(np.load(run / "z.npy"), latents)
    np.testing.assert_allclose(embed(run, flipped[1]), latents, atol=1e-4)
    assert caplog.text.count(SAID) == 2

    blocks = starfile.read(flipped[1])
    starfile.write(blocks | {"particles": blocks["particles"][:12]}, few := flipped[1].with_name("few.star"))
    np.testing.assert_allclose(embed(run, few), latents[:12], atol=1e-4)
    assert "flipped, like the training data" in caplog.text

    particles, processor = read_particles(few), AutoImageProcessor.from_pretrained(run)
    images, arguments = particles.read_images(range(12)), particle_arguments(particles)
    found = AutoModelForPreTraining.from_pretrained(run)(**processor(images, **arguments)).latents
    np.testing.assert_allclose(found.detach(), latents[:12], atol=1e-4)
    arguments["ctf"]["ctf_phase_flipped"] = False
    assert processor(images, **arguments)["ctf"].min() < 0


def test_a_classifier_trains_and_predicts_as_with_the_marked_file(flipped, tmp_path, caplog):
    for star in flipped:
        train(star, tmp_path / star.stem, TINY)
    expected, found = (predict(tmp_path / star.stem, star) for star in flipped)
    assert found == expected and caplog.text.count(SAID) == 2


@pytest.mark.parametrize(
    ("count", "columns", "change", "message"),
    [
        (100, ["rlnOriginXAngst", "rlnOriginYAngst"], np.negative, "reversed shifts"),
        (600, ["rlnDefocusU", "rlnDefocusV"], np.flipud, "CTFs fit the images no better"),
    ],
)
def test_backproject_stops_at_other_mix_ups_unless_told(project, tmp_path, count, columns, change, message):
    star = project(count=count, noise=0.02, edit=lambda x: x.assign(**{y: change(x[y].to_numpy()) for y in columns}))
    with pytest.raises(InputError, match=f"{message}.*--no-check-poses"):
        backproject(star, tmp_path / "out")
    assert backproject(star, tmp_path / "out", check_poses=False)["particles"] == count
