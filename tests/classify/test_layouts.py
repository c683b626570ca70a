"""Data sets as Hugging Face lays them out, and folders as people leave them."""

import json
import shutil
import zipfile

import datasets
import numpy as np
import pandas as pd
import pytest
import yaml
from particle_projects import write_project
from PIL import Image
from transformers import Trainer

from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import hub_name, load_splits, load_unlabelled
from nuvit_hf.io import InputError
from nuvit_hf.workflows import train


def write_images(folder, labels, start=0):
    """Return a row for each label. An image's shade is its number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(len(labels)):
        Image.new("L", (4, 4), start + number).save(folder / f"{number}.png")
    return pd.DataFrame({"file_name": [f"{n}.png" for n in range(len(labels))], "label": list(labels)})


def write_parquet(path, labels, start=0):
    images = [Image.new("L", (4, 4), start + number) for number in range(len(labels))]
    path.parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict({"image": images, "label": list(labels)}).to_parquet(path)


def write_card(folder, configs):
    listed = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in files.items()]}
        for name, files in configs.items()
    ]
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': listed})}---\n")


def read(data):
    """Return each split's labels by the shades of their images."""
    found = {}
    for name, examples in load_splits(data, ColumnChoice()).items():
        shades = [int(x.max()) for x in examples.source.map_items(np.asarray, examples.rows, False)]
        found[name] = dict(zip(shades, np.array(examples.classes)[examples.labels].tolist(), strict=True))
    return found


@pytest.fixture(params=["folder", "name"])
def data(request, tmp_path, monkeypatch):
    """The scratch folder as DATA: by its path, or by a name for which the loader is pointed at it."""
    if request.param == "folder":
        return str(tmp_path)
    for function in ("load_dataset", "get_dataset_config_names"):
        real = getattr(datasets, function)
        monkeypatch.setattr(datasets, function, lambda _, *rest, real=real, **more: real(str(tmp_path), *rest, **more))
    return "owner/name"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_files_give_the_labels(tmp_path, suffix):
    for split, labels, start in (("train", "aba", 0), ("test", "ba", 10)):
        rows, path = write_images(tmp_path / split, labels, start), tmp_path / split / f"metadata.{suffix}"
        if suffix == "jsonl":
            rows.to_json(path, orient="records", lines=True)
        else:
            getattr(rows, f"to_{suffix}")(path, index=False)
    assert read(tmp_path) == {"train": {0: "a", 1: "b", 2: "a"}, "test": {10: "b", 11: "a"}}


def test_one_metadata_file_may_list_every_split_and_its_codes_stay_apart(tmp_path):
    parts = {
        "train": write_images(tmp_path / "train", ["1.1", "1.10", "2.0"]),
        "test": write_images(tmp_path / "test", "2", 9),
    }
    rows = pd.concat([x.assign(file_name=f"{name}/" + x["file_name"]) for name, x in parts.items()])
    rows.to_csv(tmp_path / "metadata.csv", index=False, sep=";", encoding="utf-8-sig")
    assert read(tmp_path) == {"train": {0: "1.1", 1: "1.10", 2: "2"}, "test": {9: "2"}}


def test_a_split_column_of_a_metadata_file_is_obeyed_or_refused(tmp_path):
    rows = write_images(tmp_path, "abb")
    rows.assign(split=["train", "train", "Test"]).to_json(tmp_path / "metadata.jsonl", orient="records", lines=True)
    assert read(tmp_path) == {"train": {0: "a", 1: "b"}, "test": {2: "b"}}
    rows.assign(split=["train", "later", "test"]).to_json(tmp_path / "metadata.jsonl", orient="records", lines=True)
    with pytest.raises(InputError, match="split is 'later'"):
        read(tmp_path)


def test_metadata_without_labels_leaves_class_folders_as_they_are(tmp_path):
    write_images(tmp_path / "a", "x"), write_images(tmp_path / "b", "x", 1)
    (tmp_path / "metadata.csv").write_text("file_name,caption\na/0.png,dark\nb/0.png,darker\n")
    assert read(tmp_path) == {"train": {0: "a", 1: "b"}}


