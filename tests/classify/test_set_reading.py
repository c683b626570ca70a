"""A set is read in one way, which the model keeps, and each of its files is decoded once."""

import base64
import json
import logging
from collections import Counter

import datasets
import h5py
import numpy as np
import pytest
import torch
from mri_files import coil_images, phantom, to_kspace, write_nifti
from PIL import Image
from transformers import pipeline

from nuvit_hf import NUViTImageProcessor
from nuvit_hf.classify import kept_items
from nuvit_hf.classify.file_sources import FileSource
from nuvit_hf.classify.hub import TableImages
from nuvit_hf.io import InputError, items
from nuvit_hf.io.items import Entry
from nuvit_hf.simulate.mri import Acquisition
from nuvit_hf.workflows import evaluate, inspect, predict, train

CPU = torch.device("cpu")
BRIEF = {"model": {"image_size": 16, "hidden_size": 16, "stem_size": 8}, "training": {"epochs": 1}}
HEADS = [phantom((3, 32, 32), seed) for seed in range(8)]
FILLING = HEADS[0] + 2000  # its k-space does not show where the image's centre is


def save(folder, arrays, suffix=".npy"):
    """Write the arrays into two class folders in turn."""
    paths = [folder / "ab"[number % 2] / f"{number}{suffix}" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array) if suffix == ".npy" else Image.fromarray(array).save(path)
    return paths


def prepare(paths, full_turn=False, reading=None, **options):
    """Return the slices of a set, and the settings that a model of it would store."""
    source, rows = FileSource([Entry(path, options) for path in paths]), np.arange(len(paths))
    processor = NUViTImageProcessor(32, full_turn=full_turn, reading=reading)
    settings = source.calibrate(rows, processor, CPU)
    chunks = source.prepared(rows, processor.with_settings(**settings))
    return [slices[:, 0].numpy() for chunk in chunks for slices in chunk], settings


def assert_shows(found, expected):
    np.testing.assert_allclose(found / found.max(), expected / expected.max(), atol=1e-4)


def plain_fft(volume):
    return np.fft.fft2(coil_images(volume[:1])[0]).astype(np.complex64)


