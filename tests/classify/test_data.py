import shutil

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from nuvit_hf.classify.augmentation import Augmentation, Draws
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.io.errors import InputError
from nuvit_hf.simulate.lattices import LATTICES, lattice_points
from nuvit_hf.train.examples import Examples, encode_labels
from nuvit_hf.train.splits import hold_out, training_splits


def table(labels, **columns):
    images = [Image.new("L", (4, 4), shade) for shade in range(len(labels))]
    return datasets.Dataset.from_dict({"img": images, "Label": labels, **columns}).cast_column("img", datasets.Image())


def named_labels(examples):
    return [examples.classes[label] for label in examples.labels]


def test_stray_files_and_letter_case_change_nothing(classes, tmp_path):
    clean, messy = classes(tmp_path / "clean"), classes(tmp_path / "messy")
    for name in (".DS_Store", "down/Thumbs.db", "down/._0.png", "__MACOSX/down/0.png", ".ipynb_checkpoints/a.png"):
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_text("junk")
    (messy / "down" / "3.png").rename(messy / "down" / "3.PNG")
    fingerprints = [load_splits(folder, ColumnChoice())["train"].fingerprint() for folder in (clean, messy)]
    assert fingerprints[0] == fingerprints[1]
    shutil.copy(clean / "down" / "0.png", messy / "down" / "1.png")
    assert load_splits(messy, ColumnChoice())["train"].fingerprint() != fingerprints[0]


def test_a_class_may_be_called_train(classes, tmp_path):
    splits = load_splits(classes(tmp_path, kinds=("bus", "train")), ColumnChoice())
    assert list(splits) == ["train"] and splits["train"].classes == ("bus", "train")


def test_split_folders_are_known_by_a_word_in_their_names(classes, tmp_path, caplog):
    for name, count in (("seg_train", 3), ("Test_set", 2), ("extra", 1)):
        classes(tmp_path / name, count)
    assert {name: len(split) for name, split in load_splits(tmp_path, ColumnChoice()).items()} == {
        "train": 6,
        "test": 4,
    }
    assert "extra" in caplog.text


def test_parquet_files_are_split_by_name_and_withheld_labels_are_left_out(tmp_path):
    table(["b", "a ", "b"]).to_parquet(tmp_path / "train-00000-of-00002.parquet")
    table(["a"]).to_parquet(tmp_path / "train-00001-of-00002.parquet")
    table(["b"]).to_parquet(tmp_path / "my_val.parquet")
    table([-1, -1]).to_parquet(tmp_path / "test.parquet")
    splits = training_splits(load_splits(tmp_path, ColumnChoice()), "data", None, 0)
    assert {name: named_labels(split) for name, split in splits.items()} == {"train": list("baba"), "validation": ["b"]}
    assert splits["validation"].labels.tolist() == [1]


def test_a_hub_name_goes_to_datasets(monkeypatch):
    split = table([1, 0], coarse=[0, 0]).rename_column("Label", "fine_label")
    split = split.cast_column("fine_label", datasets.ClassLabel(names=["x", "y"]))
    monkeypatch.setattr(datasets, "load_dataset", {"uoft-cs/cifar100": {"train": split, "test": split}}.__getitem__)
    assert named_labels(load_splits("uoft-cs/cifar100", ColumnChoice())["test"]) == ["y", "x"]
    with pytest.raises(InputError, match="nobody/nothing is no file or folder here"):
        load_splits("nobody/nothing", ColumnChoice())


def test_real_slices_are_held_out_by_fold(shared_data):
    splits = training_splits(load_splits(shared_data / "brain_tumour", ColumnChoice()), "data", None, 0)
    folds = [set(split.groups) for split in splits.values()]
    assert [len(fold) for fold in folds] == [3, 1, 1] and len(set.union(*folds)) == 5
    assert sum(map(len, splits.values())) == 3064


