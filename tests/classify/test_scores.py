import tracemalloc

import datasets
import numpy as np
import pytest
import starfile
import torch
from sklearn import metrics

from nuvit_hf.io import InputError
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.metrics.evaluate_metrics import ClassificationScores
from nuvit_hf.workflows import evaluate, train


def guesses(count):
    rng = np.random.default_rng(count)
    labels = np.arange(60) % count
    return rng.normal(size=(60, count)) + np.eye(count)[labels], labels


@pytest.mark.parametrize("count", [2, 5, 6, 10])
def test_a_top_5_is_shown_only_where_it_can_be_wrong(count):
    logits, labels = guesses(count)
    expected = pytest.approx(metrics.top_k_accuracy_score(labels, logits, k=5)) if count > 5 else None
    assert score_logits(logits, labels).get("top5_accuracy") == expected


@pytest.mark.parametrize(
    ("classes", "are_grades"),
    [("0123456789", False), ("12345678", False), ("01234", True), ([f"grade {n}" for n in range(10)], True)],
)
def test_digits_are_not_grades(classes, are_grades):
    assert ("quadratic_kappa" in score_logits(*guesses(len(classes)), classes)) == are_grades


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.argmax(1),
        lambda x: x.argmax(1).astype(float).tolist(),
        lambda x: torch.tensor(x).argmax(1),
        lambda x: x,
        lambda x: torch.tensor(x, requires_grad=True).softmax(1),
        lambda x: np.eye(x.shape[1])[x.argmax(1)],
        lambda x: np.argsort(-x, 1).tolist(),
    ],
)
def test_the_metric_takes_classes_logits_and_rankings(form, count):
    (logits, labels), weights, metric = guesses(count), np.arange(60), ClassificationScores()
    metric.add(prediction=form(logits)[0], reference=labels[0])
    scores = metric.compute(predictions=form(logits)[1:], references=labels[1:], sample_weight=weights)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, logits.argmax(1), sample_weight=weights))
    assert ("top5_accuracy" in scores) == (count > 5 and np.ndim(form(logits)) == 2)


@pytest.mark.parametrize("predictions", [[0.2, 0.9], [[0.2], [0.9]], [[1, 0, 0], [0, 0, 1]], [[np.nan, 1.0]] * 2])
def test_the_metric_refuses_what_is_no_class(predictions):
    with pytest.raises(InputError, match="are not classes"):
        ClassificationScores().compute(predictions=predictions, references=[0, 1])


def test_particles_class_numbers_are_not_grades(project, tmp_path):
    star = project(count=120)
    table = starfile.read(star)
    table["particles"]["rlnClassNumber"] = np.arange(120) % 3 + 1
    starfile.write(table, star)
    recipe = {"model": {"token_kind": "spectral", "image_size": 16, "hidden_size": 8}, "training": {"epochs": 0.1}}
    assert "quadratic_kappa" not in train(star, tmp_path, recipe)["validation"] | evaluate(tmp_path, star)


def test_no_command_holds_every_class_for_every_example(tmp_path):
    """NumPy reports its arrays to tracemalloc. All logits of the validation split would take 36 MB."""
    count, rng = 3000, np.random.default_rng(0)
    images = [{"bytes": b"P5 8 8 255 " + rng.bytes(64), "path": None} for _ in range(2 * count)]
    table = datasets.Dataset.from_dict({"image": images, "label": [f"kind {n // 2}" for n in range(2 * count)]})
    table.to_parquet(tmp_path / "train.parquet")
    model = {"token_kind": "pixels", "image_size": 8, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1}
    train(tmp_path, tmp_path / "run", {"model": model, "training": {"epochs": 0.01, "batch_size": 256}})
    tracemalloc.start()
    try:
        assert evaluate(tmp_path / "run", tmp_path)["count"] == count
        assert tracemalloc.get_traced_memory()[1] < 4 * count**2 / 2
    finally:
        tracemalloc.stop()
