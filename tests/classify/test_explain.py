"""Explanations of classes that differ in one known band."""

import numpy as np
import pandas as pd
import pytest
import torch

from nuvit_hf import NUViTForImageClassification
from nuvit_hf.classify.attribution import attribute
from nuvit_hf.io import InputError
from nuvit_hf.train.examples import FieldOfView
from nuvit_hf.workflows import explain, train

BANDS = {"low": 0.08, "high": 0.2}  # in cycles per pixel of the files, which are larger than the model's images


@pytest.fixture(scope="module")
def bands(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("bands"), np.random.default_rng(0)
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(48)] * 2))
    for label, middle in BANDS.items():
        (folder / "data" / label).mkdir(parents=True)
        for number in range(40):
            spectrum = np.fft.fft2(rng.normal(size=(48, 48))) / (radius + 0.1) * (1 + 2 * (abs(radius - middle) < 0.02))
            np.save(folder / "data" / label / f"{number}.npy", np.fft.ifft2(spectrum).real)
    return folder


@pytest.mark.parametrize("tokens", [{"token_kind": "wave_packets"}, {"token_kind": "spokes", "spoke_stem": "peaks"}])
def test_the_known_band_drives_the_answer(bands, tokens, tmp_path):
    recipe = {
        "model": tokens | {"image_size": 32, "hidden_size": 24},
        "training": {"epochs": 8, "precision": "float32"},
    }
    train(bands / "data", tmp_path / "run", recipe)
    files = [bands / "data" / label / "0.npy" for label in BANDS]
    rows = explain(tmp_path / "run", files, tmp_path / "why")
    assert [row["label"] for row in rows] == list(BANDS) and rows[0]["unit"] == "cycles per pixel"
    assert [row["peak"] for row in rows] == pytest.approx(list(BANDS.values()), abs=0.03)
    profiles = pd.read_csv(tmp_path / "why" / "profiles.csv")
    assert profiles.loc[profiles[profiles.label == "high"].contribution.idxmax()].radius == pytest.approx(
        rows[1]["peak"], 1e-3
    )
    assert len(list((tmp_path / "why").glob("*.png"))) == 2
    assert "Which frequencies each class is told by" in (tmp_path / "run" / "report.html").read_text()
    with pytest.raises(InputError, match="already exists"):
        explain(tmp_path / "run", files, tmp_path / "why")
    with pytest.raises(InputError, match="has no class middle"):
        explain(tmp_path / "run", files, tmp_path / "other", label="middle")


def test_the_contributions_add_up_to_the_change_of_the_logit(trained):
    model = NUViTForImageClassification.from_pretrained(trained[0])
    image = torch.sin(torch.arange(16.0)).expand(1, 1, 16, 16)
    logits = model(torch.cat([image, image.mean().expand_as(image)])).logits.detach()
    margins = logits[:, 1] - logits.mean(1)
    found = attribute(model, image, 1, FieldOfView(32, 32, "mm"), steps=128)
    assert (
        found.polar.sum()
        == pytest.approx(found.local.sum(), 1e-3)
        == pytest.approx(float(margins[0] - margins[1]), 0.03)
    )
    assert found.radii[found.profile.argmax()] == pytest.approx(16 / (2 * np.pi) / 32, abs=0.02)
    angle = (found.polar.sum(0).argmax() + 0.5) / found.polar.shape[1] * 360 % 180
    assert abs(angle - 90) < 12  # the wave runs along x
