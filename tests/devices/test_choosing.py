"""Which device and recipe a run gets, and what happens when the hardware changes or is too small."""

import inspect
import json
import shutil

import pytest
import torch
import typer.main
from safetensors.torch import load_file
from transformers import Trainer

from nuvit_hf import workflows
from nuvit_hf.classify.recipe import classification_defaults
from nuvit_hf.cli.main import app
from nuvit_hf.cryoem.reconstruction.recipe import reconstruction_defaults
from nuvit_hf.io.errors import InputError, OutOfMemoryError
from nuvit_hf.train import defaults
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.hardware import choose_device, enough_memory, read_ahead

COMMANDS = [
    "train",
    "evaluate",
    "predict",
    "inspect",
    "reconstruct",
    "analyze",
    "embed",
    "volumes",
    "fsc",
    "backproject",
]


def stop_at(step, error, monkeypatch):
    original = Trainer.training_step

    def training_step(trainer, *arguments):
        if trainer.state.global_step == step:
            raise error
        return original(trainer, *arguments)

    monkeypatch.setattr(Trainer, "training_step", training_step)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_that_computes_refuses_a_missing_device_first(name, tmp_path):
    options = {option for parameter in typer.main.get_command(app).commands[name].params for option in parameter.opts}
    assert "--device" in options
    command = getattr(workflows, name)
    needed = [
        x for x in inspect.signature(command).parameters.values() if x.default is x.empty and x.kind != x.VAR_KEYWORD
    ]
    for device in ("cuda:99", "gpu", "meta"):
        with pytest.raises(InputError, match=f"The device {device} cannot be used"):
            command(*[tmp_path / "absent"] * len(needed), device=device)
    assert not any(tmp_path.iterdir())


def test_a_mac_gets_its_cpu_unless_asked_and_the_small_recipes_either_way(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert choose_device(None) == choose_device("CPU") == torch.device("cpu")

    def recipes(device):
        surveys = [Survey(kind, 256, 1, "8_bit", False) for kind in ("images", "posed_particles")]
        found = [classification_defaults(survey, 10_000, torch.device(device), {}) for survey in surveys]
        found.append(reconstruction_defaults(256, 3.0, 10_000, torch.device(device), {}, False))
        return [(recipe["model"], recipe["training"]["epochs"]) for recipe in found]

    assert recipes("mps") == recipes("cpu")
    assert all(small != large for small, large in zip(recipes("mps"), recipes("cuda"), strict=True))


def test_a_run_resumes_on_other_hardware_with_the_recipe_that_it_began_with(trained, tmp_path, monkeypatch):
    data, recipe = trained[1], {"model": {"image_size": 16, "hidden_size": 24}, "training": {"epochs": 2}}
    with monkeypatch.context() as other_machine, pytest.raises(KeyboardInterrupt):
        other_machine.setattr(defaults, "is_large", lambda device: True)
        other_machine.setattr(defaults, "fastest_precision", lambda device: "bfloat16")
        stop_at(2, KeyboardInterrupt, other_machine)
        workflows.train(data, tmp_path, recipe)
    with pytest.raises(InputError, match="different run"):  # a setting that is dropped is a change too
        workflows.train(data, tmp_path, {"model": recipe["model"]})
    monkeypatch.setattr(defaults, "fastest_precision", lambda device: "float32")
    workflows.train(data, tmp_path, recipe)
    assert json.loads((tmp_path / "config.json").read_text())["fine_stem_size"] == 64
    assert "precision: bfloat16" in (tmp_path / "recipe.yaml").read_text()


def test_running_out_of_memory_is_one_error_whose_advice_finishes_the_same_run(trained, tmp_path, monkeypatch):
    run, data, results = trained
    with monkeypatch.context() as small_card:
        stop_at(9, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), small_card)
        with pytest.raises(OutOfMemoryError, match="^The GPU ran out of memory.*--gradient-accumulation-steps 2,"):
            workflows.train(data, tmp_path, run / "recipe.yaml")
    assert workflows.train(data, tmp_path, run / "recipe.yaml", gradient_accumulation_steps=2) == results
    found, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path, run))
    kept = [name for name in expected if not name.endswith("k_proj.bias")]  # whose gradient is rounding error
    torch.testing.assert_close([found[x] for x in kept], [expected[x] for x in kept], atol=1e-3, rtol=0)
    found, expected = (json.loads((folder / "run.json").read_text())["history"] for folder in (tmp_path, run))
    assert [x.get("loss") for x in found] == pytest.approx([x.get("loss") for x in expected], abs=1e-3)


def test_the_hosts_memory_is_named_and_other_failures_keep_their_own_words(trained, tmp_path, monkeypatch):
    with pytest.raises(OutOfMemoryError, match="^This machine ran out of memory. Do less.$"), enough_memory("Do less."):
        torch.empty(2**60, dtype=torch.uint8)

    def fail(*arguments, **settings):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Trainer, "save_model", fail)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        workflows.train(trained[1], tmp_path, trained[0] / "recipe.yaml")


def test_a_disk_that_is_too_small_is_refused_before_it_fills(trained, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=1000))
    with pytest.raises(InputError, match="needs .* GB until the run ends"):
        workflows.train(trained[1], tmp_path / "run", trained[0] / "recipe.yaml")
    assert not (tmp_path / "run").exists()


def test_reading_ahead_keeps_the_order_stays_bounded_and_raises_in_turn():
    started = []

    def read(number):
        started.append(number)
        return 1 / (30 - number)

    results = read_ahead(read, range(1000), torch.device("cuda"))
    assert [next(results) for _ in range(30)] == [1 / (30 - number) for number in range(30)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert len(started) < 60
