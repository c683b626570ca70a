import json
import logging
import traceback
from functools import partial
from pathlib import Path

import mrcfile
import numpy as np
import pytest
import torch
import yaml
from particle_projects import particle_arguments
from safetensors.torch import load_file
from transformers import AutoImageProcessor, AutoModelForPreTraining

from nuvit_hf.cryoem.reconstruction.scores import cluster_scores, ring_scores
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError, Particles, read_particles
from nuvit_hf.train import stages
from nuvit_hf.workflows import embed, evaluate, fsc, predict, reconstruction, volumes

QUICK = {
    "model": {"image_size": 16, "hidden_size": 24, "num_hidden_layers": 1, "num_volumes": 5},
    "training": {"epochs": 6, "batch_size": 64},
    "maps": {"num_changes": 6},
}
ONE_STEP = QUICK | {"training": {"epochs": 0.1, "batch_size": 16}}
reconstruct = partial(reconstruction.reconstruct, analysis=False)


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    out, star = tmp_path_factory.mktemp("run"), project(states=3, count=1500, gain=-1.0)
    return out, star, reconstruct(star, out, QUICK)


def test_states_are_found_and_unseen_particles_get_their_true_maps(run, project, truth, tmp_path):
    out, _, results = run
    assert results["latent_axes"] == 2 and [x["clusters"] for x in results["states"]] == [1, 1, 1]
    assert results["variability_found"] and not results["light_on_dark"]
    unseen = project(states=3, count=200, seed=1)
    scores = evaluate(out, unseen, true_volumes=unseen.parent / "truth")
    assert scores["ari"] > 0.85 and scores["fsc_auc"] > scores["consensus_fsc_auc"] + 0.01

    labels, z = read_particles(unseen).column("rlnClassNumber"), embed(out, unseen, tmp_path / "z.npy")
    np.savetxt(tmp_path / "z.txt", [np.median(z[labels == label], 0) for label in (3, 1, 2)])
    paths = volumes(out, tmp_path / "z.txt", tmp_path / "maps")
    assert paths == sorted((tmp_path / "maps").iterdir())
    for path, state in zip(paths, (2, 0, 1), strict=True):
        with mrcfile.open(path) as mrc:
            assert mrc.voxel_size.x == 8
            assert np.linalg.norm(mrc.data - truth(state)) < 0.25 * np.linalg.norm(truth(state))


def test_prototypes_draw_each_species_to_one_place(run, tmp_path):
    star = run[1]
    reconstruct(star, tmp_path, QUICK | {"maps": {"num_changes": 6, "num_prototypes": 6}})
    np.testing.assert_allclose(embed(tmp_path, star), np.load(tmp_path / "z.npy"), atol=1e-3)
    labels = read_particles(star).column("rlnClassNumber")
    sharp, plain = (np.load(folder / "z.npy") for folder in (tmp_path, run[0]))
    assert cluster_scores(sharp, labels)["ari"] > 0.95
    assert sharp[labels == 1].var(0).sum() < plain[labels == 1].var(0).sum() / 2


def test_the_run_folder_is_a_model(run):
    out, star, _ = run
    model = AutoModelForPreTraining.from_pretrained(out)
    particles = read_particles(star).subset(range(70))
    inputs = AutoImageProcessor.from_pretrained(out)(particles.read_images(range(70)), **particle_arguments(particles))
    outputs = model(**inputs)
    np.testing.assert_allclose(outputs.latents.detach(), np.load(out / "z.npy")[:70], atol=1e-4)
    assert outputs.loss < 0
    assert fsc(out / "half1.mrc", out / "half2.mrc", mask=out / "mask.mrc")["resolution_0.5"] < 25
    with pytest.raises(InputError, match="needs a NUViTForImageClassification"):
        predict(out, star)


def test_a_rigid_molecule_gets_no_states_despite_pose_errors_and_a_mask_that_cuts_it(project, tmp_path):
    mrcfile.write(
        tmp_path / "half.mrc", np.pad(np.ones((12, 12, 8), np.float32), [(6, 6), (6, 6), (11, 5)]), voxel_size=8
    )
    star = project(states=1, count=1500, pose_error=2.0)
    results = reconstruct(star, tmp_path / "run", QUICK, mask=tmp_path / "half.mrc")
    assert not results["variability_found"]
    for path in volumes(tmp_path / "run", np.load(tmp_path / "run" / "z.npy")[:2], tmp_path / "maps"):
        np.testing.assert_allclose(mrcfile.read(path), mrcfile.read(tmp_path / "run" / "consensus.mrc"), atol=1e-7)


