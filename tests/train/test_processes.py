"""Two CPU processes on loopback, beside one."""

import json
import os

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from nuvit_hf.train.batches import BatchedArrays, Steps
from nuvit_hf.train.stages import sweep
from nuvit_hf.workflows import predict, train


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 5))
def test_the_parts_of_each_step_average_to_its_whole_batch(count, batch_size, parts):
    examples = BatchedArrays({"values": np.eye(count)})
    whole, shared = (Steps(examples, batch_size, n, 3, lambda rng, _, n: rng.normal(size=(n, 2))) for n in (1, parts))
    assert len(shared) == parts * len(whole)
    assert sum(whole[step]["values"].sum(0) for step in range(len(whole))).tolist() == [1] * count
    for step, name in np.ndindex(len(whole), 2):
        key, pieces = ("values", "draws")[name], [shared[step * parts + part] for part in range(parts)]
        mean = sum(piece[key].mean(0) * piece["share"] for piece in pieces) / parts
        np.testing.assert_allclose(mean, whole[step][key].mean(0), atol=1e-6)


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


SHARING = """
import json, sys
from pathlib import Path
import numpy as np, torch
from nuvit_hf.io import InputError
from nuvit_hf.train import stages
from nuvit_hf.train.processes import go_on_alone, rank, together

folder, stages.SAVE_SECONDS = Path(sys.argv[1]), 0
with together("cpu"):
    total, own, number, threads = torch.zeros(1), [], rank(), torch.get_num_threads()

    def work(chunks):
        for rows in chunks:
            if 30 in rows:
                raise InputError("row 30 is bad")
            own.extend(rows.tolist())
            total.add_(rows.sum())
            yield {"squares": rows**2}

    try:
        stages.sweep(work, np.arange(40), 5, "", folder / "sweep", [total])
    except InputError as error:
        seen = {"rows": own, "error": str(error), "threads": threads, "alone": [go_on_alone(), torch.get_num_threads()]}
        (folder / f"{number}.json").write_text(json.dumps(seen))
"""


def test_a_sweep_is_shared_stops_on_every_process_at_an_error_and_resumes_on_one(launch, tmp_path):
    (tmp_path / "sharing.py").write_text(SHARING)
    launch("torchrun", tmp_path, program=[tmp_path / "sharing.py"], threads=None)
    first, second = (json.loads((tmp_path / f"{number}.json").read_text()) for number in range(2))
    assert first["rows"][::5] == [0, 10, 20] and second["rows"][::5] == [5, 15, 25, 35]
    assert first["error"] == second["error"] == "row 30 is bad"
    cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False))
    assert first["threads"] == second["threads"] == max(1, cores // 2) and first["alone"] == [True, cores]

    total, read = torch.zeros(1), []

    def work(chunks):
        for rows in chunks:
            read.extend(rows)
            total.add_(rows.sum())
            yield {"squares": rows**2}

    squares = sweep(work, np.arange(40), 7, "", tmp_path / "sweep", [total])["squares"]
    assert read == list(range(30, 40)) and total == sum(range(40)) and squares.tolist() == [n**2 for n in range(40)]


def test_two_processes_find_the_volumes_of_a_particle_classifier_as_one_does(project, launch, tmp_path):
    star = project(count=300, states=3)
    recipe = {"model": {"image_size": 16, "hidden_size": 16}, "training": {"epochs": 2, "precision": "float32"}}
    train(star, tmp_path / "alone", recipe)
    launch("torchrun", "train", star, "--out", tmp_path / "shared", "--recipe", tmp_path / "alone" / "recipe.yaml")
    shared, alone = ([row["score"] for row in predict(tmp_path / name, star)] for name in ("shared", "alone"))
    np.testing.assert_allclose(shared, alone, atol=0.01)
