"""The checkpoints in model_cards/. `python tests/checkpoints/test_checkpoints.py NAME` stores a new one's outputs."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from particle_projects import particle_arguments
from PIL import Image
from scipy.spatial.transform import Rotation
from transformers import (
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    ImageClassificationPipeline,
    pipeline,
)

import nuvit_hf
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.inference import classify
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.cryoem.reconstruction.recipe import ReconstructionRecipe
from nuvit_hf.io import read_particles
from nuvit_hf.models.particle_batch import disc_size
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.saved_models import load_any_model
from nuvit_hf.workflows import embed, evaluate, predict, publish, simulate_particles

ROOT = Path(__file__).parents[2]
MEGABYTES = {
    "nuvit-cifar10": 4,
    "nuvit-cifar100": 4,
    "nuvit-cryoem-mixture": 3,
    "nuvit-cryoem-igg1d": 3,
    "nuvit-cryoem-reconstruction": 3,
}


def picture():
    y, x, colour = np.indices((40, 48, 3))
    return Image.fromarray((127 + 90 * np.sin(y * x / 90 + colour) + 30 * (x > y)).astype(np.uint8))


@torch.no_grad()
def outputs(name):
    """What the checkpoint makes of inputs that depend on no random generator."""
    model, processor = load_any_model(ROOT / "model_cards" / name)
    if "cifar" in name or "mixture" in name:
        return {"logits": model.cpu()(**processor(picture(), return_tensors="pt")).logits}
    places = torch.arange(2.0 * disc_size(model.config.image_size)).view(2, -1)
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


def test_the_mixtures_card_is_true_for_plain_pictures_in_the_stock_pipeline(shared_data, tmp_path, monkeypatch):
    name = "nuvit-cryoem-mixture"
    complexes = shared_data / "structures" / "complexes"
    found = read_particles(simulate_particles(complexes, tmp_path / "test", count=300, box_size=48, snr=0.1, seed=13))
    assert found.field_of_view_angstrom == pytest.approx(280)
    images, truth = found.read_images(range(300)), found.column("rlnClassNumber").astype(str)
    pictures = [Image.fromarray(np.rot90(255 * (x - x.min()) / np.ptp(x)).round().astype(np.uint8)) for x in images]
    monkeypatch.chdir(ROOT)
    stock = pipeline("image-classification", f"model_cards/{name}", pipeline_class=ImageClassificationPipeline)
    answers = np.array([best[0]["label"] for best in stock(pictures, batch_size=100)])
    assert (answers == truth).mean() == pytest.approx(stated(name, "accuracy"), abs=0.09)
    assert (answers == [row["label"] for row in predict(f"model_cards/{name}", tmp_path / "test")]).mean() > 0.9
    assert run_snippet(name, image=pictures[0])["label"] == answers[0]
    Image.fromarray(images[0]).save(tmp_path / "float.tif")
    with pytest.raises(ValueError, match="clips files to 8 bits"):
        stock(str(tmp_path / "float.tif"))


def test_the_particle_classifiers_card_is_true_and_its_snippet_runs(particles, monkeypatch):
    name = "nuvit-cryoem-igg1d"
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
    assert 'checkpoint = "mine"' in text and "import nuvit_hf" not in text and "nuvit_hf.checkpoint" not in text
    assert (tmp_path / "mine" / "modeling_reconstruction.py").is_file()


@pytest.mark.parametrize("labels", [{"num_labels": 1}, {"id2label": {0: "age"}}])
def test_a_classifier_opened_with_one_output_regresses(labels):
    folder = ROOT / "model_cards" / "nuvit-cifar10"
    model = AutoModelForImageClassification.from_pretrained(folder, ignore_mismatched_sizes=True, **labels)
    targets = torch.tensor([3.0, -1.5])
    result = model(torch.randn(2, 3, 32, 32), labels=targets)
    torch.testing.assert_close(result.loss, (result.logits[:, 0] - targets).square().mean())


def test_train_then_eval_changes_nothing():
    model, images = (
        AutoModelForImageClassification.from_pretrained(ROOT / "model_cards" / "nuvit-cifar10"),
        torch.randn(2, 3, 32, 32),
    )
    config, logits = model.config.to_dict(), model(images).logits
    assert model.train().eval()(images).logits.equal(logits) and model.config.to_dict() == config


STANDALONE = """
import sys
sys.modules["nuvit_hf"] = None
import numpy as np, transformers
given = dict(np.load("arrays.npz"))
images, poses = given.pop("images"), {name: given.pop(name) for name in ("rotations", "shifts", "pixel_size")}
for name, kind, output in [("igg1d", "ImageClassification", "logits"), ("reconstruction", "PreTraining", "latents")]:
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=True)
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, trust_remote_code=True)
    np.save(output, model(**processor(images, ctf=given, return_tensors="pt", **poses))[output].detach())
