"""The README and docs/: their Python runs, their recipes and commands parse, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer.main
import yaml
from mri_files import phantom, write_dicom_series
from PIL import Image

from nuvit_hf import workflows
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.cli.main import app
from nuvit_hf.cryoem.reconstruction.recipe import ReconstructionRecipe
from nuvit_hf.train.recipe import read_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    found = [
        (page, code) for page in PAGES for code in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    return pytest.mark.parametrize("code", [code for _, code in found], ids=[page.name for page, _ in found])


@pytest.fixture(scope="module")
def workplace(shared_data, tmp_path_factory):
    """A folder with the files that the snippets name."""
    folder = tmp_path_factory.mktemp("docs")
    (folder / "model_cards").symlink_to(ROOT / "model_cards")
    (folder / "RUN").symlink_to(ROOT / "model_cards" / "nuvit-cifar100")
    Image.new("RGB", (50, 40), "olive").save(folder / "photo.png")
    write_dicom_series(folder / "series_folder", phantom())
    shutil.copy(shared_data / "kspace" / "radial_cardiac_25_projections.mat", folder / "radial.mat")
    shutil.copy(shared_data / "structures" / "1hzh.pdb.gz", folder)
    job = folder / "Refine3D" / "job042"
    workflows.simulate_particles(folder / "1hzh.pdb.gz", job, preset="hinge", states=3, count=500).rename(
        job / "run_data.star"
    )
    np.save(folder / "keep.npy", [1, 5])
    return folder


@blocks("python")
def test_python_runs(code, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    exec(code.replace("count=50_000", "count=20, states=2"), {})


@blocks("yaml")
def test_recipes_are_valid(code):
    settings = yaml.safe_load(code)
    read_recipe(settings, ReconstructionRecipe if "maps" in settings else ClassificationRecipe)


@blocks("sh")
def test_commands_have_the_options_that_are_shown(code):
    for line in re.findall(r"(?:^nuvit|-m nuvit_hf) (.*)", code.replace("\\\n", " "), re.MULTILINE):
        words, command = shlex.split(re.sub(r"[][]", "", line), comments=True), typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], target
