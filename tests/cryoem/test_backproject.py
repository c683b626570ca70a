import json

import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from typer.testing import CliRunner

from nuvit_hf.cli.main import app
from nuvit_hf.cryoem.reconstruction.saved import describe_file
from nuvit_hf.cryoem.sharpening import apply_b_factor, flip_hand
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.metrics.fsc import corrected_fsc, resolution
from nuvit_hf.workflows import backproject


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


def states(star):
    return starfile.read(star)["particles"]["rlnClassNumber"].to_numpy()


@pytest.fixture(scope="module")
def star(project):
    """Two states, dark on light, with one state in each half set."""
    return project(noise=0.02, gain=-1.0, edit=lambda table: table.assign(rlnRandomSubset=table["rlnClassNumber"]))


@pytest.fixture(scope="module")
def unsplit(project):
    return project(noise=0.02)


def test_the_halves_follow_the_file(star, truth, tmp_path):
    results = backproject(star, tmp_path / "out")
    assert results["half_sizes"] == np.bincount(states(star))[1:].tolist() and not results["light_on_dark"]
    assert "are independent if" in results["independence"]
    for state in range(2):
        assert correlation(mrcfile.read(tmp_path / "out" / f"half{state + 1}.mrc"), truth(state)) > 0.95
    assert correlation(mrcfile.read(tmp_path / "out" / "map.mrc"), truth(0) + truth(1)) > 0.95


def test_a_subset_gives_its_own_state_on_the_true_scale(unsplit, truth, tmp_path):
    rows = np.flatnonzero(states(unsplit) == 2)
    rows = rows[rows % 2 == 0]  # would all fall in one half, if the rows of the file alternated
    results = backproject(unsplit, tmp_path / "out", indices=rows)
    with mrcfile.open(tmp_path / "out" / "map.mrc") as mrc:
        assert mrc.voxel_size.x == 8 and correlation(mrc.data, truth(1)) > 0.93
        assert (mrc.data * truth(1)).sum() / (truth(1) ** 2).sum() == pytest.approx(1, abs=0.1)
    assert np.ptp(results["half_sizes"]) <= 1 and results["independence"].startswith("The half maps are not indep")
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "indices.npy"), rows)
    table = pd.read_csv(tmp_path / "out" / "fsc.csv")
    crossing = table["corrected"].lt(0.143).idxmax()
    assert table["resolution_angstrom"][crossing] < results["resolution_angstrom"]
    assert results["resolution_angstrom"] < table["resolution_angstrom"][crossing - 1]


def test_the_command_with_a_cluster_a_mask_a_flip_and_a_b_factor(unsplit, truth, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    (run / "analysis").mkdir(parents=True)
    record = {"particle_file": describe_file(read_particles(unsplit)), "results": {"band_resolution_angstrom": 24.0}}
    (run / "run.json").write_text(json.dumps(record))
    np.save(run / "indices.npy", np.arange(600))
    np.save(run / "analysis" / "clusters.npy", states(unsplit))
    mask = ndimage.gaussian_filter((truth(0) > 1e-4).astype(np.float32), 1)
    mrcfile.write(tmp_path / "mask.mrc", mask, voxel_size=8)
    options = ["--run", run, "--cluster", 1, "--mask", tmp_path / "mask.mrc", "--flip-hand", "--b-factor", 4000]
    result = CliRunner().invoke(app, list(map(str, ["backproject", unsplit, "--out", out, *options])))
    assert "saw both halves up to 24.0 Å" in result.output

    mirror = -np.arange(24) % 24
    np.testing.assert_allclose(mrcfile.read(out / "mask.mrc"), mask[mirror], atol=1e-6)
    assert correlation(mrcfile.read(out / "map.mrc"), truth(0)[mirror]) > 0.95
    blurred = ndimage.gaussian_filter(truth(0)[mirror], (4000 / 8) ** 0.5 / np.pi / 8)  # B = 8π²σ²
    assert correlation(mrcfile.read(out / "map_filtered.mrc"), blurred) > 0.98
    assert (out / "fsc.png").read_bytes().startswith(b"\x89PNG") and "<svg" in (out / "fsc.svg").read_text()


def test_a_smaller_box_has_larger_pixels(unsplit, tmp_path):
    assert backproject(unsplit, tmp_path / "out", box_size=16)["limited_by_box"]
    with mrcfile.open(tmp_path / "out" / "map.mrc") as mrc:
        assert mrc.data.shape == (16, 16, 16) and mrc.voxel_size.x == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": [600]}, "run from 0 to 599"),
        ({"indices": []}, "no particles"),
        ({"indices": [3]}, "one half set"),
        ({"box_size": 26}, "from 16 to 24"),
        ({"b_factor": -1e6}, "only noise"),
        ({"b_factor": np.nan}, "only noise"),
        ({"mask": "missing.mrc"}, "cannot be opened"),
    ],
)
def test_bad_input_writes_nothing(star, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        backproject(star, tmp_path / "new" / "out", **options)
    assert not list(tmp_path.iterdir())


def test_results_are_not_overwritten(star):
    with pytest.raises(InputError, match="already exists"):
        backproject(star, star.parent)


def test_random_phases_expose_a_tight_mask():
    """The halves share nothing from shell 6 on, but a sharp mask spreads their strong low frequencies there."""
    rng, size = np.random.default_rng(0), 48
    radii = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 3), axis=0)
    signal = np.fft.ifftn(np.fft.fftn(rng.normal(size=radii.shape)) * (radii < 5.5)).real
    halves = torch.tensor(60 * signal + rng.normal(size=(2, *radii.shape))).float()
    curves = corrected_fsc(halves, torch.tensor(np.fft.fftshift(radii) < 14).float())
    assert curves.first_random == 6 and curves.masked[8:].mean() > 0.3
    assert abs(curves.corrected[8:].mean()) < 0.05
    assert resolution(curves.corrected, size) > 2 * resolution(curves.masked, size)


@given(st.integers(4, 9), st.data())
def test_a_flip_mirrors_z_about_the_centre(size, data):
    z = data.draw(st.integers(1, size - 1))
    volume = torch.zeros(size, size, size)
    volume[z, 1, 2] = 1
    assert flip_hand(volume).nonzero().tolist() == [[2 * (size // 2) - z, 1, 2]]


@given(st.floats(100, 400), st.sampled_from([23, 24]))
def test_a_b_factor_is_a_gaussian_blur_that_its_negative_undoes(b_factor, size):
    volume = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(size,) * 3), 1, mode="wrap")
    blurred = apply_b_factor(torch.tensor(volume), b_factor, 1.2)
    expected = ndimage.gaussian_filter(volume, (b_factor / 8) ** 0.5 / np.pi / 1.2, mode="wrap", truncate=6)
    np.testing.assert_allclose(blurred, expected, atol=1e-3)
    np.testing.assert_allclose(apply_b_factor(blurred, -b_factor, 1.2), volume, atol=1e-3)
