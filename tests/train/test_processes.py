"""Two CPU processes on loopback, beside one."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from nuvit_hf.train.batches import BatchedArrays, Steps


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 5))
def test_the_parts_of_each_step_average_to_its_whole_batch(count, batch_size, parts):
    examples = BatchedArrays({"values": np.eye(count)})
    whole, shared = (Steps(examples, batch_size, n, seed=3, noise_size=2) for n in (1, parts))
    assert len(shared) == parts * len(whole)
    assert sum(whole[step]["values"].sum(0) for step in range(len(whole))).tolist() == [1] * count
    for step, name in np.ndindex(len(whole), 2):
        key, pieces = ("values", "noise")[name], [shared[step * parts + part] for part in range(parts)]
        mean = sum(piece[key].mean(0) * piece["share"] for piece in pieces) / parts
        torch.testing.assert_close(mean, whole[step][key].mean(0), atol=1e-6, rtol=0)


def test_two_processes_train_the_classifier_that_one_does(trained, launch, tmp_path):
    run, data, results = trained
    output = launch("torchrun", "train", data, "--out", tmp_path / "run", "--recipe", run / "recipe.yaml")
    assert output.count("Report:") == output.count("Recipe:") == 1
    record, alone = (json.loads((folder / "run.json").read_text()) for folder in (tmp_path / "run", run))
    assert record["results"] == results and record["hardware"].startswith("2 × ")
    for key in ("loss", "eval_loss", "eval_accuracy"):
        found, expected = ([entry[key] for entry in x["history"] if key in entry] for x in (record, alone))
        assert found == pytest.approx(expected, abs=1e-3)
    found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "run", run))
    # Softmax ignores the keys' bias, so its gradient is rounding error, which Adam scales up.
    kept = [name for name in expected if not name.endswith("k_proj.bias")]
    torch.testing.assert_close([found[x] for x in kept], [expected[x] for x in kept], atol=1e-3, rtol=0)
