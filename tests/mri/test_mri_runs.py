"""Tables of scans, and the commands on them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mri_files import (
    PATIENT,
    coil_images,
    phantom,
    to_kspace,
    write_dicom_series,
    write_fastmri,
    write_nifti,
    write_oasis,
)
from PIL import Image
from sklearn import metrics
from transformers import pipeline

from nuvit_hf.data.column_choice import ColumnChoice
from nuvit_hf.data.loading import load_splits
from nuvit_hf.data.splits import training_splits
from nuvit_hf.io import InputError
from nuvit_hf.metrics.classification import grade_ranks, score_intervals, score_logits
from nuvit_hf.workflows import evaluate, inspect, predict, publish, simulate_mri, train

QUICK = {"model": {"image_size": 16, "hidden_size": 24, "stem_size": 8}, "training": {"epochs": 15, "batch_size": 6}}
GRADES = {"0": 0.0, "0.5": 0.3, "1": 0.55}


def head(grade, seed, slices=4):
    """A head whose dark centre grows with the grade."""
    radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 24)] * 2))
    return (phantom((slices, 24, 24), seed) + 300) * (GRADES[grade] <= radius) * (radius < 0.9)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A table of 18 subjects with two scans each, as NIfTI and as DICOM. A DICOM folder is named after its patient."""
    folder, rows = tmp_path_factory.mktemp("study"), []
    for number in range(18):
        grade, split = list(GRADES)[number % 3], "train" if number < 12 else "test"
        nifti = write_nifti(folder / f"{number}.nii.gz", head(grade, number, 3 + number % 2) * 7)
        dicom = write_dicom_series(folder / f"{PATIENT['PatientName']} {number}", head(grade, 50 + number))
        rows += [(path.name, grade, f"S{number}", split) for path in (nifti, dicom)]
    pd.DataFrame(rows, columns=["path", "label", "subject", "split"]).to_csv(folder / "scans.csv", index=False)
    return folder / "scans.csv"


@pytest.fixture(scope="module")
def run(study):
    train(study, study.parent / "run", QUICK)
    return study.parent / "run"


def summary(data, columns=None):
    splits = load_splits(data, columns or ColumnChoice())
    return {name: (x.source.names(x.rows), x.fingerprint()) for name, x in splits.items()}


def test_a_run_on_scans_gives_one_answer_a_scan_through_every_interface(study, run):
    record = json.loads((run / "run.json").read_text())
    scores = evaluate(run, study)
    assert scores == {"split": "test", "count": 12, **record["results"]["test"]}
    assert scores["quadratic_kappa"] > 0.85 and record["intervals"]["test"]["groups"] == 6
    answers = predict(run, study)
    piped = pipeline("nuvit-classification", run, device="cpu")([row["file"] for row in answers[:4]], batch_size=3)
    assert len(answers) == 36 and [x[0]["label"] for x in piped] == [row["label"] for row in answers[:4]]
    assert [x[0]["score"] for x in piped] == pytest.approx([row["score"] for row in answers[:4]], abs=1e-5)


def test_nothing_about_a_patient_reaches_the_run_or_the_card(study, tmp_path):
    train(study, tmp_path / "run", QUICK | {"training": {"epochs": 1, "learning_rate": 1e-9}})
    publish(tmp_path / "run", to_dir=tmp_path / "shared")
    assert ">row " in (tmp_path / "run" / "report.html").read_text()  # there are mistakes to list
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert [value for value in PATIENT.values() if str(value).encode() in written] == []


@pytest.mark.parametrize("sampling", ["cartesian", "radial"])
def test_simulated_kspace_is_classified_as_its_scans_are(study, run, tmp_path, sampling):
    table = simulate_mri(study, tmp_path / "k", split="test", sampling=sampling, coils=3, size=32)
    assert pd.read_csv(table)["subject"].nunique() == 6
    assert evaluate(run, tmp_path / "k")["accuracy"] >= evaluate(run, study)["accuracy"] - 1 / 12
    with pytest.raises(InputError, match="already exists"):
        simulate_mri(study, tmp_path / "k")


