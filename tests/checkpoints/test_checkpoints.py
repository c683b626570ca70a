"""The checkpoints in model_cards/. `python tests/checkpoints/test_checkpoints.py NAME` stores a new one's outputs."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from scipy.spatial.transform import Rotation
from transformers import AutoImageProcessor, AutoModel

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.inference import classify
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.cryoem.reconstruction.recipe import ReconstructionRecipe
from nuvit_hf.models.particle_batch import CPU, half_disc
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.saved_models import load_any_model
from nuvit_hf.workflows import evaluate, publish, simulate_particles

ROOT = Path(__file__).parents[2]
MEGABYTES = {"nuvit-cifar10": 4, "nuvit-cifar100": 4, "nuvit-cryoem-igg1d": 3, "nuvit-cryoem-reconstruction": 3}


def picture():
    y, x, colour = np.indices((40, 48, 3))
    return Image.fromarray((127 + 90 * np.sin(y * x / 90 + colour) + 30 * (x > y)).astype(np.uint8))


@torch.no_grad()
def outputs(name):
    """What the checkpoint makes of inputs that depend on no random generator."""
    model, processor = load_any_model(ROOT / "model_cards" / name)
    if "cifar" in name:
        return {"logits": model.cpu()(**processor(picture(), return_tensors="pt")).logits}
    places = torch.arange(2.0 * len(half_disc(model.config.image_size, CPU))).view(2, -1)
    inputs = {
        "spectra": torch.stack([(0.7 * places).sin(), (1.3 * places).cos()], -1),
        "ctf": (0.05 * places).sin(),
        "rotations": torch.tensor(Rotation.from_rotvec([[0.3, -1, 0.5], [2, 0.1, -0.7]]).as_matrix()).float(),
    }
    result = model.cpu()(**inputs)
    if "igg1d" in name:
        return {"logits": result.logits}
    maps = model.decode_volumes(result.latents)
    return {"latents": result.latents, "map_profiles": maps.sum((2, 3)) / maps.sum()}


def card(name):
    return ModelCard.load(ROOT / "model_cards" / name / "README.md")


def stated(name, metric):
    return next(
        x.metric_value for x in card(name).data.eval_results if (x.metric_type, x.dataset_split) == (metric, "test")
    )


def run_snippet(name, **variables):
    exec(re.search("```python\n(.*?)```", card(name).text, re.DOTALL)[1], variables)
    return variables


@pytest.fixture(scope="module")
def particles(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hinge") / "project"
    simulate_particles(shared_data / "structures" / "1hzh.pdb.gz", folder, preset="hinge", count=500, snr=0.03, seed=13)
    return folder


@pytest.mark.parametrize("name", MEGABYTES)
def test_a_checkpoint_gives_its_stored_outputs(name):
    stored = json.loads(Path(__file__).with_name(f"{name}.json").read_text())
    found = outputs(name)
    assert found.keys() == stored.keys()
    for key, values in stored.items():
        np.testing.assert_allclose(found[key], values, atol=1e-3 * np.ptp(values))


@pytest.mark.parametrize("name", MEGABYTES)
def test_a_checkpoint_is_small_loads_as_float32_and_follows_its_recipe(name):
    folder = ROOT / "model_cards" / name
    assert sum(path.stat().st_size for path in folder.iterdir()) < MEGABYTES[name] * 10**6
    model = AutoModel.from_pretrained(folder)
    assert model.dtype == torch.float32 and AutoImageProcessor.from_pretrained(folder).grid == model.config.grid
    kind = ReconstructionRecipe if "reconstruction" in name else ClassificationRecipe
    recipe = read_recipe(ROOT / "training" / "checkpoints" / f"{name}.yaml", kind)
    exact = {name: value for name, value in recipe.model.items() if name != "num_volumes"}  # that is an upper limit
    assert {name: getattr(model.config, name) for name in exact} == exact
    assert f"epochs: {recipe.training.epochs}" in card(name).text


@pytest.mark.parametrize(("name", "data"), [("nuvit-cifar10", "cifar10"), ("nuvit-cifar100", "cifar100_gray")])
def test_a_cifar_card_is_true_and_its_snippet_runs(name, data, shared_data, monkeypatch):
    test = load_splits(shared_data / data, ColumnChoice())["test"].select(np.arange(0, 10_000, 10))
    answers = classify(*load_any_model(ROOT / "model_cards" / name), test.source, test.rows).argmax(1)
    assert (answers == test.labels).mean() == pytest.approx(stated(name, "accuracy"), abs=0.04)
    monkeypatch.chdir(ROOT)
    assert run_snippet(name, image=picture())["label"] == test.classes[outputs(name)["logits"].argmax()]


def test_the_particle_classifiers_card_is_true_and_its_snippet_runs(particles, monkeypatch):
    name = "nuvit-cryoem-igg1d"
    (particles / "model_cards").symlink_to(ROOT / "model_cards")
    monkeypatch.chdir(particles)
    answers = [int(row["label"]) for row in run_snippet(name)["answers"]]
    truth = np.load(particles / "truth" / "particles.npz")["class_number"]
    assert (answers == truth).mean() == pytest.approx(stated(name, "accuracy"), abs=0.06)


def test_the_reconstructions_card_is_true_and_its_snippet_runs(particles, monkeypatch):
    name = "nuvit-cryoem-reconstruction"
    monkeypatch.chdir(ROOT)
    assert run_snippet(name)["maps"].shape == (1, 64, 64, 64)
    scores = evaluate(f"model_cards/{name}", particles / "particles.star", true_volumes=particles / "truth")
    assert scores["fsc_auc"] == pytest.approx(stated(name, "fsc_auc"), abs=0.005)
    assert scores["fsc_auc"] > scores["consensus_fsc_auc"] + 0.02


def test_publishing_a_checkpoint_adds_its_code_and_renames_it(tmp_path):
    publish(ROOT / "model_cards" / "nuvit-cryoem-reconstruction", to_dir=tmp_path / "mine")
    text = (tmp_path / "mine" / "README.md").read_text()
    assert 'checkpoint = "mine"' in text and "import nuvit_hf" not in text and "model_cards" not in text
    assert (tmp_path / "mine" / "modeling_reconstruction.py").is_file()


if __name__ == "__main__":
    rounded = {key: values.double().round(decimals=6).tolist() for key, values in outputs(sys.argv[1]).items()}
    Path(__file__).with_name(f"{sys.argv[1]}.json").write_text(json.dumps(rounded) + "\n")
