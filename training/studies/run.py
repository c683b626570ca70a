"""Run a study on one core, and add a row to training/results/NAME.csv for each run. The same command resumes it.

    python training/studies/run.py NAME SOURCES [--data NAME ...] [--encoders NAME ...] [--variants NAME ...]

SOURCES is a folder with the data that docs/results.md lists. The variant "none" is the plain encoder. Simulated data
and checkpoints go to runs/studies, and the trials that time an encoder and choose its learning rate to
training/results/search/NAME.csv. To use more cores, give the command once for each.
"""

import argparse
import gc
import multiprocessing
import resource
import shutil
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import classifiers
import numpy as np
import reconstructions
import study_data
import torch
from filelock import FileLock, Timeout
from study import HERE, NAMES, RESULTS, Job, Row, Run, Stage, Study, add_row, read_rows

from nuvit_hf.cli.main import keep_freed_memory
from nuvit_hf.io import InputError
from nuvit_hf.train.hardware import describe_hardware

# Two timings must differ by this share of a run, so that a training's fixed cost can be told from its steps.
TIMING_GAP = 1 / 40
RATE_STEP, MOST_RATES = 3, 5
_FIRST_TIMED_STEPS = 10  # fewer would skip some validations and saves, which are most of that fixed cost
_PRELOADED = [
    *(f"nuvit_hf.workflows.{name}" for name in ("training", "reconstruction", "evaluation")),
    "nuvit_hf.cryoem.reconstruction.scores",
    "nuvit_hf.classify.hub",
    "transformers.models.resnet.modeling_resnet",
]
_TASKS = {"classification": classifiers, "reconstruction": reconstructions}


def _measured(job: Callable[..., Row], *arguments: Any) -> Row:
    torch.set_num_threads(1)
    keep_freed_memory()
    gc.freeze()  # collecting would copy the pages that are shared with the server
    row = job(*arguments)
    return row | {
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "hardware": describe_hardware(),
    }


