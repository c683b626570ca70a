import csv
import itertools
import json
import logging
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from filelock import FileLock
from peft import PeftModel
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification, pipeline

from nuvit_hf.cli.main import main
from nuvit_hf.io.errors import InputError
from nuvit_hf.workflows import evaluate, predict, train


@pytest.fixture
def nuvit(monkeypatch, capsys):
    """Run the command in this process, and return its exit value and output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nuvit", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("nuvit_hf"), "handlers", [])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_learns_and_every_interface_agrees(trained, nuvit):
    run, data, results = trained
    assert results["test"]["accuracy"] == 1
    code, output = nuvit("evaluate", run, data, "--json")
    assert code == 0 and json.loads(output) == {"split": "test", "count": 10, **results["test"]}
    rows = list(csv.DictReader(nuvit("predict", run, data / "test")[1].splitlines()))
    assert [row["label"] for row in rows] == ["across"] * 5 + ["down"] * 5
    stock = pipeline("image-classification", str(run))([row["file"] for row in rows])
    np.testing.assert_allclose([x[0]["score"] for x in stock], [float(row["score"]) for row in rows], atol=1e-4)


def test_the_run_folder_describes_itself(trained):
    run, data, _ = trained
    record, report = json.loads((run / "run.json").read_text()), (run / "report.html").read_text()
    assert record["format_version"] == 1 and record["recipe"]["seed"] == 0 and "torch" in record["versions"]
    assert [split["count"] for split in record["data"].values()] == [22, 2, 10]
    assert report.count('src="data:image/png') == report.count("src=") >= 3 and str(data) not in report
    assert not (run / "checkpoints").exists()
    assert (run / "model.safetensors").stat().st_mode == (run / "config.json").stat().st_mode


def test_nothing_that_exists_is_overwritten(trained, quick, classes, tmp_path):
    run, data, results = trained
    before = contents(run.parent)
    assert train(data, run, quick) == results
    with pytest.raises(InputError, match="different run: (.* was|the files)"):
        train(data, run, quick, seed=1)
    with pytest.raises(InputError, match="different run: data"):
        train(classes(tmp_path / "other"), run, quick)
    with pytest.raises(InputError, match="is not a NUViT run"):
        train(data, data, quick)
    with FileLock(run / ".lock"), pytest.raises(InputError, match="Another run"):
        train(data, run, quick)
    assert contents(run.parent) == before


def test_evaluate_matches_classes_by_name(trained, classes, tmp_path):
    run = trained[0]
    data = classes(tmp_path / "data", kinds=["down"], seed=5)
    (data / "down").rename(data / "Down")
    assert evaluate(run, data).items() >= {"split": "all", "count": 12, "accuracy": 1}.items()
    (data / "Down").rename(data / "sideways")
    with pytest.raises(InputError, match="has the class 'sideways'"):
        evaluate(run, data)


def test_measurements_of_mixed_formats_and_sizes_keep_their_range(classes, quick, tmp_path):
    def save(path, image):  # 8 bits would flatten these stripes
        image = (30_000 + 100 * image).astype(np.uint16)
        if int(path.name) % 2:
            np.save(path, image.repeat(2, 0).astype(np.float64))
        else:
            tifffile.imwrite(path.with_suffix(".TIF"), image)

    data = classes(tmp_path / "data", save=save)
    train(data, tmp_path / "run", quick)
    assert all(row["label"] == Path(row["file"]).parent.name for row in predict(tmp_path / "run", data))
    assert evaluate(tmp_path / "run", data).items() >= {"split": "unseen", "count": 2}.items()


def test_names_stay_text_in_the_report_and_the_csv(classes, quick, tmp_path, nuvit):
    name, noise = "=<b>$\\x$&", np.random.default_rng(0)
    data = classes(tmp_path / "data", save=lambda path, _: np.save(path, noise.random((16, 16))))
    (data / "down").rename(data / name)
    train(data, tmp_path / "run", quick | {"data": {"validation_fraction": 0.5}})
    report = (tmp_path / "run" / "report.html").read_text()
    assert "=&lt;b&gt;" in report and "<b>" not in report
    assert f",'{name}," in nuvit("predict", tmp_path / "run", data / "across" / "0.npy", "--top-k", 2)[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: (data / "down" / "3.png").write_bytes(b"text"), "down/3.png cannot be read"),
        (lambda data: np.save(data / "down" / "nan", np.full((9, 9), np.nan)), "nan.npy: The image has NaN"),
        (lambda data: (data / "empty").mkdir(), "empty holds no images"),
        (lambda data: shutil.rmtree(data / "down"), "only the class 'across'"),
        (lambda data: shutil.rmtree(data), "no such file or folder"),
        (
            lambda data: (data.parent / "r.yaml").write_text("model: {max_frequency: 1.5}"),
            "r.yaml, model: max_frequency",
        ),
        (lambda data: (data.parent / "r.yaml").write_text("model: {patch_size: 5}"), "not divisible by patch_size"),
        (lambda data: (data.parent / "r.yaml").write_text("model: {num_scales: 8}"), "lower num_scales"),
        (lambda data: (data.parent / "r.yaml").write_text("training: {learning_rate: 1e30}"), "loss diverged"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing_behind(classes, tmp_path, nuvit, spoil, message):
    (tmp_path / "r.yaml").touch()
    spoil(classes(tmp_path / "data"))
    error, _ = nuvit("train", tmp_path / "data", "--out", tmp_path / "run", "--recipe", tmp_path / "r.yaml")
    assert message in error and "\n" not in error
    assert not (tmp_path / "run").exists()


def test_a_folder_that_is_no_model_is_refused(trained, tmp_path):
    run, data, _ = trained
    with pytest.raises(InputError, match="is not a model"):
        evaluate(data, data)
    shutil.copytree(run, tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:3000])
    with pytest.raises(InputError, match="incomplete or damaged"):
        predict(tmp_path / "cut", data)


def test_lattices_are_written_once(tmp_path, nuvit):
    arguments = ["simulate", "lattices", "--out", tmp_path / "data", "--train", 3, "--test", 1, "--size", 32]
    assert nuvit(*arguments)[0] == 0
    assert [Image.open(path).size for path in (tmp_path / "data").glob("*/*/*.png")] == [(32, 32)] * 16
    assert "already exists" in nuvit(*arguments)[0]


@pytest.mark.parametrize("lora", [[], ["--lora"]])
def test_the_plain_trainer_script_fine_tunes_at_a_new_size_and_class_count(
    trained, classes, tmp_path, monkeypatch, lora
):
    classes(tmp_path / "data" / "train", count=20, kinds=("across", "down", "level"))
    paths = map(str, [trained[0], tmp_path / "data", tmp_path / "out"])
    monkeypatch.setattr(sys, "argv", ["finetune.py", *paths, "--image-size", "24", *lora])
    runpy.run_path(str(Path(__file__).parents[2] / "training" / "finetune.py"), run_name="__main__")
    picture = tmp_path / "data" / "train" / "down" / "0.png"
    answers = predict(tmp_path / "out", picture, top_k=3)
    assert answers[0]["label"] == "down" and {row["label"] for row in answers} == {"across", "down", "level"}
    old, new = (AutoImageProcessor.from_pretrained(folder) for folder in (trained[0], tmp_path / "out"))
    assert (new.size["height"], new.num_shells, new.image_std) == (24, 18, old.image_std)
    if lora:
        config = AutoConfig.from_pretrained(tmp_path / "out")
        base = AutoModelForImageClassification.from_pretrained(trained[0], config=config, ignore_mismatched_sizes=True)
        reloaded = PeftModel.from_pretrained(base, tmp_path / "out" / "adapter")
        scores = reloaded(**new(Image.open(picture), return_tensors="pt")).logits.softmax(1)
        assert scores.max().item() == pytest.approx(answers[0]["score"], abs=1e-5)


@pytest.mark.parametrize("rings", [{"small": (12, 0), "large": (13.5, 0)}, {"left": (8, -8), "right": (8, 8)}])
def test_the_default_augmentation_keeps_classes_of_size_and_side_apart(tmp_path, rings):
    """The radii differ by 12%, as in diffraction."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[-24:24, -24:24]
    for split, (name, (radius, place)), number in itertools.product(("train", "test"), rings.items(), range(20)):
        (folder := tmp_path / "data" / split / name).mkdir(parents=True, exist_ok=True)
        ring = np.exp(-((np.hypot(y, x - place) - radius) ** 2) / 4)
        np.save(folder / f"{number}.npy", ring + rng.normal(0, 0.05, ring.shape))
    recipe = {"model": {"image_size": 48, "patch_size": 12, "hidden_size": 24, "stem_size": 8, "num_hidden_layers": 1}}
    recipe["training"] = {"epochs": 29}
    assert train(tmp_path / "data", tmp_path / "run", recipe)["test"]["accuracy"] == 1
    used = json.loads((tmp_path / "run" / "run.json").read_text())["recipe"]
    assert {name for name, value in used["augmentation"].items() if value} == {"shift"}
    assert used["training"]["weight_decay"] == 0.05  # more is for runs of many epochs


