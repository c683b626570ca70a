"""Regression, several labels to an image, cross-validation, and the options that stand in for a recipe."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from scipy.stats import binomtest
from sklearn import metrics
from transformers import pipeline

from nuvit_hf import NUViTConfig
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.scoring import Readout, intervals, outputs_of
from nuvit_hf.io import InputError
from nuvit_hf.io.run_records import read_record
from nuvit_hf.metrics.resampling import multi_label_scorer, ranking_scorer, regression_scorer
from nuvit_hf.report.score_notes import headlines
from nuvit_hf.train.best_weights import BestWeights
from nuvit_hf.train.examples import Examples
from nuvit_hf.workflows import embed, evaluate, explain, export, predict, train

SMALL = {
    "model": {"image_size": 16, "hidden_size": 24, "stem_size": 8, "token_kind": "wave_packets"},
    "training": {"epochs": 25, "batch_size": 16},
    "data": {"refit": False},
}
Y, X = np.mgrid[:16, :16] - 7.5


def table(folder, pictures, **columns):
    folder.mkdir(exist_ok=True)
    noise = np.random.default_rng(0).normal(0, 4, np.shape(pictures))
    for number, picture in enumerate((60 + 120 * np.array(pictures) + noise).clip(0, 255).astype(np.uint8)):
        Image.fromarray(picture).save(folder / f"{number}.png")
    pd.DataFrame({"file": [f"{n}.png" for n in range(len(pictures))], **columns}).to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


@pytest.fixture(scope="module")
def discs(tmp_path_factory):
    radii = np.random.default_rng(1).uniform(2, 7, 96)
    pictures = [(radius - np.hypot(X, Y)).clip(0, 1) for radius in radii]
    return table(tmp_path_factory.mktemp("discs"), pictures, radius_nm=(1000 + 50 * radii).round(1))


@pytest.fixture(scope="module")
def regression(discs, tmp_path_factory):
    out = tmp_path_factory.mktemp("regression") / "run"
    train(discs, out, SMALL, report_to="tensorboard")
    return out


def test_a_regression_answers_in_the_labels_unit_through_every_interface(discs, regression, tmp_path):
    true, answers = pd.read_csv(discs), pd.DataFrame(predict(regression, discs))
    assert set(answers["label"]) == {"radius_nm"} and metrics.r2_score(true["radius_nm"], answers["score"]) > 0.9
    scores = evaluate(regression, discs)
    assert scores["mae"] == pytest.approx(read_record(regression)["results"]["validation"]["mae"], rel=1e-3)
    assert "Always answering the median" in headlines(read_record(regression))[0]
    assert "Mean absolute error" in (regression / "report.html").read_text()

    piped = pipeline("image-classification", str(regression), function_to_apply="none")
    assert piped(str(discs.parent / "0.png"))[0]["score"] == pytest.approx(answers["score"][0], rel=1e-4)
    export(regression, tmp_path / "model.onnx")
    gray = torch.tensor(np.asarray(Image.open(discs.parent / "0.png")))[None, None] / 255
    pixels = piped.image_processor.normalize_images(gray)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixel_values": pixels.numpy()})
    assert found[0].item() == pytest.approx(answers["score"][0], rel=1e-4)


def test_tensorboard_gets_the_log(regression):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = [x["eval_loss"] for x in read_record(regression)["history"] if "eval_loss" in x]
    logged = EventAccumulator(str(regression / "tensorboard")).Reload().Scalars("eval/loss")
    assert [x.value for x in logged] == pytest.approx(losses, rel=1e-3)


def test_features_keep_their_names_and_a_bad_file_costs_only_its_own_answer(discs, regression, tmp_path):
    for name in ("0.png", "1.png"):
        (tmp_path / name).write_bytes((discs.parent / name).read_bytes())
    (tmp_path / "0_cut.png").write_bytes((discs.parent / "2.png").read_bytes()[:60])
    errors = []
    answers = predict(regression, tmp_path, on_error=errors.append)
    features = embed(regression, tmp_path, tmp_path / "f.npy", on_error=errors.append)
    assert len(errors) == 2 and all("0_cut.png" in str(error) for error in errors)
    assert [x["file"] for x in answers] == features.index.tolist() == [str(tmp_path / f"{n}.png") for n in (0, 1)]
    assert pd.read_csv(tmp_path / "f.npy.names.csv")["file"].tolist() == features.index.tolist()
    head = pipeline("image-classification", str(regression)).model.classifier
    through_the_head = head(torch.tensor(np.load(tmp_path / "f.npy")))[:, 0].tolist()
    assert through_the_head == pytest.approx([x["score"] for x in answers], rel=1e-4)
    with pytest.raises(InputError, match=r"0_cut\.png"):
        predict(regression, tmp_path)


def test_workers_give_the_same_answers_in_the_same_order(discs, regression, monkeypatch):
    alone = pd.DataFrame(predict(regression, discs.parent))
    monkeypatch.setattr("nuvit_hf.classify.sources.ImageSource.chunk_size", lambda *_: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    pd.testing.assert_frame_equal(pd.DataFrame(predict(regression, discs.parent)), alone, rtol=1e-4)


def test_lists_of_labels_are_learned_each_on_its_own(tmp_path):
    present = np.random.default_rng(2).random((128, 2)) < 0.5
    pictures = [0.4 + 0.3 * a * np.cos(1.5 * X) + 0.3 * b * np.cos(0.7 * Y) for a, b in present]
    lists = [";".join(np.array(["fine", "wide"])[row]) for row in present]
    data = table(tmp_path / "data", pictures, labels=lists)
    assert train(data, tmp_path / "run", SMALL)["validation"]["macro_f1"] > 0.9
    answers = pd.DataFrame(predict(tmp_path / "run", data)).groupby("file", sort=False)["label"]
    assert (answers.agg(lambda x: ";".join(sorted(x))).to_numpy() == lists).mean() > 0.9


def test_folds_keep_groups_whole_and_score_the_answers_that_they_write(tmp_path):
    kinds = np.arange(48) // 4 % 2
    pictures = [0.5 + 0.4 * np.cos((0.7 + 0.8 * kind) * X) for kind in kinds]
    data = table(tmp_path / "data", pictures, label=np.array(["a", "b"])[kinds], patient=np.arange(48) // 4)
    with pytest.raises(InputError, match="12 groups by patient, too few for --folds 13"):
        train(data, tmp_path / "run", SMALL, folds=13)
    scores = train(data, tmp_path / "run", SMALL, folds=3, epochs=8)["cross_validation"]
    found = pd.read_csv(tmp_path / "run" / "predictions.csv")
    assert found["label"].tolist() == pd.read_csv(data)["label"].tolist() and set(found["fold"]) == {1, 2, 3}
    assert (found.groupby(found.index // 4)["fold"].nunique() == 1).all()
    assert scores["accuracy"] == pytest.approx(found.eval("label == prediction").groupby(found["fold"]).mean().mean())
    assert scores["accuracy"] > 0.9 and predict(tmp_path / "run", data)[4]["label"] == "b"


def test_a_fold_column_gives_the_folds(discs, tmp_path):
    rows = pd.read_csv(discs).assign(file=lambda x: f"{discs.parent}/" + x["file"], fold=np.arange(96) % 2 + 1)
    rows.to_csv(tmp_path / "t.csv", index=False)
    train(tmp_path / "t.csv", tmp_path / "run", SMALL, folds=2, epochs=1)
    found = pd.read_csv(tmp_path / "run" / "predictions.csv")
    assert found["fold"].tolist() == rows["fold"].tolist() and found["label"].tolist() == rows["radius_nm"].tolist()


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("age", range(18, 90), "regression"),
        ("label", [f"{x / 7:.2f}" for x in range(40)], "regression"),
        ("label", list(range(30)) * 3, "classification"),
        ("grade", [0, 0.5, 1, 2] * 5, "classification"),
        ("tags", ["cat", "cat, dog", "dog", "Dog, bird"] * 3, "multi_label"),
        ("tags", ["['cat']", "['cat', 'dog']", "[]"] * 3, "multi_label"),
        ("label", ["tench, Tinca tinca", "goldfish", "shark, man-eater, Carcharodon"] * 3, "classification"),
    ],
)
def test_the_labels_decide_the_task(name, cells, task, tmp_path):
    data = table(tmp_path, np.zeros((len(cells), 4, 4)), **{name: cells})
    assert load_splits(data, ColumnChoice(name, None), tmp_path / "run")["train"].task == task


@pytest.mark.parametrize("marks", [",.", ".,", " ,", "'."])
@pytest.mark.parametrize("unit", ["", " g"])
def test_quantities_may_have_a_unit_and_marks_between_their_thousands(marks, unit, tmp_path):
    values = 990.25 + 1.5 * np.arange(24)
    cells = [f"{x:,.2f}".translate(str.maketrans(",.", marks)) + unit for x in values]
    found = load_splits(table(tmp_path, np.zeros((24, 4, 4)), weight=cells), ColumnChoice())["train"]
    assert found.targets[:, 0].tolist() == values.tolist()


def test_a_long_picture_is_read_in_tiles_that_keep_its_detail(tmp_path):
    rng, periods = np.random.default_rng(6), np.array([3, 5] * 16)
    pictures = [
        np.tile(0.5 + 0.4 * np.cos(2 * np.pi * np.arange(128) / x + 6 * rng.random()), (16, 1)) for x in periods
    ]
    data = table(tmp_path / "data", pictures, label=[f"every {x}" for x in periods])
    assert train(data, tmp_path / "run", SMALL, epochs=12, settings=["data.tiles=8"])["validation"]["accuracy"] == 1
    first = tmp_path / "data" / "0.png"
    stock = pipeline("image-classification", str(tmp_path / "run"))(str(first))[0]
    assert stock["score"] == pytest.approx(predict(tmp_path / "run", first)[0]["score"], abs=1e-4)
    assert explain(tmp_path / "run", first, tmp_path / "why")[0]["peak"] == pytest.approx(1 / 3, abs=0.07)


@pytest.mark.parametrize("cell", ["", "old", "1,250"])
def test_a_target_that_is_no_number_is_named(cell, tmp_path):
    data = table(tmp_path, np.zeros((40, 4, 4)), age=[*range(20, 25), cell, *range(30, 64)])
    with pytest.raises(InputError, match=r"t\.csv.*(row|line) [67]"):
        train(data, tmp_path / "run", SMALL, label_column="age")


def test_options_override_the_recipe_and_an_unknown_key_is_named(discs, tmp_path):
    with pytest.raises(InputError, match=r"training\.wieght_decay"):
        train(discs, tmp_path / "run", SMALL, settings=["training.wieght_decay=0.2"])
    train(discs, tmp_path / "run", SMALL, epochs=1, learning_rate=2e-4, settings=["training.weight_decay=2e-1"])
    found = yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["training"]
    assert (found["epochs"], found["learning_rate"], found["weight_decay"], found["batch_size"]) == (1, 2e-4, 0.2, 16)


def test_ctrl_c_leaves_the_best_model_and_the_run_resumes(discs, regression, tmp_path, monkeypatch):
    def interrupt(self, args, state, control, **kwargs):
        if state.global_step > 0.7 * state.max_steps:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BestWeights, "on_step_end", interrupt)
        train(discs, tmp_path / "run", SMALL)
    answers = pd.DataFrame(predict(tmp_path / "run" / "best", discs))
    assert metrics.r2_score(pd.read_csv(discs)["radius_nm"], answers["score"]) > 0.7
    expected = read_record(regression)["results"]["validation"]
    assert train(discs, tmp_path / "run", SMALL)["validation"] == pytest.approx(expected, rel=1e-3)


def test_an_early_stop_goes_back_to_the_lowest_loss(tmp_path):
    rng = np.random.default_rng(3)
    data = table(tmp_path / "data", rng.random((64, 16, 16)), value=rng.normal(size=64))  # there is only noise to learn
    scores = train(data, tmp_path / "run", SMALL, epochs=40, settings=["training.patience=2"])["validation"]
    losses = [x["eval_loss"] for x in read_record(tmp_path / "run")["history"] if "eval_loss" in x]
    spread = load_splits(data, ColumnChoice(), tmp_path / "run")["train"].targets.std()
    assert len(losses) < 10 and losses[-3] == min(losses)
    kept = (scores["rmse"] / spread) ** 2  # the loss is in the training split's standard deviations
    assert abs(kept - losses[-3]) < abs(kept - losses[-1])


def test_weighted_scores_are_scikit_learns():
    rng = np.random.default_rng(4)
    present, weights = rng.random((80, 3)) < 0.3, rng.integers(0, 4, 80).astype(float)
    scores = (0.3 * present + rng.random((80, 3))).round(1)  # with ties
    weighted, answered = {"sample_weight": weights}, scores > 0.6
    assert ranking_scorer(scores, present)(weights) == pytest.approx(
        {
            "roc_auc": metrics.roc_auc_score(present, scores, **weighted),
            "average_precision": metrics.average_precision_score(present, scores, **weighted),
        }
    )
    assert multi_label_scorer(answered, present)(weights) == pytest.approx(
        {f"{x}_f1": metrics.f1_score(present, answered, average=x, **weighted) for x in ("macro", "micro")}
        | {"accuracy": metrics.accuracy_score(present, answered, **weighted)}
    )
    true, predicted = scores[:, 0], scores[:, 0] + scores[:, 1] / 4
    oracles = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    assert regression_scorer(predicted, true)(weights) == pytest.approx(
        {name: oracle(true, predicted, **weighted) for name, oracle in oracles.items()}
    )


@pytest.mark.parametrize("sharpening", [0.4, 3.0])
def test_calibration_undoes_a_known_temperature(sharpening):
    rng = np.random.default_rng(5)
    logits = rng.normal(0, 2, (4000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # draws from the softmax
    examples = Examples(None, np.arange(4000), labels, tuple("abcd"))
    assert Readout.calibrating(np.float32(sharpening * logits), examples).scale * sharpening == pytest.approx(
        1, abs=0.07
    )


def test_a_flawless_score_on_few_examples_keeps_its_doubt():
    labels = np.arange(20) % 2
    outputs = outputs_of(NUViTConfig(), 20)(torch.eye(2)[labels])
    found = intervals(Examples(None, np.arange(20), labels, ("a", "b")), outputs)["scores"]
    assert found == {"accuracy": pytest.approx(list(binomtest(20, 20).proportion_ci()))}