def radar(seed, target=None):
    rng = np.random.default_rng(seed)
    patch = (rng.normal(size=(24, 24)) + 1j * rng.normal(size=(24, 24))).astype(np.complex64)
    if target is not None:
        patch[tuple(target)] = 80
    return patch


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A model of k-space that was saved from a plain `fft2`."""
    folder = tmp_path_factory.mktemp("plain")
    save(folder / "data", [plain_fft(phantom((1, 32, 32), seed)) for seed in range(20)])
    train(folder / "data", folder / "run", BRIEF | {"calibrate": False})
    return folder / "run"


def test_a_file_that_shows_nothing_follows_its_set(tmp_path, caplog):
    volumes = [*HEADS[:3], FILLING]
    with caplog.at_level(logging.INFO, "nuvit_hf"):
        found, settings = prepare(save(tmp_path, [plain_fft(x) for x in volumes]))
    for slices, volume in zip(found, volumes, strict=True):
        assert_shows(slices, volume[:1])
    assert settings["reading"]["image_centre"] == "corner"
    assert caplog.text.count("--axes coil,y,x --image-centre corner --kspace-centre corner") == 1


def test_an_object_at_one_edge_and_a_shifted_echo_are_not_moved(tmp_path):
    volumes = [*HEADS[:3], np.roll(HEADS[3], 16, 1), HEADS[4]]
    arrays = [to_kspace(coil_images(x[:1])[0]) for x in volumes]
    arrays[4] = np.roll(arrays[4], 5, 2)
    for slices, volume in zip(prepare(save(tmp_path, arrays))[0], volumes, strict=True):
        assert_shows(slices, volume[:1])


def test_axes_that_one_file_leaves_unclear_are_those_of_its_set(tmp_path):
    volumes = [*HEADS[:3], HEADS[3][[0, 0, 0]], HEADS[4][:1]]
    for slices, volume in zip(prepare(save(tmp_path, [to_kspace(x) for x in volumes]))[0], volumes, strict=True):
        assert_shows(slices, volume)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (plain_fft(HEADS[0]), "its peak is elsewhere.*--kspace-centre corner"),
        (np.fft.fftshift(plain_fft(HEADS[0]), (1, 2)), "wraps around.*--image-centre corner"),
        (to_kspace(coil_images(HEADS[0][:1])[0]).transpose(1, 2, 0), "axes 0 and 1"),
        (to_kspace(HEADS[0]), "reads as coils are plainly slices"),
        (coil_images(HEADS[0][:1])[0], "does not look like Cartesian"),
    ],
)
def test_a_file_that_contradicts_its_set_is_refused(tmp_path, odd, message):
    paths = save(tmp_path, [*(to_kspace(coil_images(x[:1])[0]) for x in HEADS[1:]), odd])
    with pytest.raises(InputError, match=f"7.npy.*{message}"):
        prepare(paths)


def test_every_route_reads_a_lone_file_as_the_training_set_was(run, tmp_path):
    stored = json.loads((run / "preprocessor_config.json").read_text())["reading"]
    assert (stored["axes.3d"], stored["kspace_centre"], stored["image_centre"]) == ("coil,y,x", "corner", "corner")
    kspace, picture, centred = save(tmp_path, [plain_fft(FILLING), FILLING[0], to_kspace(FILLING[0])])
    expected, ours = predict(run, picture)[0]["score"], pipeline("nuvit-classification", run, device="cpu")
    assert predict(run, kspace)[0]["score"] == pytest.approx(expected, abs=1e-5)
    assert ours(str(kspace))[0]["score"] == pytest.approx(expected, abs=1e-5)
    assert next(iter(ours(x for x in [kspace])))[0]["score"] == pytest.approx(expected, abs=1e-5)
    assert predict(run, kspace, image_centre="middle")[0]["score"] != pytest.approx(expected, abs=1e-4)
    for route in lambda **x: predict(run, centred, **x), lambda **x: ours(str(centred), **x):
        with pytest.raises(InputError, match="2.npy does not fit --kspace-centre corner"):
            route()
        assert route(kspace_centre="middle", image_centre="middle")[0]["score"] == pytest.approx(expected, abs=1e-5)


def test_a_tables_rows_may_differ_if_they_say_so(run, tmp_path):
    save(tmp_path, [plain_fft(HEADS[0] + 1), to_kspace(HEADS[0][0] + 1)])
    (tmp_path / "t.csv").write_text("path,label,kspace_centre,image_centre\na/0.npy,a,,\nb/1.npy,b,middle,middle\n")
    first, second = (row["score"] for row in predict(run, tmp_path / "t.csv"))
    assert first == pytest.approx(second, abs=1e-5) and evaluate(run, tmp_path / "t.csv")["accuracy"] == 0.5


def test_a_stated_reading_is_stored_and_checked_later_unless_its_own_set_contradicts_it(tmp_path):
    centred, wrapped = (save(tmp_path / str(n), [to_kspace(np.roll(x[0], n, (0, 1))) for x in HEADS]) for n in (0, 16))
    with pytest.raises(InputError, match="wraps around"):
        prepare(wrapped, reading=prepare(centred, image_centre="middle")[1]["reading"])
    found = prepare(wrapped[:1], reading=prepare(wrapped, image_centre="middle")[1]["reading"])[0]
    assert_shows(found[0][0], np.roll(HEADS[0][0], 16, (0, 1)))


def test_options_that_no_file_has_a_use_for_are_refused(run, tmp_path):
    picture = save(tmp_path, [np.eye(8, dtype=np.uint8)], ".png")[0]
    scan, kspace = write_nifti(tmp_path / "s.nii", HEADS[0]), save(tmp_path, [plain_fft(HEADS[0])])[0]
    assert len(predict(run, [picture, scan, kspace], axes="coil,y,x")) == 3
    for call in (
        lambda: predict(run, [picture, scan], axes="coil,y,x"),
        lambda: predict(run, kspace, matrix=32),
        lambda: predict(run, picture, significant_bits=12),
        lambda: inspect(scan, tmp_path / "out.png", variable="data"),
        lambda: inspect(picture, tmp_path / "out.png", significant_bits=12),
        lambda: pipeline("nuvit-classification", run, device="cpu")(str(picture), axes="y,x"),
    ):
        with pytest.raises(InputError, match="has no use for --"):
            call()


@pytest.mark.parametrize(
    ("is_centred", "full_turn", "options"),
    [(False, None, {}), (False, True, {}), (True, True, {}), (True, None, {"complex_as": "images"})],
)
def test_radar_patches_with_bright_targets_train_as_images(tmp_path, is_centred, full_turn, options):
    places = np.random.default_rng(0).integers(0, 24, (12, 2))
    patches = [radar(n, (12, 12) if is_centred else places[n] if n % 2 else None) for n in range(12)]
    paths, model = save(tmp_path / "data", patches), {"full_turn": True} if full_turn else {}
    train(tmp_path / "data", tmp_path / "run", BRIEF | {"model": BRIEF["model"] | model}, **options)
    stored = json.loads((tmp_path / "run" / "preprocessor_config.json").read_text())
    assert (stored["full_turn"], stored["value_scale"], stored["reading"]["complex_as"]) == (
        True,
        "as_stored",
        "images",
    )
    assert len(predict(tmp_path / "run", paths[1])) == 1
    if not options:
        with pytest.raises(InputError, match="looks like k-space"):
            predict(tmp_path / "run", save(tmp_path / "k", [to_kspace(HEADS[0][0])]))


def test_patches_that_may_be_kspace_are_asked_about(run, tmp_path):
    paths = save(tmp_path / "data", [radar(n, (12, 12)) for n in range(12)])
    with pytest.raises(InputError, match="--complex-as kspace or --complex-as images"):
        train(tmp_path / "data", tmp_path / "run", BRIEF)
    with pytest.raises(InputError, match="full_turn: true"):
        predict(run, paths, complex_as="images")


def test_pictures_with_fewer_bits_get_the_same_answers_or_a_refusal(trained, tmp_path):
    run, data, _ = trained
    files = sorted(data.glob("test/*/*.png"))[3:7]
    pictures, expected = [np.asarray(Image.open(x), float) for x in files], [x["score"] for x in predict(run, files)]
    ours = pipeline("nuvit-classification", run, device="cpu")
    for bits in 10, 12:
        paths = save(tmp_path, [(x / 255 * (2**bits - 1)).round().astype(np.uint16) for x in pictures], ".png")
        encoded = ours([base64.b64encode(path.read_bytes()).decode() for path in paths], significant_bits=bits)
        assert [x[0]["score"] for x in encoded] == pytest.approx(expected, abs=1e-3)
        for route in lambda x, **y: predict(run, x, **y), lambda x, **y: [z[0] for z in ours(x, **y)]:
            assert [x["score"] for x in route(paths, significant_bits=bits)] == pytest.approx(expected, abs=1e-3)
            with pytest.raises(ValueError, match="--significant-bits"):
                route(paths)
            with pytest.raises(ValueError, match="is read as 9-bit"):
                route(paths, significant_bits=9)
    one_is_dark = [(x * 256 + 1).astype(np.uint16) >> 3 * (n == 0) for n, x in enumerate(pictures)]
    assert [x["score"] for x in predict(run, save(tmp_path, one_is_dark, ".png"))][1:] == pytest.approx(
        expected[1:], abs=0.01
    )


def test_a_training_set_of_8_and_12_bit_pictures_is_on_one_scale(tmp_path):
    ramp = np.arange(32 * 32).reshape(32, 32) % 256
    paths = save(tmp_path, [ramp.astype(np.uint8), *((ramp * gain).astype(np.uint16) for gain in (16, 2))], ".png")
    source, processor = FileSource([Entry(x, {}) for x in paths]), NUViTImageProcessor(32, value_scale="8_bit")
    settings = source.calibrate(np.arange(3), processor, CPU)
    found = next(source.prepared(np.arange(3), processor.with_settings(**settings)))
    assert settings["significant_bits"] == 12
    assert [float(x.max()) for x in found] == pytest.approx([1, 1, 1 / 8], abs=0.005)


@pytest.mark.parametrize(("budget", "most"), [(kept_items.BUDGET_BYTES, 1), (0, 3)])
def test_a_sample_is_decoded_once_if_it_fits_the_budget(tmp_path, monkeypatch, budget, most):
    paths, reads, read = save(tmp_path, [x[0].astype(np.uint8) for x in HEADS], ".png"), Counter(), items.read_image
    monkeypatch.setattr(kept_items, "BUDGET_BYTES", budget)
    monkeypatch.setattr(items, "read_image", lambda path: reads.update([path]) or read(path))
    source, rows, processor = FileSource([Entry(x, {}) for x in paths]), np.arange(8), NUViTImageProcessor(32)
    source.survey(rows)
    source.calibrate(rows, processor, CPU)
    assert len(next(source.inputs([rows], processor, CPU))["pixel_values"]) == 8
    assert set(reads.values()) == {most}


def test_a_model_keeps_the_axes_that_were_stated_for_fastmri_files(tmp_path):
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file["kspace"] = to_kspace(coil_images(HEADS[0])).transpose(0, 2, 3, 1)
        file["reconstruction_rss"] = HEADS[0]
    reading = prepare([tmp_path / "k.h5"], axes="slice,y,x,coil")[1]["reading"]
    assert_shows(prepare([tmp_path / "k.h5"], reading=reading)[0][0], HEADS[0])


def test_a_non_cartesian_sets_axes_and_unit_are_kept(tmp_path):
    acquisition = Acquisition(sampling="radial", coils=4, noise=0)
    np.save(tmp_path / "t.npy", acquisition.trajectory(32))
    paths = save(tmp_path, [acquisition.measure(x[:1], np.random.default_rng(0))[0] for x in HEADS[:3]])
    expected, settings = prepare(paths, trajectory=tmp_path / "t.npy", trajectory_unit="radians_per_pixel", matrix=32)
    assert settings["reading"]["axes.3d.non_cartesian"] == "coil,spoke,sample" and "t.npy" not in str(settings)
    assert_shows(prepare(paths[2:], reading=settings["reading"], trajectory=tmp_path / "t.npy")[0][0], expected[2])
    assert np.corrcoef(expected[2].ravel(), HEADS[2][0].ravel())[0, 1] > 0.95


def test_a_table_of_pictures_takes_their_bits_and_no_option_of_kspace():
    picture = Image.fromarray(np.full((4, 4), 1023, np.uint16))
    source = TableImages(datasets.Dataset.from_dict({"image": [picture]}), "image", "table")
    source.state("table", {"significant_bits": 10})
    assert next(source.prepared(np.arange(1), NUViTImageProcessor(4, value_scale="8_bit")))[0].eq(1).all()
    with pytest.raises(InputError, match="table has no use for --axes"):
        source.state("table", {"axes": "y,x"})