def test_a_focus_mask_holds_the_rest_rigid(run, tmp_path):
    focus = np.zeros((24, 24, 24), np.float32)
    focus[:, :, :10] = 1
    mrcfile.write(tmp_path / "focus.mrc", focus, voxel_size=8)
    reconstruct(run[1], tmp_path / "run", QUICK, mask=run[0] / "mask.mrc", focus_mask=tmp_path / "focus.mrc")
    paths = volumes(tmp_path / "run", np.load(tmp_path / "run" / "z.npy")[:10], tmp_path / "maps")
    spread = np.std([mrcfile.read(path) for path in paths], 0)
    assert spread[:, :, 10:].max() < 1e-6 and spread.max() > 0.01


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("cryobench-igg1d", {}),
        ("cryobench-tomotwin", {"grid_kind": "cartesian"}),
        ("empiar-10076", {"token_kind": "pixels", "patch_size": 16}),
        ("empiar-10028", {}),
    ],
)
def test_the_papers_set_ups_train_with_an_encoder_blind_to_poses(run, tmp_path, name, encoder):
    paper = yaml.safe_load((Path(__file__).parents[2] / "training" / "paper" / f"{name}.yaml").read_text())
    small = QUICK["model"] | {"patch_size": 8, "decoder_size": 16} | encoder
    small |= {} if "token_kind" in encoder else {"num_shells": 16, "num_angles": 16}
    training = paper["training"] | ONE_STEP["training"]
    reconstruct(run[1], tmp_path, QUICK | {"model": paper["model"] | small, "training": training}, analysis=False)
    loaded = AutoModelForPreTraining.from_pretrained(tmp_path)
    spectra, ctf = torch.randn(2, 89, 2), torch.randn(2, 89)
    first, second = (loaded(spectra, ctf, torch.linalg.qr(torch.randn(2, 3, 3)).Q) for _ in range(2))
    assert first.latents.equal(second.latents) and first.loss != second.loss


@pytest.mark.parametrize("gain", [0.01, 100.0])
def test_the_papers_decoder_learns_the_states_in_any_units_and_loads_as_saved(project, tmp_path, gain):
    star = project(states=3, count=1500, noise=0.012, gain=gain)
    model = QUICK["model"] | {"decoder_kind": "coordinates"}
    reconstruct(star, tmp_path, QUICK | {"model": model, "training": {"epochs": 12, "batch_size": 64}})
    scores = evaluate(tmp_path, star, true_volumes=star.parent / "truth")
    assert scores["ari"] > 0.7 and scores["fsc_auc"] > scores["consensus_fsc_auc"] + 0.01
    saved = load_file(tmp_path / "model.safetensors")
    loaded = AutoModelForPreTraining.from_pretrained(tmp_path).decoder.state_dict(prefix="decoder.")
    assert all(saved[name].equal(tensor) for name, tensor in loaded.items())


def test_a_run_killed_in_each_long_stage_resumes_within_it(run, tmp_path, monkeypatch, caplog):
    """Each pass over the 1,500 particles takes two chunks. Every attempt dies on the second chunk of a new stage."""
    monkeypatch.setattr(stages, "SAVE_SECONDS", 0)
    read, passes = ParticleStream.batches, []

    def batches(stream, chunks, box_size):
        passes.append([len(rows) for rows in chunks] if box_size == 24 else None)
        yield from read(stream, chunks[:1], box_size)
        if len(chunks) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(ParticleStream, "batches", batches)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            reconstruct(run[1], tmp_path, QUICK)
    with caplog.at_level(logging.INFO, "nuvit_hf"):
        assert reconstruct(run[1], tmp_path, QUICK) == run[2]
    check, thumbnails = [1500], [1500]
    assert list(filter(None, passes)) == [check, [750, 750], [750], [675, 675], [675], [150], thumbnails]
    assert "Resuming from step 132" in caplog.text
    assert (tmp_path / "model.safetensors").read_bytes() == (run[0] / "model.safetensors").read_bytes()


def test_every_image_is_read_twice_besides_a_few_samples(run, tmp_path, monkeypatch):
    read, counts = Particles.read_blocks, np.zeros(1500, int)

    def counted(particles, positions):
        if not {"calibrated", "check_sample", "_thumbnails"} & {frame.name for frame in traceback.extract_stack()}:
            np.add.at(counts, positions, 1)
        return read(particles, positions)

    monkeypatch.setattr(Particles, "read_blocks", counted)
    for _ in range(2):  # the second call finds the run finished
        reconstruct(run[1], tmp_path, ONE_STEP | {"maps": {"num_changes": 2, "num_prototypes": 3}})
    assert set(counts) == {2}


def test_two_processes_give_the_latents_maps_and_verdict_that_one_does(run, launch, tmp_path):
    arguments = [run[1], "--out", tmp_path / "run", "--recipe", run[0] / "recipe.yaml", "--no-analysis"]
    assert launch("accelerate", "reconstruct", *arguments).count("Latents:") == 1
    assert json.loads((tmp_path / "run" / "run.json").read_text())["hardware"].startswith("2 × ")
    np.testing.assert_allclose(np.load(tmp_path / "run" / "z.npy"), np.load(run[0] / "z.npy"), atol=0.01)
    results = json.loads((tmp_path / "run" / "run.json").read_text())["results"]
    assert [x["population"] for x in results.pop("states")] == pytest.approx(
        [x["population"] for x in run[2]["states"]], abs=1e-3
    )
    assert results == {
        name: pytest.approx(x, rel=0.01) if isinstance(x, float) else x
        for name, x in run[2].items()
        if name != "states"
    }
    z = np.load(run[0] / "z.npy")[:3]
    shared, alone = (volumes(x, z, tmp_path / name) for x, name in [(tmp_path / "run", "shared"), (run[0], "alone")])
    np.testing.assert_allclose(*([mrcfile.read(path) for path in paths] for paths in (shared, alone)), atol=1e-3)


