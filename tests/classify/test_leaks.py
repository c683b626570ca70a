"""Rows that belong together, copies across splits, and files whose format gives their class away."""

import json
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.shortcuts import find_shortcuts
from nuvit_hf.cli import classification
from nuvit_hf.io import InputError
from nuvit_hf.train.splits import training_splits
from nuvit_hf.workflows import evaluate, publish, train

PATIENTS = np.arange(30).repeat(4)
LABELS, ROWS = PATIENTS % 2, np.arange(120)
BRIEF = {"model": {"image_size": 16, "hidden_size": 24, "stem_size": 8}, "training": {"epochs": 1, "batch_size": 16}}


@pytest.fixture(params=["csv", "parquet"])
def split(request, tmp_path):
    """Split 120 rows with these columns. Return what they were grouped by, and the rows that are held out."""

    def run(label=LABELS, is_test=None, group_by=None, **columns):
        table = pd.DataFrame({"label": label, **columns})
        names = np.where(ROWS < 0 if is_test is None else is_test, "test", "train")
        if request.param == "csv":
            for row in ROWS:
                (tmp_path / f"{row}.png").touch()
            table.assign(path=[f"{row}.png" for row in ROWS], split=names).to_csv(tmp_path / "labels.csv", index=False)
        else:
            table["image"] = [{"bytes": b"", "path": ""}] * 120
            for name in set(names):
                datasets.Dataset.from_pandas(table[names == name], preserve_index=False).to_parquet(
                    tmp_path / f"{name}.parquet"
                )
        splits = training_splits(load_splits(tmp_path, ColumnChoice(group=group_by)), "data", None, 0)
        held = splits["validation"].rows
        return splits["train"].grouped_by, held if request.param == "csv" else ROWS[names == "train"][held]

    return run


def is_whole(groups, held):
    return not set(groups[held]) & set(np.delete(groups, held))


@pytest.mark.parametrize("name", ["PTID", "case_id"])
def test_a_column_of_any_name_groups_the_rows_and_ordinary_ones_do_not(split, name):
    ordinary = {
        "sex": np.where(PATIENTS % 4 < 2, "F", "M"),
        "scanner": PATIENTS % 4,  # two for each class
        "ward": np.where(LABELS, "ill", "well"),
        "site": np.where(LABELS, PATIENTS % 6, 9),  # one class comes from one site
        "visit": ROWS % 4,
        "weight": ROWS + 0.5,
    }
    grouped_by, held = split(**ordinary, **{name: [f"p{x}" for x in PATIENTS]})
    assert grouped_by == (name,) and is_whole(PATIENTS, held) and len(held) == 16 and set(LABELS[held]) == {0, 1}


def test_columns_that_restate_the_label_or_ignore_it_group_nothing(split):
    others = {"ward": LABELS + 5, "sex": ROWS % 2, "fine_label": PATIENTS, "note": [None] * 120}
    assert split(**others, luck=np.where(ROWS == 1, 0, ROWS))[0] == ()


