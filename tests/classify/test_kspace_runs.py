"""Runs that choose the phase and undersampling for themselves."""

import json

import numpy as np
import pytest
from mri_files import to_kspace

from nuvit_hf import NUViTImageProcessor
from nuvit_hf.io import InputError
from nuvit_hf.simulate.mri import sensitivities
from nuvit_hf.workflows import evaluate, predict, train

Y, X = np.indices((32, 32)) - 16
SHORT = {"training": {"epochs": 6, "batch_size": 8, "precision": "float32"}, "model": {"image_size": 16}}


@pytest.fixture(autouse=True)
def long_trials(monkeypatch):
    monkeypatch.setattr("nuvit_hf.classify.trials._SHARE", 0.45)


def write(folder, count, differ_in, saved_as, seed=0):
    rng = np.random.default_rng(seed)
    for label, sign in {"minus": -1, "plus": 1}.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            spot = sign * np.exp(-((Y - rng.uniform(-4, 4)) ** 2 + (X - rng.uniform(-4, 4)) ** 2) / 6)
            image = (np.hypot(Y, X) < rng.uniform(11, 14)) * (np.exp(1.5j * spot) if differ_in == "phase" else 1 + spot)
            np.save(folder / label / f"{number}.npy", saved_as(image + rng.normal(0, 0.02, X.shape), rng))
    return folder


def as_coils(image, rng):
    return to_kspace(image * sensitivities(32, 4, rng))


def test_classes_that_differ_in_local_phase_are_learned_from_many_coils(tmp_path):
    train(write(tmp_path / "data", 70, "phase", as_coils), run := tmp_path / "run", SHORT)
    assert NUViTImageProcessor.from_pretrained(run).local_phase
    assert evaluate(run, write(tmp_path / "new", 15, "phase", as_coils, 1))["accuracy"] > 0.85


def test_magnitudes_are_kept_where_they_do_and_undersampling_is_learned(tmp_path):
    train(write(tmp_path / "data", 70, "magnitude", as_coils), run := tmp_path / "run", SHORT)
    processor = NUViTImageProcessor.from_pretrained(run)
    assert not processor.local_phase and processor.max_acceleration == 8
    sparse = write(tmp_path / "new", 15, "magnitude", lambda *x: as_coils(*x) * ((X % 3 == 0) | (abs(X) < 3)), 1)
    assert evaluate(run, sparse)["accuracy"] > 0.9 and len(predict(run, sparse)) == 30


def test_a_model_of_complex_images_answers_alike_for_their_coils(tmp_path):
    data = write(tmp_path / "data", 70, "phase", lambda image, rng: image * np.exp(6.3j * rng.random()))
    train(data, run := tmp_path / "run", SHORT)
    images = predict(run, write(tmp_path / "images", 10, "phase", lambda image, _: image, 1))
    coils = write(tmp_path / "coils", 10, "phase", lambda x, _: as_coils(x, np.random.default_rng(2)), 1)
    kspace = predict(run, coils, complex_as="kspace")
    assert [x["label"] for x in kspace] == [x["label"] for x in images] == ["minus"] * 10 + ["plus"] * 10
    assert [x["score"] for x in kspace] == pytest.approx([x["score"] for x in images], abs=0.1)


def test_predict_refuses_sparser_data_and_evaluate_says_so(tmp_path, quick, caplog):
    half = write(tmp_path / "half", 6, "magnitude", lambda *x: as_coils(*x) * ((X % 2 == 0) | (abs(X) < 4)))
    sparse = write(tmp_path / "sparse", 2, "magnitude", lambda *x: as_coils(*x) * ((X % 5 == 0) | (abs(X) < 2)), 1)
    train(half, run := tmp_path / "run", quick)
    assert NUViTImageProcessor.from_pretrained(run).max_acceleration == 1.6 and len(predict(run, half)) == 12
    with pytest.raises(InputError, match=r"0.npy: This k-space is undersampled 3.6 times.*acceleration: 4"):
        predict(run, sparse)
    assert evaluate(run, sparse)["acceleration"] == 3.56 and "predict refuses such data" in caplog.text
    train(half, tmp_path / "cured", quick | {"augmentation": {"mri": {"acceleration": 4}}})
    assert len(predict(tmp_path / "cured", sparse)) == 4

    settings = json.loads((path := run / "preprocessor_config.json").read_text())
    path.write_text(json.dumps({name: x for name, x in settings.items() if name != "max_acceleration"}))
    assert len(predict(run, sparse)) == 4 and "does not record how sparse" in caplog.text
