"""The studies' machinery, on made-up costs and scores, and on tiny real runs."""

from concurrent.futures import ThreadPoolExecutor

import classifiers
import numpy as np
import pandas as pd
import pytest
import reconstructions
import results_page
import study_data
from run import Runner
from study import NAMES, RESULTS, Claim, Job, Study, read_rows, run_name

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.io import InputError
from nuvit_hf.workflows import simulate_lattices

SECONDS_EACH, BEST_RATES = {"mlp": 2e-4, "paper": 3e-3}, {"mlp": 0.001, "paper": 0.054}


def made_up(train, job):
    name, examples = "mlp" if job.settings["model"]["token_kind"] == "pixels" else "paper", job.examples
    rate = job.settings["training"]["learning_rate"]
    if rate > 0.1:
        raise InputError("The loss diverged")
    score = 0.9 - abs(np.log(rate / BEST_RATES[name])) / 10
    return {"core_seconds": 0.8 + examples * SECONDS_EACH[name], "validation_accuracy": score, "hardware": "one CPU"}


def test_encoders_get_equal_time_and_their_best_rates_and_a_study_resumes(tmp_path):
    study = Study.named("cifar")
    runs = [
        run
        for run in study.runs()
        if run.encoder in SECONDS_EACH and run.case.variant in ("", "enlarged", "real and imaginary")
    ]
    runs, calls = [run for run in runs if run.seed == 0], []

    def attempt(last):
        def execute(*arguments):
            calls.append(None)
            if len(calls) == last:
                raise KeyboardInterrupt
            return made_up(*arguments)

        for run in runs:
            Runner(study, tmp_path, tmp_path / "work", tmp_path / "cifar.csv", "one CPU", execute).finish(run)

    with pytest.raises(KeyboardInterrupt):
        attempt(last=12)
    attempt(last=None)
    rows, search = read_rows(tmp_path / "cifar.csv"), read_rows(tmp_path / "search" / "cifar.csv")
    assert len(rows) == len(runs) == 6 and len(calls) == len(rows) + len(search) + 1
    assert {row["variant"] for row in search} == {"", "enlarged"}
    assert all(row["core_seconds"] == pytest.approx(study.seconds, rel=0.01) for row in rows)
    assert {row["encoder"]: row["learning_rate"] for row in rows} == BEST_RATES
    assert [row["learning_rate"] for row in search if row["stage"] == "probe" and row["encoder"] == "mlp"] == [
        0.001,
        0.00033,
        0.003,
    ]
    elsewhere = Runner(study, tmp_path, tmp_path / "work", tmp_path / "cifar.csv", "a faster CPU", made_up)
    with pytest.raises(InputError, match="begun on one CPU"):
        elsewhere.finish(runs[0]._replace(seed=1))
    study.encoders["mlp"].recipe["model"]["hidden_size"] = 8
    with pytest.raises(InputError, match="other settings"):
        attempt(last=None)


def test_two_workers_share_a_study_and_make_each_run_once(tmp_path):
    study, calls = Study.named("cifar"), []
    study.probe_share = 1
    runs = [run for run in study.runs() if run.encoder in SECONDS_EACH and not run.case.variant]

    def execute(*arguments):
        calls.append(None)
        return made_up(*arguments)

    runner = Runner(study, tmp_path, tmp_path / "work", tmp_path / "cifar.csv", "one CPU", execute)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(runner.finish_all, [runs, runs]))
    rows, search = read_rows(runner.results), read_rows(runner.search)
    assert len(rows) == len(runs) and len(calls) == len(rows) + len(search)
    trials = [row["core_seconds"] for row in search if row["stage"] == "probe" and "core_seconds" in row]
    assert len(trials) >= 6 and trials == pytest.approx([study.seconds] * len(trials), rel=0.01)


