import mrcfile
import numpy as np
import pandas as pd
import pytest
import torch
from particle_projects import particle_arguments
from transformers import AutoImageProcessor, AutoModelForImageClassification

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.cryoem import class_volumes
from nuvit_hf.cryoem.source import ParticleSource
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.train import stages
from nuvit_hf.train.splits import training_splits
from nuvit_hf.workflows import evaluate, predict, train

QUICK = {"model": {"hidden_size": 24}, "training": {"epochs": 3, "batch_size": 32}}
POSES = ["rlnAngleRot", "rlnAngleTilt", "rlnAnglePsi"]


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    out, star = tmp_path_factory.mktemp("run"), project(states=3)
    return out, star, train(star, out, QUICK)


def test_slice_tokens_come_close_to_the_ceiling_on_unseen_particles(run, project):
    out, star, results = run
    assert evaluate(out, star) == {"split": "unseen", "count": pytest.approx(60, abs=2), **results["validation"]}
    unseen = project(states=3, count=300, seed=1)
    scores = evaluate(out, unseen.parent, true_volumes=unseen.parent / "truth")
    assert scores["split"] == "all" and scores["ceiling_accuracy"] >= scores["accuracy"] > 0.9


def test_the_ceiling_falls_with_the_signal(run, project):
    noisy = project(states=3, count=300, noise=0.4)
    assert 0.4 < evaluate(run[0], noisy, true_volumes=noisy.parent / "truth")["ceiling_accuracy"] < 0.8


def test_another_sign_and_scale_give_the_same_answers(run, project):
    plain, inverted = (predict(run[0], project(states=3, count=200, seed=2, gain=gain)) for gain in (1.0, -250.0))
    assert plain[4]["file"] == "5@stack.mrcs"
    assert np.mean([a["label"] == b["label"] for a, b in zip(plain, inverted, strict=True)]) > 0.98


def test_the_saved_model_takes_spectra_and_asks_for_poses(run, project):
    out, star, _ = run
    model, processor = AutoModelForImageClassification.from_pretrained(out), AutoImageProcessor.from_pretrained(out)
    particles = read_particles(star).subset(range(5))
    inputs = processor(particles.read_images(range(5)), **particle_arguments(particles))
    scores = model(**inputs).logits.softmax(1).max(1).values
    np.testing.assert_allclose(scores.detach(), [row["score"] for row in predict(out, star)[:5]], atol=1e-4)
    for call in (
        lambda: model(torch.zeros(1, 1, 24, 24)),
        lambda: processor(np.zeros((24, 24))),
        lambda: predict(out, project(count=20, edit=lambda table: table.drop(columns=POSES))),
    ):
        with pytest.raises(ValueError, match="each particle's pose and CTF"):
            call()


def without_poses(table):
    return table.drop(columns=POSES)


@pytest.fixture(scope="module")
def blind_run(project, tmp_path_factory):
    out, star = tmp_path_factory.mktemp("blind"), project(count=1500, noise=0.01, edit=without_poses)
    recipe = {"model": {"hidden_size": 48, "stem_size": 64}, "training": {"epochs": 8, "batch_size": 64}}
    return out, star, train(star, out, recipe)


def test_without_poses_spoke_tokens_learn_the_states(blind_run):
    config = AutoModelForImageClassification.from_pretrained(blind_run[0]).config
    assert (config.token_kind, config.find_centre) == ("spokes", False)
    assert blind_run[2]["validation"]["accuracy"] > 0.75


@pytest.mark.parametrize("kind", [{}, {"flipped": True}, {"premultiplied": True}])
def test_a_particle_is_centred_and_phase_flipped_once(project, blind_run, kind):
    """One round spot, however moved and defocused, comes out round about the middle, with no negative Fourier value."""
    star = project(count=30, noise=1e-5, body=np.zeros((1, 3)), edit=without_poses, **kind)
    processor = AutoImageProcessor.from_pretrained(blind_run[0])
    batch = next(ParticleSource(read_particles(star)).inputs([np.arange(30)], processor, torch.device("cpu")))
    images = batch["pixel_values"][:, 0].numpy()
    np.testing.assert_allclose(np.rot90(images, axes=(1, 2)), images, atol=0.01 * images.max())
    k = np.fft.fftfreq(24)
    spectra = (np.fft.fft2(images) * np.exp(2j * np.pi * 11.5 * (k[:, None] + k))).real
    assert spectra.min() > -0.01 * spectra.max()