def test_numbers_that_start_again_in_each_class_group_the_rows_but_those_of_slices_do_not(split):
    grouped_by, held = split(Tier=PATIENTS // 2, visit=ROWS % 4)
    assert grouped_by == ("Tier within each class",) and is_whole(PATIENTS, held) and set(LABELS[held]) == {0, 1}
    shuffled = np.random.default_rng(0).permutation(PATIENTS)
    grouped_by, held = split(shuffled % 2, **{"Mouse ID": shuffled // 2})
    assert grouped_by == ("Mouse ID within each class",) and is_whole(shuffled, held)
    assert split(ROWS // 60, slice=ROWS % 15)[0] == ()
    assert split(batch=np.where(LABELS, PATIENTS, 1))[0] == ()  # one class could not be held out


def test_numbers_may_start_again_in_each_split_too(split):
    grouped_by, held = split(is_test=PATIENTS >= 20, animal=PATIENTS % 20 // 2)
    assert grouped_by == ("animal within each class",) and is_whole(PATIENTS, held)


def test_a_patient_may_change_class_or_lack_a_name(split):
    grouped_by, held = split(np.where(ROWS == 0, 1, LABELS), subj=np.where(ROWS > 115, np.nan, PATIENTS))
    assert grouped_by == ("subj",) and is_whole(np.where(ROWS > 115, ROWS, PATIENTS), held)


def test_scans_of_one_patient_join(split):
    assert is_whole(PATIENTS, split(scan_id=ROWS // 2, PTID=PATIENTS)[1])


def test_a_patient_in_two_splits_is_refused_but_a_scanner_is_not(split):
    with pytest.raises(InputError, match="grouped by PTID, the group 0 is in both"):
        split(is_test=ROWS % 4 == 0, PTID=PATIENTS)
    assert split(is_test=ROWS % 4 == 0, PTID=PATIENTS, group_by="None")[0] == ()
    assert split(is_test=PATIENTS > 21, scanner=PATIENTS % 4)[0] == ()


@pytest.mark.parametrize("name", ["subject", "PTID"])
def test_folds_beside_subjects_are_held_out_whole_unless_they_part_one(split, name):
    grouped_by, held = split(fold=PATIENTS % 5, **{name: PATIENTS})
    assert "fold" in grouped_by and len(held) == 24 and is_whole(PATIENTS % 5, held)
    grouped_by, held = split(fold=ROWS % 5, **{name: PATIENTS})
    assert grouped_by == (name,) and is_whole(PATIENTS, held)


def test_copies_in_the_test_split_are_counted_and_not_scored(trained, quick, tmp_path):
    data = shutil.copytree(trained[1], tmp_path / "data")
    for path in (data / "Train" / "down").iterdir():  # under the wrong class, so that they would lower the score
        shutil.copy(path, data / "test" / "across" / f"copy-{path.name}")
    assert train(data, tmp_path / "run", quick)["test"]["accuracy"] == 1
    assert "12 of the test split&#39;s 22 examples are copies" in (tmp_path / "run" / "report.html").read_text()
    publish(tmp_path / "run", to_dir=tmp_path / "shared")
    for model in ("run", "shared"):
        assert evaluate(tmp_path / model, data).items() >= {"count": 10, "left_out": 12, "accuracy": 1}.items()


def test_splits_that_are_all_copies_get_no_score(classes, tmp_path):
    for name in ("train", "val", "test"):
        classes(tmp_path / "data" / name)
    assert list(train(tmp_path / "data", tmp_path / "run", BRIEF)) == ["validation"]
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["copies"] == {"test": 24} and record["data"]["validation"]["count"] == 2
    with pytest.raises(InputError, match="copies from another split"):
        evaluate(tmp_path / "run", tmp_path / "data")


def test_copies_within_the_data_are_held_out_together(classes, tmp_path):
    for path in list(classes(tmp_path / "data").glob("*/*.png")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
    train(tmp_path / "data", tmp_path / "run", BRIEF)
    assert len(set(np.load(tmp_path / "run" / "trained_on.npy"))) == 22  # of 24 images, each of which is there twice
    assert evaluate(tmp_path / "run", tmp_path / "data")["count"] == 4


def test_a_copy_in_another_format_is_a_copy(trained, tmp_path):
    data = shutil.copytree(trained[1], tmp_path / "data")
    for path in (data / "Train" / "down").iterdir():
        Image.open(path).save(data / "test" / "down" / f"{path.stem}.bmp")
    train(data, tmp_path / "run", BRIEF)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["copies"] == {"test": 12}
    assert evaluate(trained[0], data).items() >= {"count": 10, "left_out": 12}.items()


def write_noise(folder, sides, types):
    """Write 20 images for each class. `sides` and `types` take the class and the image's number."""
    rng = np.random.default_rng(0)
    for label, number in np.ndindex(3, 20):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        side, kind = sides(label, number), types(label, number)
        Image.fromarray(rng.integers(np.iinfo(kind).max, size=(side, side), dtype=kind)).save(
            folder / f"{label}/{number}.png"
        )
    return folder


@pytest.mark.parametrize(
    ("sides", "types", "expected"),
    [
        (lambda label, n: 16 + 30 * label + n, lambda label, n: np.uint8, ["image size"]),
        (lambda label, n: 16, lambda label, n: np.uint8 if label else np.uint16, ["bit depth"]),
        (lambda label, n: 16 + n, lambda label, n: np.uint8 if n % 2 else np.uint16, []),
    ],
)
def test_a_size_or_depth_that_gives_a_class_away_is_found(tmp_path, sides, types, expected):
    examples = load_splits(write_noise(tmp_path, sides, types), ColumnChoice())["train"]
    assert list(find_shortcuts(examples, False)) == expected


def test_a_shortcut_is_named_wherever_the_score_is(tmp_path, capsys):
    data, run = write_noise(tmp_path / "data", lambda label, _: 16 + 8 * label, lambda *_: np.uint8), tmp_path / "run"
    classification.train(str(data), run, BRIEF)
    publish(run, to_dir=tmp_path / "shared")
    assert json.loads((run / "run.json").read_text())["shortcuts"] == {"image size": 1}
    for text in (
        capsys.readouterr().out,
        (run / "report.html").read_text(),
        (tmp_path / "shared/README.md").read_text(),
    ):
        assert "image size alone predicts the class (balanced accuracy 100%)" in text


def test_patients_in_merged_cells_or_who_often_change_class_stay_together(split):
    grouped_by, held = split(PTID=[f"p{x}" if row % 4 == 0 else None for row, x in enumerate(PATIENTS)])
    assert grouped_by == ("PTID",) and is_whole(PATIENTS, held)
    grouped_by, held = split(np.where((PATIENTS < 6) & (ROWS % 2 == 0), 1 - LABELS, LABELS), PTID=PATIENTS)
    assert grouped_by == ("PTID",) and is_whole(PATIENTS, held)


def test_a_gray_picture_saved_again_in_colour_is_a_copy(trained, tmp_path):
    data = shutil.copytree(trained[1], tmp_path / "data")
    for path in (data / "Train" / "down").iterdir():
        Image.open(path).convert("RGB").save(data / "test" / "down" / f"{path.stem}-rgb.png")
    assert evaluate(trained[0], data).items() >= {"count": 10, "left_out": 12}.items()


def test_gray_against_colour_is_named_as_that(tmp_path):
    for mode in "L", "RGB":
        (tmp_path / mode).mkdir()
        for number in range(20):
            Image.new(mode, (4, 4), number).save(tmp_path / mode / f"{number}.png")
    assert find_shortcuts(load_splits(tmp_path, ColumnChoice())["train"], False) == {"the number of channels": 1}