@pytest.mark.parametrize(
    ("ours", "theirs", "options", "expected"),
    [
        ([0.6], [0.5], {}, "Held"),
        ([0.5], [0.6], {}, "Did not hold"),
        ([0.51], [0.5], {}, "Too close to call without 3 seeds"),
        ([0.51, 0.512, 0.511], [0.5] * 3, {}, "Held"),
        ([0.52, 0.49, 0.5], [0.5] * 3, {}, "Did not hold: no clear difference"),
        ([0.6, 0.45, 0.53], [0.5] * 3, {}, "Did not hold: no clear difference"),
        ([0.52, 0.49, 0.5], [0.5] * 3, {"expects": "same"}, "Held"),
        ([0.6], [0.5], {"expects": "same"}, "Did not hold"),
        ([0.55], [0.5], {"gain": 0.25}, "Held in sign, but smaller"),
        ([0.6], [], {}, "Not run yet"),
        ([0.012], [0.01], {}, "Not testable: all stayed near the floor"),
    ],
)
def test_a_claim_is_judged_against_its_strongest_rival(ours, theirs, options, expected):
    scores = {"paper": ours, "mlp": [0.01] * 3, "pixel_vit": theirs}
    rows = [(name, name, seed, score) for name in scores for seed, score in enumerate(scores[name])]
    table = pd.DataFrame(rows, columns=["name", "encoder", "seed", "test_accuracy"])
    table = table.assign(data="x", variant="", uses_poses=False)
    claim = Claim(text="", data=["x"], first="paper", others=["mlp", "pixel_vit"], **options)
    assert (
        results_page.verdict(Study.named("cryoem_classification").model_copy(update={"margin": 0.02}), table, claim)[0]
        == expected
    )


@pytest.mark.parametrize("name", NAMES)
def test_every_row_and_claim_belongs_to_planned_runs(name):
    study = Study.named(name)
    Runner(study, RESULTS, RESULTS, RESULTS / f"{name}.csv", "any CPU")  # refuses rows of other settings
    planned = {(run.data, run_name(run.encoder, run.case.variant)) for run in study.runs()}
    assert {(data, x) for claim in study.claims for data in claim.data for x in (claim.first, *claim.others)} <= planned
    assert {(data, x) for data, names in study.repeated.items() for x in names} <= planned


@pytest.mark.parametrize("name", NAMES)
def test_every_row_has_the_rate_that_its_recorded_trials_choose(name, tmp_path):
    runner = Runner(Study.named(name), tmp_path, tmp_path, RESULTS / f"{name}.csv", "any CPU", execute=None)
    used = {(row["encoder"], row["learning_rate"]) for row in read_rows(runner.results) if "learning_rate" in row}
    assert used == {(encoder, runner._best_rate(runner.study.first_run(encoder))) for encoder, _ in used}


def test_the_page_is_that_of_the_committed_rows():
    assert (results_page.DOCS / "results.md").read_text(encoding="utf-8") == results_page.page()


@pytest.mark.parametrize("encoder", ["resnet", "paper"])
def test_only_a_final_run_scores_the_test_split(encoder, tmp_path):
    simulate_lattices(tmp_path / "data", train=6, test=2, size=32)
    study = Study.named("cifar")
    settings = study.settings(study.first_run(encoder), batch_size=10, precision="float32")
    widths = study.encoders[encoder].widths
    probe, final = (
        classifiers.train(Job(x, tmp_path / "data", tmp_path / x, tmp_path, settings, 20, widths, x == "final"))
        for x in ("probe", "final")
    )
    assert probe["validation_accuracy"] == final["validation_accuracy"] and final["epochs"] == 1
    assert "test_accuracy" in final.keys() - probe.keys() and ("finer_grid_accuracy" in final) == (encoder == "paper")


def test_no_fold_is_in_two_splits(shared_data, tmp_path):
    splits = load_splits(study_data.tumour_slices(shared_data, tmp_path, test_fold=1), ColumnChoice())
    folds = {name: set(examples.groups) for name, examples in splits.items()}
    assert folds == {"test": {"1"}, "validation": {"5"}, "train": {"2", "3", "4"}}


def test_the_particle_studies_references_are_far_above_their_floors(shared_data, tmp_path):
    options = {"preset": "hinge", "states": 2, "box_size": 16, "snr": 1}
    data = study_data.particles(shared_data, tmp_path / "data", "1hzh.pdb.gz", 600, 40, **options)
    study = Study.named("cryoem_reconstruction")
    settings = study.settings(study.first_run("mlp"), precision="float32")
    settings["model"] |= {"image_size": 16, "patch_size": 16, "hidden_size": 32}
    widths = [16, 32]  # on a CPU, torch corrupts its memory in the backward pass of much narrower ones
    row = reconstructions.train(Job("final", data, tmp_path / "run", tmp_path / "cache", settings, 256, widths, False))
    assert classifiers.ceiling(data)["test_accuracy"] > 0.9
    assert not row["uses_poses"] and reconstructions.ceiling(data)["test_fsc_auc"] > row["test_consensus_fsc_auc"]
