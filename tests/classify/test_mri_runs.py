"""Tables of scans, and the commands on them."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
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

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits, load_unlabelled
from nuvit_hf.classify.subjects import find_subjects
from nuvit_hf.io import InputError
from nuvit_hf.metrics.classification import grade_ranks, ranking_scores, score_logits
from nuvit_hf.metrics.resampling import bootstrap
from nuvit_hf.train.examples import Examples
from nuvit_hf.train.splits import hold_out, training_splits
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
        ("path", "0.nii.gz", "its file has the split test, but train in row 2"),
        ("path", "zeros.npy", "zeros.npy.* zero"),
        ("label", "", "label is blank"),
        ("label", "N/A", "label is blank"),
        ("label", "#DIV/0!", "label is blank"),
        ("subject", "s0", "its subject has the split test, but train in row 2"),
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
            "balanced_accuracy": metrics.recall_score(labels, answers, labels=present, average="macro"),
            "macro_f1": metrics.f1_score(labels, answers, labels=present, average="macro"),
            "kappa": metrics.cohen_kappa_score(labels, answers),
            "quadratic_kappa": metrics.cohen_kappa_score(labels, answers, labels=order, weights="quadratic"),
        }
    )


def test_intervals_are_binomial_over_subjects_however_many_scans_each_has():
    subjects = np.arange(100).repeat(10)
    labels = subjects % 2
    ranked = np.where(subjects < 80, labels, 1 - labels)[:, None]
    half_width = 1.96 * np.sqrt(0.8 * 0.2 / 100)
    interval = bootstrap(ranking_scores(ranked, labels, "ab"), subjects)["accuracy"]
    assert interval == pytest.approx([0.8 - half_width, 0.8 + half_width], abs=0.012)


def test_clues_to_a_subject_join_and_other_words_are_none(tmp_path):
    names = ["sub-acute/a", "sub-acute/b", "patient7/a", "x/Patient_7", "subj01", "sub_01_b", "sub-pd2", "sub-pd2_b"]
    found = find_subjects([Path(name) for name in names], has_mri=False)
    assert np.unique(found, return_counts=True)[1].tolist().count(2) == 3 and found[0] != found[1]
    ids = {"subject1a": "A", "subject1b": "A", "subject1b/again": "B", "subject2": "C"}
    series = [write_dicom_series(tmp_path / name, head("0", 0, 2), PatientID=x) for name, x in ids.items()]
    assert find_subjects(series, has_mri=True).tolist() == [str(series[0])] * 3 + [str(series[3])]
    anonymous = [write_dicom_series(tmp_path / name, head("0", 0, 2), PatientID="anon") for name in "ab"]
    assert len(set(find_subjects([*anonymous, tmp_path / "c.nii"], has_mri=True))) == 3


def test_a_subject_is_known_through_links_and_may_not_span_folds(study, tmp_path):
    rows = ["path,label,fold"]
    for number in range(8):
        (tmp_path / f"sub-{number // 2}_run-{number}.nii.gz").symlink_to(study.with_name(f"{number}.nii.gz"))
        rows.append(f"sub-{number // 2}_run-{number}.nii.gz,{'+-'[number // 4]},{number % 2}")
    (tmp_path / "t.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    examples = load_splits(tmp_path / "t.csv", ColumnChoice())["train"]
    assert len(set(examples.groups)) == 4 and examples.classes == ("+", "-")
    (tmp_path / "t.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="row 3: its subject has the fold 1, but 0 in row 2"):
        load_splits(tmp_path / "t.csv", ColumnChoice())


def test_previews_and_companion_files_are_no_examples(tmp_path, monkeypatch):
    for name in ("ill", "well"):
        series = write_dicom_series(tmp_path / name / "series", head("0", 0))
        for number in range(12):
            Image.new("L", (8, 8)).save(series / f"{number}.jpg")
        nibabel.save(nibabel.Nifti1Pair(head("0", 1), np.eye(4)), tmp_path / name / "pair.img.gz")
        nibabel.save(nibabel.AnalyzeImage(head("0", 2), np.eye(4)), tmp_path / name / "spm.img")
        scipy.io.savemat(tmp_path / name / "spm.mat", {"mat": np.eye(4)})
    monkeypatch.chdir("/")
    names = summary(tmp_path)["train"][0]
    assert [Path(name).name for name in names] == ["pair.img.gz", "series", "spm.img"] * 2
    assert len(load_unlabelled([tmp_path / "ill"])[0]) == 3 + 12


def test_radial_data_without_a_trajectory_is_not_taken_for_images(study, tmp_path):
    simulate_mri(study, tmp_path / "k", split="test", sampling="radial", coils=1, size=32)
    for number in range(6):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{number}.npy", np.load(tmp_path / "k" / f"{number:06d}.npy")[0, 0])
    with pytest.raises(InputError, match="pass --trajectory"):
        train(tmp_path / "data", tmp_path / "run", QUICK)


def test_a_model_of_scans_reads_a_slice_alike_in_any_type(run, tmp_path):
    picture = head("1", 0)[1]
    Image.fromarray((picture / picture.max() * 255).astype(np.uint8)).save(tmp_path / "a.png")
    Image.fromarray(picture.astype(np.uint16)).save(tmp_path / "b.png")
    np.save(tmp_path / "c.npy", picture * 1e-6)
    scores = [row["score"] for row in predict(run, tmp_path)]
    assert len(scores) == 3 and np.ptp(scores) < 0.01


def test_a_new_scan_of_a_subject_that_was_trained_on_is_not_unseen(study, run, tmp_path):
    table = pd.read_csv(study, dtype=str).drop(columns="split")
    table.to_csv(study.with_name("unsplit.csv"), index=False)
    before = evaluate(run, study.with_name("unsplit.csv"))
    for number in range(18):
        path = write_nifti(tmp_path / f"{number}.nii", head("0", 100 + number))
        table.loc[len(table)] = [str(path), "0", f"S{number}"]
    table.to_csv(study.with_name("unsplit.csv"), index=False)
    assert (before["split"], before["count"], evaluate(run, study.with_name("unsplit.csv"))["count"]) == (
        "unseen",
        18,
        27,
    )


def test_simulation_slices_scans_as_a_run_did(study, run, tmp_path):
    like = shutil.copytree(run, tmp_path / "like")
    settings = json.loads((like / "preprocessor_config.json").read_text()) | {"slice_plane": "coronal", "num_slices": 7}
    (like / "preprocessor_config.json").write_text(json.dumps(settings))
    simulate_mri(study, tmp_path / "k", split="test", like=like, coils=1)
    assert len(np.load(tmp_path / "k" / "000000.npy")) == 7  # no scan has that many axial slices


@pytest.mark.parametrize("seed", range(8))
def test_validation_has_every_grade_when_a_subject_changes_grade(seed):
    subjects = np.arange(30).repeat(2)
    labels = np.append(subjects[:-1] // 10, 1)
    held = hold_out(Examples(None, np.arange(60), labels, ("0", "1", "2"), subjects), None, seed)[1]
    assert set(held.labels) == {0, 1, 2}