def test_a_table_as_excel_saves_it_is_the_clean_table(study):
    clean = pd.read_csv(study, dtype=str)
    messy = clean.set_axis(["Path", "LABEL", "Subject ID", "Split"], axis=1)
    messy["LABEL"] = [f"{float(label):.{1 + row % 2}f}".replace(".", ",") for row, label in enumerate(clean["label"])]
    messy.loc[1::4, ["Subject ID", "Split"]] = messy[["Subject ID", "Split"]][1::4].map(str.swapcase)
    messy["Path"] = ".\\" + messy["Path"]
    lines = messy.to_csv(sep=";", index=False).splitlines()
    text = "\r\n".join(["My study;;;", ";;;", *lines[:9], "", *lines[9:], ";;;"])
    study.with_name("messy.CSV").write_text(text, encoding="utf-8-sig")
    clean.astype({"label": float}).to_excel(study.with_name("sheet.xlsx"), startrow=2, index=False)
    assert summary(study.with_name("messy.CSV")) == summary(study.with_name("sheet.xlsx")) == summary(study)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("path", "gone.nii", "there is no file .*gone.nii"),
        ("path", "0.nii.gz", "its file is in the test split, but in the train split in row 2"),
        ("path", "zeros.npy", "zeros.npy.* zero"),
        ("label", "", "label is blank"),
        ("label", "N/A", "label is blank"),
        ("subject", "s0", "its subject is in the test split, but in the train split in row 2"),
        ("split", "later", "split is 'later'"),
    ],
)
def test_a_bad_row_is_named_and_no_run_is_left(study, tmp_path, column, value, message):
    np.save(study.with_name("zeros.npy"), np.zeros((16, 16), np.complex64))
    table = pd.read_csv(study, dtype=str)
    table.loc[30, column] = value
    table.to_csv(study.with_name("bad.csv"), index=False)
    with pytest.raises(InputError, match=f"bad.csv, row 32: .*{message}"):
        train(study.with_name("bad.csv"), tmp_path / "run", QUICK)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("clue", ["dicom", "bids", "pictures"])
def test_class_folders_keep_a_subject_together_with_no_column(tmp_path, clue):
    for number, visit in np.ndindex(8, 3):
        folder = tmp_path / ("ill" if number % 2 else "well")
        folder.mkdir(exist_ok=True)
        if clue == "dicom":
            write_dicom_series(folder / f"{visit}-{number}", head("0", number, 2), PatientID=f"secret{number}")
        elif clue == "bids":
            write_nifti(folder / f"sub-{number}_ses-{visit}_T1w.nii", head("0", number))
        else:
            Image.new("L", (8, 8)).save(folder / f"Patient_{number} slice {visit}.png")
    splits = training_splits(load_splits(tmp_path, ColumnChoice()), "data", 0.3, 0)
    assert {name: (len(x), len(set(x.groups))) for name, x in splits.items()} == {
        "train": (18, 6),
        "validation": (6, 2),
    }
    assert "secret" not in "".join(splits["train"].groups)


def test_a_rare_class_is_found_by_default(tmp_path):
    """The classes overlap, so that the likeliest class of nearly any image is the common one."""
    rng = np.random.default_rng(0)
    for split, name, count in [
        ("train", "common", 380),
        ("train", "rare", 20),
        ("test", "common", 50),
        ("test", "rare", 50),
    ]:
        (tmp_path / "data" / split / name).mkdir(parents=True)
        for number, level in enumerate(rng.normal(1.5 * (name == "rare"), 1, count)):
            np.save(tmp_path / "data" / split / name / f"{number}.npy", np.full((8, 8), level, np.float32))
    model = {"token_kind": "pixels", "image_size": 8, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1}
    default, unweighted = (
        train(
            tmp_path / "data", tmp_path / str(len(x)), {"model": model, "training": {"epochs": 5, "batch_size": 40} | x}
        )
        for x in ({}, {"class_balance": 0})
    )
    assert default["test"]["balanced_accuracy"] > max(0.65, unweighted["test"]["balanced_accuracy"] + 0.1)