@pytest.mark.parametrize("names", [("train", "test"), ("Training set", "seg_val"), ("train", "val", "extra")])
def test_a_splits_name_is_never_a_class(tmp_path, names):
    for name in names:
        write_images(tmp_path / name, "xx")
    with pytest.raises(InputError, match="are splits, not classes"):
        read(tmp_path)


def test_classes_may_have_a_splits_word_in_their_names(tmp_path):
    for number, name in enumerate(["bullet train", "cat", "test tube"]):
        write_images(tmp_path / name, "x", number)
    assert read(tmp_path) == {"train": {0: "bullet train", 1: "cat", 2: "test tube"}}


def test_every_part_of_a_split_is_read(tmp_path, data, caplog):
    splits = ["train_a", "train_b", "val_id", "val_ood", "extra"]
    for number in range(len(splits)):
        write_parquet(tmp_path / "data" / f"{number}.parquet", "ab", 2 * number)
    write_card(tmp_path, {"default": {split: f"data/{n}.parquet" for n, split in enumerate(splits)}})
    assert read(data) == {"train": dict(enumerate("abab")), "validation": dict(enumerate("abab", 4))}
    assert "extra" in caplog.text


def test_a_config_is_asked_for_and_chosen(tmp_path, data):
    write_parquet(tmp_path / "organ" / "train.parquet", "ab")
    write_parquet(tmp_path / "path" / "train.parquet", "cd", 5)
    with pytest.raises(InputError, match="each hold a train split"):
        read(tmp_path)
    write_card(tmp_path, {name: {"train": f"{name}/train*"} for name in ("organ", "path")})
    with pytest.raises(InputError, match="several configs: organ, path. Choose one, as in .*:organ"):
        read(data)
    with pytest.raises(InputError, match="no config skin, only organ, path"):
        read(f"{data}:skin")
    assert read(f"{data}:path") == {"train": {5: "c", 6: "d"}}
    assert hub_name(f"{data}:path") == (data if data == "owner/name" else None)


@pytest.mark.parametrize("labels_in", ["metadata", "folders"])
def test_zipped_images_are_read(tmp_path, tmp_path_factory, data, labels_in):
    rows = write_images(images := tmp_path_factory.mktemp("images"), "abb")
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        for name, label in rows.to_numpy():
            archive.write(images / name, name if labels_in == "metadata" else f"{label}/{name}")
        if labels_in == "metadata":
            archive.writestr("metadata.csv", rows.to_csv(index=False))
    assert read(data) == {"train": {0: "a", 1: "b", 2: "b"}}


def test_one_zip_file_may_hold_every_split(tmp_path, tmp_path_factory):
    write_images(images := tmp_path_factory.mktemp("images"), "xxx")
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for number, folder in enumerate(["train/a", "train/b", "test/b"]):
            archive.write(images / f"{number}.png", f"pets/{folder}/{number}.png")
    assert read(tmp_path) == {"train": {0: "a", 1: "b"}, "test": {2: "b"}}


def test_codes_are_two_classes_and_spellings_of_a_number_one(tmp_path):
    def examples(labels):
        write_images(tmp_path, labels).to_csv(tmp_path / "labels.csv", index=False)
        return load_splits(tmp_path, ColumnChoice())["train"]

    found = examples(["1.1", "1.10", "1", "1.0", "1,0", "0.50", "0,5"])
    assert [found.classes[x] for x in found.labels] == ["1.1", "1.10", "1", "1", "1", "0.5", "0.5"]
    assert examples(["1.10", "2.50", "3.0"]).relabel(("1.1", "1.10", "2.5", "3"), "a model").labels.tolist() == [
        1,
        2,
        3,
    ]
    with pytest.raises(InputError, match="has the class '1.10'"):
        examples(["1.1", "1.10"]).relabel(("1.1", "2"), "a model")


