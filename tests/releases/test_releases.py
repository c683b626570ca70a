"""What users stored with a release opens whole, and gives the same answers. `freeze.py` made the folders here."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from freeze import INTERRUPTED, RUNS, answers, repeat
from safetensors.torch import load_file

from nuvit_hf import workflows


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def assert_same(found, stored, place=""):
    """Compare nested answers. Later releases may say more."""
    if isinstance(stored, dict):
        for key in stored:
            assert_same(found[key], stored[key], f"{place}.{key}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), place
        for pair in zip(found, stored, strict=True):
            assert_same(*pair, place)
    else:
        assert found == (pytest.approx(stored, rel=1e-3, abs=1e-3) if isinstance(stored, float) else stored), place


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_every_command_gives_the_stored_answers_and_changes_nothing(name, tmp_path):
    before = contents("runs")
    stored = json.loads(Path("answers.json").read_text())[name]
    assert stored["evaluate"].pop("top5_accuracy", 1) == 1  # of two classes, for which it is not shown any more
    assert_same(answers(name, tmp_path), stored)
    assert repeat(name, f"runs/{name}") == json.loads(Path(f"runs/{name}/run.json").read_text())["results"]
    assert contents("runs") == before


@pytest.mark.parametrize("name", RUNS)
def test_every_weight_and_setting_loads_and_is_published(name):
    workflows.publish(f"runs/{name}", to_dir="published")
    kind = transformers.AutoModelForPreTraining if name == "states" else transformers.AutoModelForImageClassification
    weights = kind.from_pretrained("published").state_dict()
    torch.testing.assert_close(weights, load_file(f"runs/{name}/model.safetensors"), atol=0, rtol=0)
    for file in ("config.json", "preprocessor_config.json"):
        found, stored = (json.loads(Path(folder, file).read_text()) for folder in ("published", f"runs/{name}"))
        assert_same(found, {key: stored[key] for key in stored.keys() - {"transformers_version", "use_cache"}})


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_recipe_trains_again(name):
    command, data, _ = RUNS[name]
    options = {"analysis": False} if name == "states" else {}
    getattr(workflows, command)(data, "again", f"runs/{name}/recipe.yaml", **options)
    found, stored = (json.loads(Path(folder, "run.json").read_text()) for folder in ("again", f"runs/{name}"))
    assert_same(found["recipe"], stored["recipe"])
    found, stored = ([x["eval_loss"] for x in record["history"] if "eval_loss" in x] for record in (found, stored))
    if name == "states":  # it starts from the axes of change now
        assert len(found) == len(stored) and found[-1] < 0.9 * stored[-1] < 0
        return
    assert found == pytest.approx(stored, rel=0.02, abs=0.01)


@pytest.mark.parametrize("name", INTERRUPTED)
def test_an_interrupted_run_resumes_to_the_stored_result(name, caplog):
    with caplog.at_level(logging.INFO, "nuvit_hf"):
        repeat(name, f"interrupted/{name}")
    assert "Resuming from step" in caplog.text
    data = RUNS[name][1]
    if name == "states":
        found, stored = (
            load_file(f"{x}/{name}/model.safetensors")["latent_head.weight"] for x in ("interrupted", "runs")
        )
    else:
        found, stored = ([x["score"] for x in workflows.predict(f"{x}/{name}", data)] for x in ("interrupted", "runs"))
    np.testing.assert_allclose(found, stored, atol=0.02)


def test_a_stored_classifier_is_fine_tuned_and_exported():
    scores = workflows.train("data/images", "tuned", {"training": {"epochs": 1}}, from_model="runs/images")
    assert scores["test"]["accuracy"] == 1
    assert workflows.export("runs/images", "model.onnx") < 1e-3