def test_a_model_of_corrected_particles_takes_arrays_and_refuses_what_it_cannot_correct(blind_run, project):
    out, star, _ = blind_run
    model, processor = AutoModelForImageClassification.from_pretrained(out), AutoImageProcessor.from_pretrained(out)
    particles = read_particles(star).subset(range(5))
    images, arguments = particles.read_images(range(5)), particle_arguments(particles)
    scores = model(**processor(images, **arguments)).logits.softmax(1).max(1).values
    np.testing.assert_allclose(scores.detach(), [row["score"] for row in predict(out, star)[:5]], atol=1e-3)
    for call in (lambda: processor(images[0]), lambda: processor(images, **arguments | {"shifts": None})):
        with pytest.raises(ValueError, match="`shifts` and `ctf`"):
            call()
    for columns, setting in [
        (["rlnOriginXAngst", "rlnOriginYAngst"], "centre_by_shifts"),
        (["rlnDefocusU"], "flip_phases"),
    ]:
        with pytest.raises(InputError, match=f"lacks.*data.{setting}: false"):
            predict(out, project(count=20, edit=lambda table, columns=columns: table.drop(columns=POSES + columns)))


def test_with_no_shifts_and_no_ctf_the_images_alone_are_used(project, tmp_path):
    star = project(
        count=200, edit=lambda table: table[["rlnImageName", "rlnOpticsGroup"]].assign(kind=table.rlnDefocusU > 3e4)
    )
    recipe = {"model": {"image_size": 16, "hidden_size": 24}, "training": {"epochs": 1}}
    train(star, tmp_path / "run", recipe, label_column="kind")
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").config.find_centre
    mrcfile.write(tmp_path / "one.mrc", 40 * read_particles(star).read_images([3])[0] + 7)
    alone, in_stack = predict(tmp_path / "run", tmp_path / "one.mrc")[0], predict(tmp_path / "run", star)[3]
    assert alone["label"] == in_stack["label"] in ("True", "False")
    assert alone["score"] == pytest.approx(in_stack["score"], abs=1e-3)


def test_an_edited_training_file_is_still_scored_on_unseen_particles_and_is_another_run(run, project):
    out, _, _ = run
    assert evaluate(out, project(states=3, edit=lambda table: table[:0:-1]))["count"] < 65
    with pytest.raises(InputError, match="different run"):
        train(project(states=3, edit=lambda table: table.assign(rlnPhaseShift=90.0)), out, QUICK)


def test_poses_in_another_frame_are_refused(run, project):
    with pytest.raises(InputError, match="another frame"):
        predict(run[0], project(states=3, edit=lambda table: table.assign(rlnAngleRot=table.rlnAngleRot + 90)))


def test_a_2d_classification_has_no_poses(project):
    particles = read_particles(project(count=100, edit=lambda table: table.assign(rlnAngleRot=0.0, rlnAngleTilt=0.0)))
    assert ParticleSource(particles).survey(np.arange(100)).kind == "particles"


def test_segments_of_a_filament_stay_in_one_split(project):
    star = project(count=100, edit=lambda table: table.assign(rlnHelicalTubeID=table.index // 10))
    splits = training_splits(load_splits(star, ColumnChoice()), "data", None, 0)
    assert len(splits["validation"]) == 10 and len(set(splits["validation"].rows // 10)) == 1


def test_copies_of_an_image_stay_in_one_split(project):
    star = project(count=100, edit=lambda table: pd.concat([table] * 3))
    splits = training_splits(load_splits(star, ColumnChoice()), "data", None, 0)
    images = [set(split.rows % 100) for split in splits.values()]
    assert not images[0] & images[1] and len(images[1]) in (9, 10, 11)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table.drop(columns="rlnDefocusU"), "lacks rlnDefocusU"),
        (lambda table: table.drop(columns="rlnClassNumber"), "no column of labels"),
        (lambda table: table.assign(rlnClassNumber=1), "only the class '1'"),
        (lambda table: table.replace("7@stack.mrcs", "99@stack.mrcs"), "row 7: it asks for image 99"),
    ],
)
def test_bad_particles_stop_the_run_with_nothing_written(project, tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        train(project(count=40, edit=edit), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_volumes_resume_after_a_kill(run, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "NOTE_SECONDS", 0)
    difference, calls = class_volumes.class_difference, []

    def die_at_the_third(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return difference(*arguments)

    monkeypatch.setattr(class_volumes, "class_difference", die_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        train(run[1], tmp_path, QUICK)
    train(run[1], tmp_path, QUICK)
    assert len(calls) == 4
    assert (tmp_path / "model.safetensors").read_bytes() == (run[0] / "model.safetensors").read_bytes()


def test_fine_tuning_on_particles_without_shifts_finds_their_centres_and_names_a_partial_ctf(
    blind_run, project, tmp_path, caplog
):
    star = project(
        count=60, edit=lambda table: table.drop(columns=[*POSES, "rlnOriginXAngst", "rlnOriginYAngst", "rlnDefocusV"])
    )
    train(star, tmp_path / "run", {"training": {"epochs": 1}}, from_model=blind_run[0])
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").config.find_centre
    assert "not phase-flipped, since" in caplog.text and "lacks rlnDefocusV" in caplog.text
    with pytest.raises(InputError, match="only images of 24 pixels"):
        train(star, tmp_path / "larger", {"model": {"image_size": 32}}, from_model=blind_run[0])
    with pytest.raises(InputError, match="model.num_harmonics would be ignored"):
        train(star, tmp_path / "peaks", {"model": {"spoke_stem": "peaks", "num_harmonics": 3}})
