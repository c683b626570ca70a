import logging

import numpy as np
import pytest
from PIL import Image
from stripes import save_png, write_classes

from nuvit_hf.classify import trials
from nuvit_hf.classify.trials import Trial
from nuvit_hf.io.run_records import read_record
from nuvit_hf.metrics.separation import Separations
from nuvit_hf.simulate.lattices import LATTICES, lattice_image
from nuvit_hf.workflows import train

SMALL = {"model": {"image_size": 16}, "training": {"epochs": 30, "batch_size": 16, "precision": "float32"}}


@pytest.fixture
def short_runs(monkeypatch):
    """Make a trial a large share of its run, so that the run can be short."""
    monkeypatch.setattr(trials, "_SHARE", 0.5)
    return SMALL | {"training": SMALL["training"] | {"epochs": 5}}


def logits_with(gaps, labels, seed=0):
    """Noise of variance 1, plus a `(true class, answer)` table."""
    return (np.asarray(gaps)[labels] + np.random.default_rng(seed).normal(size=(len(labels), len(gaps)))).astype("f4")


def test_a_pairs_separation_is_its_gap_over_its_spread_whatever_the_bias_and_scale():
    labels = np.repeat([0, 1, 2], [6000, 4000, 2000])
    logits = logits_with(np.diag([2, 1, 0]), labels)
    # The difference of two logits has variance 2 in each class, so the spread is 2.
    np.testing.assert_allclose(Separations.of(logits, labels).values, [1.5, 1, 0.5], atol=0.05)
    biased = Separations.of(7 * logits + np.float32([9, 0, -3]), labels)
    np.testing.assert_allclose(biased.values, Separations.of(logits, labels).values, atol=1e-4)


def test_one_swapped_pair_among_ten_classes_is_noticed_and_noise_is_not():
    labels, gaps = np.arange(400) % 10, 2.5 * np.eye(10)
    plain = Separations.of(logits_with(gaps, labels), labels)
    swapped = Separations.of(logits_with(gaps[[1, 0, *range(2, 10)]], labels, 1), labels)
    assert plain.learned_share == 1 and plain.spoiled_in(swapped, 0.6)
    disturbed = (logits_with(gaps, labels) + 0.6 * logits_with(0 * gaps, labels, seed) for seed in range(1, 20))
    assert not any(plain.spoiled_in(Separations.of(logits, labels), 0.6) for logits in disturbed)
    assert Separations.of(logits_with(0 * gaps, labels), labels).learned_share < 0.2
    assert Separations.of(logits_with(gaps, labels[:10]), labels[:10]).learned_share == 0


def test_a_far_better_model_does_not_win_if_it_merges_two_classes():
    labels = np.arange(2000) % 10
    merging = 9 * np.eye(10)
    merging[0, 1] = merging[1, 0] = 9
    weak, similar, strong, merged = (
        Trial({"unchanged": logits_with(gaps, labels, seed)}, labels)
        for seed, gaps in enumerate([1.5 * np.eye(10), 1.8 * np.eye(10), 9 * np.eye(10), merging])
    )
    assert merged.balanced_accuracy > weak.balanced_accuracy + 0.3
    assert [x.clearly_beats(weak) for x in (similar, strong, merged)] == [False, True, False]


def test_a_trial_that_learned_little_allows_little():
    labels = np.arange(600) % 4
    partly = 3 * np.eye(4)
    partly[0, 1] = partly[1, 0] = 3

    def chosen(gaps):
        changes = ["unchanged", "mirror", "quarter turns"]
        return trials._safe_augmentation(Trial(dict.fromkeys(changes, logits_with(gaps, labels)), labels))

    assert chosen(3 * np.eye(4))["turn"] and chosen(0 * partly) == {}
    labels[labels == 3] = 2  # a class with no validation example
    assert chosen(3 * np.eye(4)) == {"mirror": 0.25, "calm_fraction": 0.15}
    labels = np.arange(600) % 4
    assert chosen(partly) == {"mirror": 0.25, "calm_fraction": 0.15}