@pytest.mark.parametrize(
    ("files", "columns", "message"),
    [
        ({"train": table(["a", None, "b"])}, ColumnChoice(), "row 1: Label is blank"),
        ({"train": table(["a", "b"])}, ColumnChoice("grade"), "no column grade. Its columns are img, Label"),
        ({"train": table(["a", "a"])}, ColumnChoice(), "only the class 'a'"),
        ({"train": table(["a", "b"])}, ColumnChoice(), "too small"),
        ({"test": table(["a", "b"])}, ColumnChoice(), "no training split"),
        ({"train": table(["a", "b"]), "test": table(["c"])}, ColumnChoice(), "has the class 'c'"),
        (
            {"train": table(["a", "b"], Subject=[1, 2]), "test": table(["a"], Subject=[2])},
            ColumnChoice(),
            "group 2 is in both",
        ),
    ],
)
def test_bad_tables_are_explained(tmp_path, files, columns, message):
    for name, rows in files.items():
        rows.to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(InputError, match=message):
        training_splits(load_splits(tmp_path, columns), "data", None, 0)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1, max_size=80), st.booleans())
def test_holding_out_parts_no_group_and_loses_no_row(pairs, groups_are_pure):
    labels, groups = np.array(pairs).T
    groups = groups * 4 + labels if groups_are_pure else groups
    kept, held = hold_out(Examples(None, np.arange(len(labels)), labels, tuple("abcd"), groups), 0.3, 0)
    assert sorted([*kept.rows, *held.rows]) == list(range(len(labels)))
    assert not set(groups[kept.rows]) & set(groups[held.rows])
    if groups_are_pure:
        assert set(kept.labels) == set(labels)


def test_classes_are_in_natural_order():
    labels, names = encode_labels(np.array([10.0, 2.0, 1.0, 2.0]))
    assert names == ("1", "2", "10") and labels.tolist() == [2, 1, 0, 1]


def test_augmentation_moves_and_turns_pixels():
    image, draws = (
        torch.arange(64.0).reshape(1, 1, 8, 8),
        torch.rand(400, len(Draws._fields), generator=torch.manual_seed(0)).numpy(),
    )
    turned = Augmentation(turn=True).apply(image.expand(400, 1, 8, 8), draws)
    symmetries = {np.rot90(x, n).tobytes() for x in (image[0, 0].numpy(), image[0, 0].numpy().T) for n in range(4)}
    assert {x[0].numpy().tobytes() for x in turned} == symmetries
    centres = Augmentation(shift=1 / 8).apply(image.expand(400, 1, 8, 8), draws)[:, 0, 4, 4]
    assert set(centres.tolist()) == set(image[0, 0, 3:6, 3:6].flatten().tolist())


def test_lattices_differ_in_neighbours_and_not_in_density():
    counts, neighbours = {}, {}
    for kind in LATTICES:
        counts[kind] = np.mean([len(lattice_points(kind, 64, 0.3, np.random.default_rng(n))) for n in range(30)])
        points = lattice_points(kind, 64, 0, np.random.default_rng(0))
        distances = np.sort(np.linalg.norm(points - points[np.abs(points - 32).sum(1).argmin()], axis=1))[1:]
        neighbours[kind] = np.unique(distances.round(6), return_counts=True)[1][:3].tolist()
    assert max(counts.values()) / min(counts.values()) < 1.02
    assert neighbours == {"square": [4, 4, 4], "rectangular": [2, 2, 4], "hexagonal": [6, 6, 6], "oblique": [2, 2, 2]}


def test_tilt_zoom_contrast_and_erasing_do_what_they_say():
    image = torch.from_numpy(ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(24, 24)), 2)).float()
    images, draws = image[None, None], np.full((1, len(Draws._fields)), 0.25, np.float32)
    turned = Augmentation(tilt=40).apply(images, draws)[0, 0]
    expected = ndimage.rotate(image, -20, reshape=False, mode="reflect")
    np.testing.assert_allclose(turned, expected, atol=0.1 * image.std())
    smaller = Augmentation(zoom=0.4).apply(images, draws)[0, 0]
    expected = ndimage.affine_transform(image, [1.25, 1.25], -0.25 * 11.5, mode="reflect")
    np.testing.assert_allclose(smaller, expected, atol=0.1 * image.std())
    torch.testing.assert_close(Augmentation(contrast=0.2).apply(images, draws), images * 0.9 - 0.1)
    blank = Augmentation(erase=1 / 3).apply(images, draws)[0, 0] == 0
    assert blank[2:10, 2:10].all() and blank.sum() == 64
