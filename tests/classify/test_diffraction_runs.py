"""Raw patterns through every command."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from nuvit_hf import Diffraction
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.io import InputError
from nuvit_hf.workflows import evaluate, explain, inspect, predict, simulate_diffraction, train

SMALL = {
    "model": {"hidden_size": 32, "num_shells": 48, "num_angles": 32, "num_spokes": 8},
    "training": {"epochs": 25, "batch_size": 16, "precision": "float32"},
}


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    simulate_diffraction(data := folder / "data", kind="rings", train=40, test=10, size=96)
    return data, folder / "run", train(data, folder / "run", SMALL, diffraction=True, mask=data / "mask.npy")


def test_raw_patterns_are_learned_and_every_interface_agrees(patterns):
    data, run, results = patterns
    assert results["test"]["accuracy"] >= 0.8 and evaluate(run, data)["accuracy"] == results["test"]["accuracy"]
    rows, frames = predict(run, data / "test.npy"), np.load(data / "test.npy")
    assert [row["frame"] for row in rows] == list(range(40))
    assert (
        rows == predict(run, data / "test.npy", mask=data / "mask.npy") != predict(run, data / "test.npy", mask="none")
    )
    model, processor = AutoModelForImageClassification.from_pretrained(run), AutoImageProcessor.from_pretrained(run)
    with torch.no_grad():
        score = model(**processor(Diffraction(frames[3]), return_tensors="pt")).logits.softmax(1).max().item()
    classify = pipeline("image-classification", str(run))
    for found in (classify(frames[3])[0], classify(str(data / "test.npy"), frame=3)[0], rows[3]):
        assert found["label"] == rows[3]["label"] and found["score"] == pytest.approx(score, abs=1e-4)
    command = [sys.executable, "-m", "nuvit_hf", "predict", run, data / "test.npy"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[0] == "file,frame,label,score" and lines[4].split(",")[1:3] == ["3", rows[3]["label"]]


def test_a_stored_recipe_implies_the_option(patterns, tmp_path):
    data, run, results = patterns
    assert train(data, tmp_path / "again", run / "recipe.yaml", mask=data / "mask.npy") == results


def test_inspect_finds_the_simulated_centre(patterns, tmp_path):
    truth = pd.read_csv(patterns[0] / "labels.csv").iloc[7]
    findings, picture = inspect(patterns[0] / "train.npy", tmp_path / "a.png", diffraction=True, frame=7)
    centre = [float(x) for x in findings.facts["Beam centre"].split()[0].split(",")]
    assert centre == pytest.approx([truth.true_x, truth.true_y], abs=0.6) and picture.exists() and not findings.problems
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).poisson(5, (96, 96)))
    assert "Give --beam-centre" in inspect(tmp_path / "noise.npy", tmp_path / "b.png", diffraction=True)[0].problems[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_centre": "50,200"}, "test.npy: The beam centre 50,200 is outside the frame"),
        ({"beam_centre": "50"}, "test.npy: the beam centre is 50. Give it as X,Y"),
        ({"mask": np.zeros((64, 96))}, r"mask.npy has shape \(64, 96\), but the frames of .*test.npy"),
        ({"mask": np.ones((96, 96))}, "test.npy, frame 0: 100% of this pattern's pixels are masked"),
        ({"axes": "y,x"}, "has no use for --axes"),
    ],
)
def test_bad_input_names_the_file(patterns, tmp_path, options, message):
    if "mask" in options:
        np.save(tmp_path / "mask.npy", options["mask"])
        options = {"mask": tmp_path / "mask.npy"}
    with pytest.raises(InputError, match=message):
        predict(patterns[1], patterns[0] / "test.npy", **options)


def test_a_frame_past_the_end_names_its_row(patterns, tmp_path):
    (tmp_path / "a.csv").write_text(f"Path;Frame\n{patterns[0]}/test.npy;1,0\n{patterns[0]}/test.npy;40\n")
    with pytest.raises(InputError, match="a.csv, row 3: .*test.npy has no frame 40"):
        predict(patterns[1], tmp_path / "a.csv")


def test_options_for_patterns_are_refused_for_pictures(trained):
    with pytest.raises(InputError, match="takes no diffraction patterns"):
        predict(trained[0], trained[1], diffraction=True)
    with pytest.raises(InputError, match="--beam-centre is for diffraction patterns"):
        predict(trained[0], trained[1], beam_centre="3,4")


@pytest.mark.parametrize(("stacks", "grouped_by"), [(1, ()), (3, ("stack",))])
def test_stacks_stay_whole_where_a_class_has_several(tmp_path, stacks, grouped_by):
    for label in "ab":
        (tmp_path / label).mkdir()
        for number in range(stacks):
            np.save(tmp_path / label / f"{number}.npy", np.ones((5, 16, 16)))
    examples = load_splits(tmp_path, ColumnChoice(), diffraction=True)["train"]
    assert examples.grouped_by == grouped_by and examples.labels.tolist() == [0] * 5 * stacks + [1] * 5 * stacks


def test_a_class_that_is_a_direction_is_learned_and_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("nuvit_hf.classify.trials._SHARE", 0.3)
    rng, (y, x) = np.random.default_rng(0), np.indices((48, 48)) - 23.5
    for label, (along, across) in {"level": (x, y), "upright": (y, x)}.items():
        (tmp_path / "data" / label).mkdir(parents=True)
        spots = 1 + 20 / (1 + np.hypot(x, y)) + 30 * np.exp(-((abs(along) - 14) ** 2 + across**2) / 4)
        np.save(tmp_path / "data" / label / "stack.npy", rng.poisson(spots, (150, 48, 48)))
    recipe = {"training": {"epochs": 5, "batch_size": 8, "precision": "float32"}}
    assert train(tmp_path / "data", tmp_path / "run", recipe, diffraction=True)["validation"]["accuracy"] == 1
    assert json.loads((tmp_path / "run" / "config.json").read_text())["fixed_direction"]
    np.save(tmp_path / "one.npy", rng.poisson(spots))
    (row,) = explain(tmp_path / "run", tmp_path / "one.npy", tmp_path / "why")
    assert row["label"] == "upright" and abs(row["peak"] - 14) < 3 and row["unit"] == "pixels from the beam"


def test_pictures_of_counts_are_learned_without_the_option(tmp_path, classes, quick):
    rng = np.random.default_rng(0)

    def save(path, image):
        counts = rng.poisson(200 * image**3).astype(np.uint32)
        counts[7:9, 7:9], counts[rng.integers(16)] = rng.integers(1e5, 1e7), 2**32 - 1
        tifffile.imwrite(path.with_suffix(".tif"), counts)

    classes(tmp_path / "data" / "train", count=20, save=save)
    classes(tmp_path / "data" / "test", save=save, seed=1)
    assert train(tmp_path / "data", tmp_path / "run", quick)["test"]["accuracy"] == 1
    assert AutoImageProcessor.from_pretrained(tmp_path / "run").value_scale == "log_counts"
    assert "maximum" in inspect(tmp_path / "data" / "test" / "down" / "0.tif", tmp_path / "a.png")[0].problems[0]
