"""A study as its YAML file describes it, and the rows that its runs leave."""

import hashlib
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
from pydantic import BaseModel, ConfigDict

from nuvit_hf.io.files import atomic_path
from nuvit_hf.train.settings_files import read_settings

HERE = Path(__file__).parent
RESULTS = HERE.parent / "results"
NAMES = ("lattices", "diffraction", "cifar", "mri", "cryoem_classification", "cryoem_reconstruction")
ENOUGH_REPEATS = 3
# A timing finds how many examples fill a run's seconds, and a probe tries a learning rate.
Stage = Literal["timing", "probe", "final"]
SCORED: dict[Stage, tuple[str, ...]] = {
    "timing": (),
    "probe": ("validation",),
    "final": ("train", "validation", "test"),
}
Sections = dict[str, Any]  # part of a recipe
Row = dict[str, Any]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Encoder(_Strict):
    """One with `widths` is a ResNet with those stages, and a `ceiling` is a reference that is given the truth.

    One with `examples` sees so many at its own learning rate, however long they take.
    """

    title: str
    recipe: Sections = {}
    widths: list[int] = []
    ceiling: bool = False
    examples: int | None = None
    other_grids: bool = False


class Data(_Strict):
    """`options` go to the function of `study_data` that `maker` names."""

    title: str
    maker: str
    options: dict[str, Any] = {}


class Case(_Strict):
    """Every encoder on every data set. A `variant` changes their recipes, and keeps their learning rates.

    One that costs what the plain encoder does can have `same_steps`, which is more exact than timing it.
    """

    data: list[str]
    encoders: list[str]
    variant: str = ""
    recipe: Sections = {}
    seconds: float | None = None
    same_steps: bool = False


class Claim(_Strict):
    """That `first` is "better" than each of `others`, by about `gain`, or scores the "same", on average over `data`.

    Each is named as "encoder" or "encoder, variant". `column` replaces the study's score.
    """

    text: str
    data: list[str]
    first: str
    others: list[str]
    expects: Literal["better", "same"] = "better"
    gain: float = 0
    column: str | None = None


class Run(NamedTuple):
    data: str
    encoder: str
    case: Case
    seed: int


class Job(NamedTuple):
    """One training on so many `examples`. `widths` make the encoder a ResNet."""

    stage: Stage
    data: Path
    folder: Path
    cache: Path
    settings: Sections
    examples: int
    widths: list[int]
    other_grids: bool


class Study(_Strict):
    """`score` names the columns that decide, and a gap in them below `margin` needs three seeds.

    Trials that all score below `learned_above` are at chance, and choose no learning rate. `seconds` are a run's
    core-seconds, and `probe_share` is the part of them that a trial gets. `repeated` names, by data set, the runs that
    get three seeds. `averages` are sets of folds by title, and the results page shows them in place of the folds.
    """

    title: str
    setup: str
    task: Literal["classification", "reconstruction"] = "classification"
    score: str = "accuracy"
    margin: float = 0.02
    learned_above: float | None = None
    seconds: float
    probe_share: float = 0.2
    recipe: Sections
    encoders: dict[str, Encoder]
    data: dict[str, Data]
    cases: list[Case]
    repeated: dict[str, list[str]] = {}
    averages: dict[str, list[str]] = {}
    claims: list[Claim]

    @classmethod
    def named(cls, name: str) -> "Study":
        return read_settings(HERE / f"{name}.yaml", cls, name)

    def runs(self) -> Iterator[Run]:
        """Yield every run, the first seed of all before any second."""
        for seed, case in product(range(ENOUGH_REPEATS), self.cases):
            for data, encoder in product(case.data, case.encoders):
                if seed == 0 or run_name(encoder, case.variant) in self.repeated.get(data, ()):
                    yield Run(data, encoder, case, seed)

    def first_run(self, encoder: str) -> Run:
        return next(run for run in self.runs() if run.encoder == encoder)

    def settings(self, run: Run, **training: float) -> dict[str, Any]:
        """Return a run's recipe: the study's, under the encoder's, the case's and these settings of `training`."""
        layers = (self.recipe, self.encoders[run.encoder].recipe, run.case.recipe, {"training": training})
        merged: Sections = {}
        for layer in layers:
            merged |= {name: merged.get(name, {}) | x if isinstance(x, dict) else x for name, x in layer.items()}
        return {"seed": run.seed, **merged}

    def seconds_of(self, run: Run) -> float:
        return run.case.seconds or self.seconds

    def fingerprint(self, run: Run) -> str:
        """Identify all in this file that bears on a run's result."""
        parts = [
            self.settings(run),
            self.encoders[run.encoder].examples or self.seconds_of(run),
            self.encoders[run.encoder].widths,
            self.data[run.data].options,
            run.case.same_steps,
            self.probe_share,
        ]
        return "s" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:7]


def run_name(encoder: str, variant: str) -> str:
    """Name runs as claims do."""
    return f"{encoder}, {variant}" if variant else encoder


def read_rows(path: Path) -> list[Row]:
    """Return a results file's rows, each without its blank cells, or none if there is no file yet."""
    rows = pd.read_csv(path, dtype={"variant": str}).fillna({"variant": ""}).to_dict("records") if path.exists() else []
    return [{name: value for name, value in row.items() if pd.notna(value)} for row in rows]


def add_row(path: Path, row: Row) -> None:
    """Add a row and any new columns, atomically."""
    with atomic_path(path) as staged:
        pd.DataFrame([*read_rows(path), row], dtype=object).map(_cell).to_csv(staged, index=False, lineterminator="\n")


def _cell(value: Any) -> Any:
    if not isinstance(value, float) or pd.isna(value):
        return value
    return str(int(value)) if value.is_integer() else f"{value:.5g}"
