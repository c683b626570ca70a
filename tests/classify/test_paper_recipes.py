import json
from pathlib import Path

import pytest
import yaml

from nuvit_hf.workflows import simulate_particles, train

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "lattices", "cryobench-classification"])
def test_a_full_size_recipe_takes_a_few_steps(name, tmp_path, classes, request):
    if not name.startswith("cryo"):
        data = classes(tmp_path / "data", count=3)
    else:
        structure = request.getfixturevalue("shared_data") / "structures" / "1hzh.pdb.gz"
        data = simulate_particles(structure, tmp_path / "data", preset="hinge", states=2, count=6, box_size=32)
    recipe = yaml.safe_load((ROOT / "training" / "paper" / f"{name}.yaml").read_text())
    recipe["model"]["num_hidden_layers"] = 1
    recipe["training"] |= {"epochs": 1, "batch_size": 2}
    train(data, tmp_path / "run", recipe)
    config, record = (json.loads((tmp_path / "run" / x).read_text()) for x in ("config.json", "run.json"))
    assert {key: config[key] for key in recipe["model"]} == recipe["model"] and record["history"][-1]["step"] == 2