def test_a_run_inside_its_data_resumes(classes, quick, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(classes(tmp_path))
    (tmp_path / "runs").mkdir()
    step = Trainer.training_step

    def stop_halfway(trainer, *arguments):
        if trainer.state.global_step > 12:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "training_step", stop_halfway)
        train(".", "runs/a", quick)
    with caplog.at_level("INFO", "nuvit_hf"):
        train(".", "runs/a", quick)
    assert "Resuming from step" in caplog.text
    assert list(json.loads((tmp_path / "runs/a/config.json").read_text())["label2id"]) == ["across", "down"]
    shutil.move(tmp_path / "runs", tmp_path / "old")
    assert load_splits(".", ColumnChoice())["train"].classes == ("across", "down")


def test_options_for_files_are_obeyed_or_refused_in_any_layout(tmp_path):
    write_parquet(tmp_path / "set" / "train.parquet", "abab")
    star = write_project(tmp_path / "particles", count=12)
    source = load_splits(tmp_path / "set", ColumnChoice(), significant_bits=12)["train"].source
    assert [x.tolist() for x in source.metadata(np.arange(2))] == [["12", "12"]]
    for data, option in [
        (tmp_path / "set", {"axes": "y,x"}),
        (tmp_path / "set", {"ctf": "ctf.pkl"}),
        (star, {"axes": "y,x"}),
    ]:
        with pytest.raises(InputError, match=f"has no use for --{min(option)}"):
            load_splits(data, ColumnChoice("rlnOpticsGroup" if data == star else None), **option)
    with pytest.raises(InputError, match="has no use for --significant-bits"):
        load_unlabelled([star], significant_bits=12)


@pytest.mark.parametrize(
    "pattern",
    ["{Split}Set/{name}", "{split}set/{name}", "{name}/{split}", "a_{split}/a_{split}/{name}", "all/{split}/{name}"],
)
def test_splits_are_found_however_their_folders_lie(tmp_path, pattern):
    for split, count in ("train", 3), ("test", 1):
        for name in "cat", "dog":
            write_images(tmp_path / pattern.format(split=split, Split=split.title(), name=name), "x" * count)
    found = load_splits(tmp_path, ColumnChoice())
    assert {split: (len(x), x.classes) for split, x in found.items()} == {
        "train": (6, ("cat", "dog")),
        "test": (2, ("cat", "dog")),
    }


@pytest.mark.parametrize("folders", ["trainA trainB testA testB", "fold1/cat fold1/dog fold2/cat fold2/dog"])
def test_parts_of_a_set_are_not_classes(tmp_path, folders):
    for folder in folders.split():
        write_images(tmp_path / folder, "xx")
    with pytest.raises(InputError, match="not classes"):
        load_splits(tmp_path, ColumnChoice())


def test_a_column_of_splits_is_known_by_its_values(tmp_path):
    write_images(tmp_path, "ababab").assign(Set=["Train"] * 4 + ["Test"] * 2).to_csv(tmp_path / "t.csv", index=False)
    assert {name: len(x) for name, x in load_splits(tmp_path / "t.csv", ColumnChoice()).items()} == {
        "train": 4,
        "test": 2,
    }


def test_a_parquet_files_own_column_of_splits_is_used(tmp_path):
    images = [Image.new("L", (4, 4), shade) for shade in range(6)]
    cells = {"image": images, "label": list("ababab"), "split": ["test"] * 2 + ["train"] * 4}
    datasets.Dataset.from_dict(cells).to_parquet(tmp_path / "all.parquet")
    found = load_splits(tmp_path / "all.parquet", ColumnChoice())
    shades = {
        name: [np.max(x) for x in own.source.map_items(np.asarray, own.rows, False)] for name, own in found.items()
    }
    assert shades == {"test": [0, 1], "train": [2, 3, 4, 5]}
    datasets.Dataset.from_dict(cells | {"split": ["holdout"] * 2 + ["train"] * 4}).to_parquet(tmp_path / "odd.parquet")
    with pytest.raises(InputError, match="a row's split is 'holdout'"):
        load_splits(tmp_path / "odd.parquet", ColumnChoice())
