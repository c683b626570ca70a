from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf.classify.recipe import ClassificationRecipe, image_defaults
from nuvit_hf.io.errors import InputError
from nuvit_hf.metrics.classification import score_logits, top_classes
from nuvit_hf.metrics.evaluate_metrics import ClassificationScores
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.optimizers import make_optimizer
from nuvit_hf.train.recipe import Schedule, read_recipe
from nuvit_hf.workflows import reconstruct, train


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training:\n  epoch: 3", "r.yaml, training: epoch is not a known key. Did you mean epochs"),
        ("model: {hiden_size: 3}", "hiden_size is not a known key. Did you mean hidden_size"),
        ("model: {hidden_size: wide}", "hidden_size is 'wide'"),
        ("colour: red", "colour is not a known key. Use one of seed"),
        ("training: {batch_size: 0}", "training, batch_size: Input should be greater"),
        ("training: {epochs: 1}\ntraining: {batch_size: 2}", "duplicate key"),
        ("training: [", "cannot be read as YAML"),
        ("just words", "must hold 'key: value' lines"),
    ],
)
def test_a_bad_recipe_names_its_key(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_recipe(tmp_path / "r.yaml", ClassificationRecipe)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_as_people_type_it(tmp_path, encoding):
    text = "# 2 Å a pixel\r\ndata:\r\nmodel:\r\n  layer_norm_eps: 1e-5\r\ntraining:\r\n  learning_rate: 1e-4\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    recipe = read_recipe(tmp_path / "r.yaml", ClassificationRecipe)
    assert (recipe.training.learning_rate, recipe.model) == (1e-4, {"layer_norm_eps": 1e-5})


def test_choices_are_read_in_any_letter_case():
    typed = {
        "model": {"token_kind": "Spectral", "hidden_act": "GELU"},
        "training": {"optimizer": "AdamW", "precision": "BFloat16"},
        "data": {"slice_plane": "Coronal", "label_column": "CDR"},
        "augmentation": {"mri": {"sampling": "RADIAL"}},
    }
    recipe = read_recipe(typed, ClassificationRecipe)
    assert recipe.model == {"token_kind": "spectral", "hidden_act": "gelu"}
    assert (recipe.training.optimizer, recipe.training.precision) == ("adamw", "bfloat16")
    assert (recipe.data.slice_plane, recipe.data.label_column) == ("coronal", "CDR")
    assert recipe.augmentation.mri.sampling == "radial"


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[2].glob("training/checkpoints/nuvit-cifar*[0-9].yaml")),
    ids=lambda path: path.name,
)
def test_the_committed_recipes_are_valid(path):
    given = read_recipe(path, ClassificationRecipe)
    defaults = image_defaults(Survey("images", 64, 1, "8_bit", False), 1000, torch.device("cpu"), given.model)
    assert given.over(defaults).config(path.name).to_dict().items() >= given.model.items()


@given(
    side=st.integers(4, 5000),
    count=st.integers(2, 10**7),
    device=st.sampled_from(["cpu", "mps"]),
    chosen=st.fixed_dictionaries(
        {},
        optional={
            "image_size": st.integers(8, 300),
            "hidden_size": st.integers(8, 400),
            "max_frequency": st.floats(0.1, 1),
            "token_kind": st.sampled_from(["spectral", "pixels"]),
        },
    ),
)
def test_the_defaults_fit_whatever_the_user_chose(side, count, device, chosen):
    defaults = image_defaults(Survey("images", side, 3, "8_bit", False), count, torch.device(device), chosen)
    recipe = read_recipe({"model": chosen}, ClassificationRecipe).over(defaults)
    assert recipe.config("").to_dict().items() >= chosen.items()
    assert recipe.training.epochs * np.ceil(count / recipe.training.batch_size) >= 100


def test_muon_agrees_with_torchs_and_leaves_the_rest_to_adamw():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(12, 20), torch.nn.Linear(12, 20)
    theirs.load_state_dict(ours.state_dict())
    start = ours.weight.detach().clone()
    optimizers = [
        make_optimizer(ours, Schedule(learning_rate=0.01, weight_decay=0.5)),
        torch.optim.Muon([theirs.weight], 0.01, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs.bias], 0.01, (0.9, 0.99), weight_decay=0),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()
    torch.testing.assert_close(ours.bias, theirs.bias)


def test_scores_of_a_case_worked_by_hand():
    logits = np.tile(-np.arange(6.0), (4, 1))
    logits[2, 1] = 9
    scores = score_logits(logits, np.array([0, 0, 1, 5]))
    assert ClassificationScores().compute(predictions=top_classes(logits), references=[0, 0, 1, 5]) == scores
    expected = {"accuracy": 0.75, "top5_accuracy": 0.75, "balanced_accuracy": 2 / 3, "macro_f1": 0.6, "kappa": 5 / 9}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(
    ("command", "data", "recipe", "name"),
    [
        (train, "images", {"model": {"representation": "amplitude_phase"}}, "model.representation"),
        (train, "images", {"model": {"token_kind": "pixels", "num_shells": 16}}, "model.num_shells"),
        (train, "images", {"model": {"token_kind": "spectral", "stem_size": 8}}, "model.stem_size"),
        (train, "images", {"model": {"latent_size": 4}}, "model.latent_size"),
        (train, "particles", {"augmentation": {"shift": 0.1}}, "augmentation.shift"),
        (train, "particles", {"model": {"patch_size": 4}}, "model.patch_size"),
        (train, "particles", {"data": {"value_scale": "8_bit"}}, "data.value_scale"),
        (reconstruct, "particles", {"model": {"max_frequency": 0.5}}, "model.max_frequency"),
        (reconstruct, "particles", {"training": {"label_smoothing": 0.1}}, "training.label_smoothing"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(command, data, recipe, name, classes, project, tmp_path):
    with pytest.raises(InputError, match=f"{name} would be ignored"):
        command(classes(tmp_path / "data") if data == "images" else project(count=120), tmp_path / "run", recipe)
    assert not (tmp_path / "run").exists()