def test_the_papers_oasis_recipe_runs_on_a_made_up_download(tmp_path):
    write_oasis(tmp_path / "oasis", ratings=("", "0", "0.5", "1", "0", "0.5", "1", "2"))
    recipe = yaml.safe_load((Path(__file__).parents[2] / "training" / "paper" / "oasis.yaml").read_text())
    recipe["model"]["num_hidden_layers"], recipe["data"]["num_slices"] = 1, 1
    recipe["training"] |= {"epochs": 1, "batch_size": 4}
    results = train(tmp_path / "oasis", tmp_path / "run", recipe)
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert list(config["id2label"].values()) == ["0", "0.5", "1", "2"] and "quadratic_kappa" in results["validation"]
    assert (config["token_kind"], config["hidden_size"], config["num_shells"]) == ("spectral", 384, 128)


def test_inspect_describes_and_draws(study, tmp_path):
    mask = np.arange(24) % 2 == 0
    kspace = write_fastmri(tmp_path / "k.h5", to_kspace(coil_images(head("1", 0))), crop=(12, 24), mask=mask)
    findings, picture = inspect(kspace, tmp_path / "k.png")
    assert findings.facts == {
        "Holds": "Cartesian k-space of 4 slice(s) from 4 coil(s)",
        "Sampling": "50% of a grid of 24 × 24",
        "Image": "12 × 24 pixels",
    }
    assert "undersampled" in findings.notes[0] and Image.open(picture).width > 500
    series = shutil.copytree(study.with_name(f"{PATIENT['PatientName']} 0"), tmp_path / "series")
    assert inspect(series, tmp_path / "s.png")[0].facts["Voxel size"] == "1 × 1.5 × 3 mm"


@pytest.mark.parametrize(
    ("classes", "ranks"),
    [
        (("0", "0.5", "1", "2"), [0, 1, 2, 3]),
        (("MildDemented", "ModerateDemented", "NonDemented", "VeryMildDemented"), [2, 3, 0, 1]),
        (("high", "low", "Medium"), [2, 0, 1]),
        (("Grade II", "Grade_IV", "grade III"), [0, 2, 1]),
        (("-1", "10", "2"), [0, 2, 1]),
        (("glioma", "meningioma", "no tumour"), None),
        (("0", "1"), None),
    ],
)
def test_grades_are_recognised(classes, ranks):
    found = grade_ranks(classes)
    assert (found if found is None else found.tolist()) == ranks


@pytest.mark.parametrize("seed", range(4))
def test_scores_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(seed % 2, 4, 60)
    logits, order = rng.normal(size=(60, 4)) + np.eye(4)[labels], [2, 0, 3, 1]
    answers, present = logits.argmax(1), np.unique(labels)
    assert score_logits(logits, labels, ("2", "4", "1", "3")) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, answers),
            "top5_accuracy": 1,
            "balanced_accuracy": metrics.recall_score(labels, answers, labels=present, average="macro"),
            "macro_f1": metrics.f1_score(labels, answers, labels=present, average="macro"),
            "kappa": metrics.cohen_kappa_score(labels, answers),
            "quadratic_kappa": metrics.cohen_kappa_score(labels, answers, labels=order, weights="quadratic"),
        }
    )


def test_intervals_are_binomial_over_subjects_however_many_scans_each_has():
    subjects = np.arange(100).repeat(10)
    labels = subjects % 2
    logits = np.eye(2)[np.where(subjects < 80, labels, 1 - labels)]
    half_width = 1.96 * np.sqrt(0.8 * 0.2 / 100)
    interval = score_intervals(logits, labels, "ab", subjects)["accuracy"]
    assert interval == pytest.approx([0.8 - half_width, 0.8 + half_width], abs=0.012)