def test_a_diverging_loss_stops_the_run_and_frees_its_folder(run, tmp_path):
    with pytest.raises(InputError, match="loss diverged"):
        reconstruct(run[1], tmp_path, QUICK | {"training": {"learning_rate": 1e6}})
    assert not any(tmp_path.iterdir())


def test_bad_input_is_refused_before_training(project, run, tmp_path):
    spoiled = project(count=120)
    with mrcfile.open(spoiled.parent / "stack.mrcs", "r+") as mrc:
        mrc.data[57, 3, 3] = np.nan
    mrcfile.write(tmp_path / "empty.mrc", np.zeros((24,) * 3, np.float32), voxel_size=8)
    mrcfile.write(tmp_path / "wide.mrc", np.ones((24,) * 3, np.float32), voxel_size=40)
    mrcfile.write(tmp_path / "corner.mrc", np.pad(np.ones((2,) * 3, np.float32), (0, 22)), voxel_size=8)
    for star, options, message in [
        (project(count=99), {}, "has 99 particles"),
        (project(count=120, edit=lambda table: table.drop(columns="rlnAngleTilt")), {}, "rlnAngleTilt"),
        (
            project(
                edit=lambda table: table.assign(
                    rlnOriginXAngst=-table.rlnOriginXAngst, rlnOriginYAngst=-table.rlnOriginYAngst
                )
            ),
            {},
            "reversed shifts",
        ),
        (spoiled, {}, "image 58 .* holds NaN"),
        (run[1], {"indices": [0, 1500]}, "index 1500"),
        (run[1], {"indices": []}, "selects no particles"),
        (run[1], {"indices": np.arange(99)}, "selection from .* has 99 particles"),
        (run[1], {"mask": tmp_path / "empty.mrc"}, "empty mask"),
        (run[1], {"mask": tmp_path / "wide.mrc"}, "does not fit the data"),
        (run[1], {"focus_mask": tmp_path / "corner.mrc"}, "lies outside the molecule"),
    ]:
        with pytest.raises(InputError, match=message):
            reconstruct(star, tmp_path / "run", **options)
        assert not (tmp_path / "run").exists()


def test_bad_latents_and_existing_files_are_refused(run, tmp_path):
    out, star, results = run
    for z, message in [(np.zeros((2, 17)), "rows of"), (np.full((1, results["latent_axes"]), np.nan), "row 1 is NaN")]:
        with pytest.raises(InputError, match=message):
            volumes(out, z, tmp_path / "maps")
    with pytest.raises(InputError, match="already exists"):
        embed(out, star, out / "z.npy")
    assert not (tmp_path / "maps").exists()


def test_fsc_refuses_maps_that_cannot_be_compared(run, tmp_path):
    consensus = mrcfile.read(run[0] / "consensus.mrc")
    mrcfile.write(tmp_path / "finer.mrc", consensus, voxel_size=4)
    mrcfile.write(tmp_path / "zero.mrc", 0 * consensus, voxel_size=8)
    for name, message in [("finer.mrc", "same grid"), ("zero.mrc", "empty or constant")]:
        with pytest.raises(InputError, match=message):
            fsc(run[0] / "consensus.mrc", tmp_path / name)


def test_latent_scores_tell_a_ring_from_a_folded_one():
    angle = np.random.default_rng(0).uniform(0, 360, 400)
    ring = np.stack([np.cos(np.radians(angle)), np.sin(np.radians(angle))], 1)
    whole, folded = ring_scores(3 * ring, angle), ring_scores(ring[:, :1], angle)
    assert whole["trustworthiness"] == whole["continuity"] == 1 and whole["neighbour_angle"] < 2
    assert folded["trustworthiness"] < 0.85 < 0.95 < folded["continuity"]
    labels = np.arange(400) % 4
    assert cluster_scores(ring + 9.0 * labels[:, None], labels) == {"ari": 1, "ami": 1}
    assert abs(cluster_scores(ring, labels)["ari"]) < 0.02


def test_spoke_tokens_find_the_states_without_seeing_a_pose(project, tmp_path):
    star = project(count=1500, noise=0.02)
    model = {"token_kind": "spokes", "image_size": 16, "num_volumes": 3, "latent_size": 2, "hidden_size": 48}
    recipe = {
        "model": model | {"stem_size": 64},
        "training": {"epochs": 10, "batch_size": 64, "learning_rate": 0.012},
        "maps": {"num_changes": 2},
    }
    assert reconstruct(star, tmp_path / "run", recipe, analysis=False)["variability_found"]
    states = read_particles(star).column("rlnClassNumber")
    assert abs(np.corrcoef(embed(tmp_path / "run", star)[:, 0], states)[0, 1]) > 0.5