def in_new_process(job: Callable[..., Row], *arguments: Any) -> Row:
    """Run a job with a peak of memory of its own. The libraries are imported once for all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measured, job, *arguments).result()


@dataclass
class Runner:
    """Gives each run the examples that fill its seconds, and the learning rate that did best in trials."""

    study: Study
    sources: Path
    work: Path
    results: Path
    hardware: str
    execute: Callable[..., Row] = in_new_process

    @property
    def search(self) -> Path:
        return self.results.parent / "search" / self.results.name

    def __post_init__(self) -> None:
        planned = [self._key(run) for run in self.study.runs()]
        for path in (self.results, self.search):
            for row in read_rows(path):
                if {name: row[name] for name in planned[0]} not in planned:
                    raise InputError(
                        f"{path} has a row of {row['encoder']} on {row['data']} from other settings than the study's. "
                        "Restore them, or remove such rows and that study's folder in runs/studies."
                    )

    def _require_one_machine(self, variant: str) -> None:
        """Refuse to add to a variant of another machine, whose seconds bought another amount of training."""
        rows = [row for row in read_rows(self.search) if row["variant"] == variant]
        if others := {row.get("hardware", self.hardware) for row in rows} - {self.hardware}:
            raise InputError(
                f"{self.results.name} was begun on {min(others)}, and this is {self.hardware}. To start again, remove "
                f"{self.results}, {self.search} and that study's folder in runs/studies."
            )

    def _key(self, run: Run) -> Row:
        return _names(run) | {"settings": self.study.fingerprint(run)}

    def finish_all(self, runs: list[Run]) -> None:
        """Make these runs. One whose encoder is busy in another process waits its turn, since they share trials."""
        waiting = deque(runs)
        while waiting:
            run = waiting.popleft()
            try:
                with self._lock(f"encoder-{run.encoder}", timeout=0.1):
                    self.finish(run)
            except Timeout:
                waiting.append(run)

    def _lock(self, name: str, timeout: float = -1) -> FileLock:
        return FileLock(self.work / "locks" / name, timeout)

    def _add(self, path: Path, row: Row) -> None:
        with self._lock("rows"):
            add_row(path, row)

    def finish(self, run: Run) -> None:
        """Make a run, and any short runs that it depends on, unless its row is there."""
        if any(self._key(run).items() <= row.items() for row in read_rows(self.results)):
            return
        if self.study.encoders[run.encoder].ceiling:
            self._add(self.results, self._key(run) | self.execute(_TASKS[self.study.task].ceiling, self._data(run)))
        else:
            first = self.study.first_run(run.encoder)
            rate, examples = self._best_rate(first), self.study.encoders[run.encoder].examples
            examples = examples or self._examples(first if run.case.same_steps else run, 1, ("timing", "probe"))
            self._train(run, "final", rate, examples)

    def _data(self, run: Run) -> Path:
        data = self.study.data[run.data]
        with self._lock(f"data-{run.data}"):
            return getattr(study_data, data.maker)(self.sources, self.work / "data" / run.data, **data.options)

    def _train(self, run: Run, stage: Stage, rate: float, examples: int) -> None:
        row = self._key(run) | {"learning_rate": rate, "examples_seen": examples}
        folder, is_final = self.work / "runs" / "-".join(map(str, [stage, *row.values()])), stage == "final"
        settings, encoder = self.study.settings(run, learning_rate=rate), self.study.encoders[run.encoder]
        cache, other_grids = self.work / "inputs" / run.data, is_final and encoder.other_grids
        job = Job(stage, self._data(run), folder, cache, settings, examples, encoder.widths, other_grids)
        print(f"Starting {folder.name}", flush=True)
        try:
            row |= self.execute(_TASKS[self.study.task].train, job)
        except InputError as error:
            if stage != "probe" or "diverged" not in str(error):
                raise
        self._add(self.results if is_final else self.search, row if is_final else {"stage": stage} | row)
        shutil.rmtree(folder, ignore_errors=True)

    def _short_runs(self, run: Run, *stages: str) -> list[Row]:
        wanted = {"encoder": run.encoder, "variant": run.case.variant}
        return [row for row in read_rows(self.search) if row["stage"] in stages and wanted.items() <= row.items()]

    def _examples(self, run: Run, share: float, stages: tuple[str, ...]) -> int:
        """Return this share of the examples that fill the run's seconds, by a line through the short runs' times."""
        self._require_one_machine(run.case.variant)
        seconds, schedule = self.study.seconds_of(run), self.study.settings(run)["training"]
        batch, gap = schedule["batch_size"], TIMING_GAP * seconds
        while len(rows := self._short_runs(run, "timing")) < 2 or np.ptp(list(map(_step_seconds, rows))) < gap:
            growth = round(np.clip(2 * gap / max(_step_seconds(rows[-1]), 0.1), 2, 30)) if rows else 0
            examples = growth * int(rows[-1]["examples_seen"]) if rows else _FIRST_TIMED_STEPS * batch
            self._train(run, "timing", schedule["learning_rate"], examples)
        rows = [row for row in self._short_runs(run, *stages) if "core_seconds" in row]  # unless it diverged
        each, fixed = np.polyfit([row["examples_seen"] for row in rows], list(map(_step_seconds, rows)), 1)
        allowed = seconds - rows[-1].get("preparation_seconds", 0) - fixed
        if (steps := round(share * allowed / each / batch)) < 1:
            raise InputError(f"{run.encoder} has no time left for a step. Give the study less data or more seconds.")
        return batch * steps

    def _best_rate(self, first: Run) -> float:
        """Try the encoder's own rate and its neighbours on its first data, and go on while the best is at an end."""
        middle = self.study.settings(first)["training"]["learning_rate"]
        if self.study.encoders[first.encoder].examples:
            return middle
        column = "validation_accuracy" if self.study.task == "classification" else "validation_elbo"
        while True:
            rows = self._short_runs(first, "probe")
            scores = {
                round(np.log(row["learning_rate"] / middle) / np.log(RATE_STEP)): row.get(column, -np.inf)
                for row in rows
            }
            best = max(scores, key=scores.__getitem__, default=0)
            if scores and scores[best] < (self.study.learned_above or -np.inf):
                best = 0
            untried = [step for step in (0, -1, 1, best - 1, best + 1) if step not in scores]
            step = untried[0] if untried and len(scores) < MOST_RATES else None
            rate = float(f"{middle * float(RATE_STEP) ** (best if step is None else step):.2g}")
            if step is None:
                return rate
            self._train(first, "probe", rate, self._examples(first, self.study.probe_share, ("timing",)))


def _names(run: Run) -> Row:
    return {"data": run.data, "encoder": run.encoder, "variant": run.case.variant, "seed": run.seed}


def _step_seconds(row: Row) -> float:
    return row["core_seconds"] - row.get("preparation_seconds", 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("sources", type=Path)
    for option in ("--data", "--encoders", "--variants"):
        parser.add_argument(option, nargs="+", help="only these")
    options = parser.parse_args()
    torch.set_num_threads(1)
    study, work = Study.named(options.name), HERE.parents[1] / "runs" / "studies" / options.name
    runs = list(study.runs())
    variants = options.variants and ["" if name == "none" else name for name in options.variants]
    for column, wanted in (("data", options.data), ("encoder", options.encoders), ("variant", variants)):
        if unknown := set(wanted or ()) - {_names(run)[column] for run in study.runs()}:
            parser.error(f"{options.name} has no {column} {min(unknown)}. See {HERE / options.name}.yaml.")
        runs = [run for run in runs if wanted is None or _names(run)[column] in wanted]
    try:
        Runner(study, options.sources, work, RESULTS / f"{options.name}.csv", describe_hardware()).finish_all(runs)
    except InputError as error:
        parser.exit(1, f"Error: {error}\n")


if __name__ == "__main__":
    main()