def test_bfloat16_learns_what_float32_does(trained, quick, tmp_path):
    run, data, results = trained
    recipe = quick | {"training": quick["training"] | {"precision": "bfloat16"}}
    assert train(data, tmp_path, recipe)["test"]["accuracy"] == results["test"]["accuracy"] == 1
    rounded, exact = (json.loads((folder / "run.json").read_text())["history"] for folder in (tmp_path, run))
    rounded, exact = ([entry["loss"] for entry in history if "loss" in entry] for history in (rounded, exact))
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.05)


def test_a_fold_that_was_held_out_is_scored_and_then_trained_on(classes, quick, tmp_path):
    files = sorted(classes(tmp_path / "data", count=104).glob("*/*.png"))
    rows = [f"{path},{path.parent.name},{n % 4},{'train' if n % 4 else 'test'}" for n, path in enumerate(files)]
    (tmp_path / "folds.csv").write_text("\n".join(["path,label,fold,split", *rows]))
    recipe = quick | {"training": {"epochs": 2, "batch_size": 26}}
    refitted = train(tmp_path / "folds.csv", tmp_path / "refit", recipe)
    plain = train(tmp_path / "folds.csv", tmp_path / "plain", recipe | {"data": {"refit": False}})
    assert refitted["validation"] == plain["validation"]
    assert [len(np.load(tmp_path / name / "trained_on.npy")) for name in ("plain", "refit")] == [104, 156]
    history = json.loads((tmp_path / "refit" / "run.json").read_text())["history"]
    assert history[-1]["step"] == 8 + 6 and max(x["step"] for x in history if "eval_loss" in x) == 8


def test_a_run_from_before_a_setting_existed_is_still_the_same_run(trained, tmp_path):
    run, data, results = trained
    older = Path(shutil.copytree(run, tmp_path / "older"))
    record = json.loads((older / "run.json").read_text())
    del record["recipe"]["augmentation"]["average_flips"]
    (older / "run.json").write_text(json.dumps(record))
    assert train(data, older, run / "recipe.yaml") == results
    with pytest.raises(InputError, match="average_flips was False and is now True"):
        train(
            data, older, record["recipe"] | {"augmentation": record["recipe"]["augmentation"] | {"average_flips": True}}
        )


def test_a_run_can_average_over_flips_and_one_fine_tuned_from_it_does_not(trained, quick, tmp_path):
    short = {"training": {"epochs": 0.3, "batch_size": 8}}
    train(trained[1], tmp_path / "first", quick | short | {"augmentation": {"flip": True, "average_flips": True}})
    train(trained[1], tmp_path / "second", short, from_model=tmp_path / "first")
    first, second = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("first", "second"))
    assert first["symmetric_labels"] == ["across", "down"] and not second.get("symmetric_labels")