"""


def test_the_published_particle_models_take_arrays_without_this_package(particles, tmp_path):
    for name in ("igg1d", "reconstruction"):
        publish(ROOT / "model_cards" / f"nuvit-cryoem-{name}", to_dir=tmp_path / name)
    found = read_particles(particles).subset(range(50))
    arrays = particle_arguments(found)
    poses = {name: arrays[name] for name in ("rotations", "shifts", "pixel_size")}
    np.savez(tmp_path / "arrays.npz", images=7 * found.read_images(range(50)), **poses, **arrays["ctf"])
    subprocess.run([sys.executable, "-c", STANDALONE], cwd=tmp_path, check=True)
    latents, answers = embed(tmp_path / "reconstruction", particles)[:50], predict(tmp_path / "igg1d", particles)[:50]
    np.testing.assert_allclose(np.load(tmp_path / "latents.npy"), latents, atol=0.05)
    assert np.mean(np.load(tmp_path / "logits.npy").argmax(1) + 1 == [int(row["label"]) for row in answers]) > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x | {"images": -x["images"]}, "opposite sign.*gain=-1"),
        (lambda x: x | {"ctf": x["ctf"] | {"defocus_u": 1.5}}, "looks like µm"),
        (lambda x: x | {"ctf": x["ctf"] | {"voltage": 3e5}}, "voltage must be from"),
        (lambda x: x | {"ctf": {"defocus": 1e4}}, "ctf lacks amplitude_contrast"),
        (lambda x: x | {"rotations": x["rotations"][:, 0]}, r"rotations has shape \(100, 3\)"),
        (lambda x: x | {"rotations": 2 * x["rotations"]}, "must be rotation matrices"),
        (lambda x: x | {"pixel_size": 30.0}, "pixel_size must be one number"),
        (lambda x: x | {"pixel_size": None}, "all three"),
    ],
)
def test_particle_arrays_that_would_be_misread_are_refused(particles, change, message):
    processor, found = (
        AutoImageProcessor.from_pretrained(ROOT / "model_cards" / "nuvit-cryoem-igg1d"),
        read_particles(particles).subset(range(100)),
    )
    with pytest.raises(ValueError, match=message):
        processor(**change(particle_arguments(found) | {"images": found.read_images(range(100))}))


if __name__ == "__main__":
    rounded = {key: values.double().round(decimals=6).tolist() for key, values in outputs(sys.argv[1]).items()}
    Path(__file__).with_name(f"{sys.argv[1]}.json").write_text(json.dumps(rounded) + "\n")


def test_the_wheel_lists_every_package_and_names_find_the_checkpoints(tmp_path, monkeypatch):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "nuvit_hf").rglob("*.py")}
    assert set(listed) == found | {"nuvit_hf.model_cards"}
    monkeypatch.chdir(tmp_path)
    assert load_any_model("nuvit-cifar100")[0].config.num_labels == 100
    assert AutoModelForImageClassification.from_pretrained(nuvit_hf.checkpoint("nuvit-cifar10")).num_labels == 10


def test_a_command_prints_its_answer_and_nothing_from_the_libraries(tmp_path):
    Image.new("RGB", (32, 32), "green").save(tmp_path / "green.png")
    command = [sys.executable, "-m", "nuvit_hf", "predict", "nuvit-cifar10", tmp_path / "green.png"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(result.stdout.splitlines()) == 2 and not result.stderr