def test_lattices_get_spoke_tokens_and_a_killed_run_makes_the_same_choice(tmp_path, short_runs, monkeypatch, caplog):
    rng = np.random.default_rng(0)
    for kind in LATTICES:
        (tmp_path / "data" / kind).mkdir(parents=True)
        for number in range(130):
            Image.fromarray(lattice_image(kind, 32, 0.2, rng)).save(tmp_path / "data" / kind / f"{number}.png")
    recipe, run = {"training": short_runs["training"], "data": {"validation_fraction": 0.3}}, trials.Trials.run

    def die_at_spokes(self, name, *arguments):
        if "spokes" in name:
            raise KeyboardInterrupt
        return run(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trials.Trials, "run", die_at_spokes)
        train(tmp_path / "data", tmp_path / "run", recipe)
    with caplog.at_level(logging.INFO):
        caplog.clear()
        scores = train(tmp_path / "data", tmp_path / "run", recipe)
    assert "Trying wave packets" not in caplog.text and "Chosen: spokes of peaks" in caplog.text
    assert read_record(tmp_path / "run")["recipe"]["model"]["token_kind"] == "spokes"
    assert scores["validation"]["accuracy"] > 0.9 and train(tmp_path / "data", tmp_path / "run", recipe) == scores
    assert "How the recipe was chosen" in (tmp_path / "run" / "report.html").read_text()


def test_classes_that_are_a_direction_are_mirrored_but_never_turned(tmp_path, short_runs):
    scores = train(write_classes(tmp_path / "data", count=150), tmp_path / "run", short_runs)
    record = read_record(tmp_path / "run")
    assert record["trials"]["unsafe"] == ["quarter turns"] and record["trials"]["tokens"] == "wave packets"
    assert not record["recipe"]["augmentation"]["turn"] and record["recipe"]["augmentation"]["mirror"] == 0.5
    assert scores["validation"]["accuracy"] == 1


def test_classes_that_are_a_side_are_not_mirrored_and_the_runs_recipe_repeats_it(tmp_path, short_runs):
    rng = np.random.default_rng(0)
    for side, columns in {"left": slice(2, 6), "right": slice(10, 14)}.items():
        (tmp_path / "data" / side).mkdir(parents=True)
        for number in range(150):
            image = rng.uniform(0, 0.5, (16, 16))
            image[rng.integers(12) :][:4, columns] += 0.5
            save_png(tmp_path / "data" / side / str(number), image)
    scores = train(tmp_path / "data", tmp_path / "run", short_runs)
    record = read_record(tmp_path / "run")
    assert "mirror" in record["trials"]["unsafe"] and record["trials"]["augmentation"] == {}
    assert scores["validation"]["accuracy"] == 1
    train(tmp_path / "data", tmp_path / "again", tmp_path / "run" / "recipe.yaml")
    assert read_record(tmp_path / "again")["trials"] == {}
    assert len({(tmp_path / x / "model.safetensors").read_bytes() for x in ("run", "again")}) == 1


@pytest.mark.parametrize("given", [{"trials": False}, {"augmentation": {"flip": False}}, {"model": {"stem_size": 8}}])
def test_a_recipe_that_chooses_for_itself_gets_no_trials(tmp_path, given):
    train(write_classes(tmp_path / "data"), tmp_path / "run", {"training": {"epochs": 1}} | given)
    assert "trials" not in read_record(tmp_path / "run")


def test_detail_that_the_default_size_loses_gets_a_larger_one(tmp_path, short_runs, monkeypatch):
    monkeypatch.setattr(trials, "_FEWEST_STEPS", 5)
    rng, (y, x) = np.random.default_rng(0), np.indices((128, 128))
    for number in range(56):
        waves = np.cos(2 * np.pi * 0.42 * (x if number % 2 else y) + rng.uniform(0, 7))
        (folder := tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", waves / 2 + rng.normal(size=waves.shape))
    scores = train(
        tmp_path / "data",
        tmp_path / "run",
        {"training": short_runs["training"] | {"batch_size": 8, "epochs": 3}, "data": {"validation_fraction": 0.3}},
    )
    assert read_record(tmp_path / "run")["recipe"]["model"]["image_size"] == 128
    assert scores["validation"]["accuracy"] == 1
