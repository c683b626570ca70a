"""Junk, the test of variability and the states, on particles with the faults of real data."""

import numpy as np
import pandas as pd
import pytest
import starfile
import torch
from particle_projects import BODY
from scipy import stats
from typer.testing import CliRunner

from nuvit_hf import workflows
from nuvit_hf.cli.main import app
from nuvit_hf.cryoem.reconstruction import fitting
from nuvit_hf.cryoem.reconstruction.mixtures import fit_mixture
from nuvit_hf.cryoem.reconstruction.states import find_states
from nuvit_hf.cryoem.reconstruction.variability import judge
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.maps import write_map

QUICK = {"model": {"image_size": 20, "hidden_size": 24, "num_hidden_layers": 1}, "training": {"epochs": 1}}
LOBE = np.array([[-4.5, -2, 0], [-5, -3.5, 1], [-4, -4, -1.5]])


def blobs(folder, name, places):
    offsets = np.stack(np.indices((24,) * 3)[::-1], -1)[..., None, :] - 12 - places
    write_map(folder / name, np.exp(-(offsets**2).sum(-1) / 2).sum(-1).astype(np.float32), 8.0)
    return folder / name


def simulate(folder, *molecules, **options):
    maps = [blobs(folder, f"{number}.mrc", places) for number, places in enumerate(molecules)]
    star = workflows.simulate_particles(maps, folder / "data", box_size=24, **options)
    return star, np.load(folder / "data/truth/particles.npz")


def survey(star, folder):
    stream = ParticleStream.calibrated(particles := read_particles(star), particles.rows, 24, torch.device("cpu"))
    return fitting.survey(fitting.Problem(stream, 24, stream.rows, stream.rows, None, None), 20, False, folder)


def test_aligned_junk_in_uneven_ice_is_set_apart_and_a_rigid_molecule_does_not_vary(tmp_path):
    other = blobs(tmp_path, "other.mrc", BODY[:3] * 0.6)
    faults = {"ice": 1.0, "align": True, "junk": 0.3, "junk_structure": other}
    star, truth = simulate(tmp_path, np.vstack([BODY, LOBE]), count=2400, snr=0.5, **faults)
    (tmp_path / "recipe.yaml").write_text(str(QUICK))
    arguments = ["reconstruct", star, "--out", tmp_path / "run", "--recipe", tmp_path / "recipe.yaml"]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout
    assert "No variability" in printed and "kDa" in printed and "epochs" not in printed and "nats" not in printed

    table, kinds = pd.read_csv(tmp_path / "run/analysis/particles.csv"), truth["junk_kind"]
    is_junk = table.junk_probability > 0.5
    assert is_junk[np.isin(kinds, (1, 2))].mean() > 0.9 and is_junk[kinds == 0].mean() < 0.01
    assert (table.cluster == ~is_junk).all() and table.micrograph.nunique() == 24
    assert np.corrcoef(table.micrograph_scale, truth["contrast"])[0, 1] > 0.95

    workflows.select(star, tmp_path / "kept.npy", run=tmp_path / "run", no_junk=True)
    assert np.load(tmp_path / "kept.npy").tolist() == np.flatnonzero(~is_junk).tolist()
    workflows.backproject(star, tmp_path / "kept", run=tmp_path / "run/analysis", no_junk=True)
    halves = (sorted(x.glob("half*.mrc"))[0] for x in (tmp_path / "run", tmp_path / "kept"))
    assert min(workflows.fsc(*halves, mask=tmp_path / "run/mask.mrc")["fsc"][:10]) > 0.995
    with pytest.raises(InputError, match="Add --run"):
        workflows.select(star, tmp_path / "none.npy", no_junk=True)

    forced = workflows.analyze(tmp_path / "run", force=True, clusters=2, frames=2)
    assert forced["untested"] and "latents are untested" in (forced["folder"] / "report.html").read_text()


def test_large_pose_errors_are_measured_and_are_no_states(tmp_path):
    found = survey(simulate(tmp_path, np.vstack([BODY, LOBE]), count=3000, snr=0.5, pose_error=9)[0], tmp_path)
    assert not found.screening.results["variability_found"] and (found.imaging.junk > 0.5).mean() < 0.005
    assert found.screening.pose_errors.turn_degrees == pytest.approx(9 / 3**0.5, rel=0.2)


def test_a_part_that_few_particles_have_outside_the_consensus_is_a_state(tmp_path):
    star, truth = simulate(tmp_path, BODY, np.vstack([BODY, [[-6, -4, 0]]]), count=4000, snr=0.5, shares=(98, 2))
    found = survey(star, tmp_path)
    states, is_rare = found.screening.states, truth["class_number"] == 2
    assert states.are_fixed and len(found.screening.axes) == 1 and not (found.imaging.junk[is_rare] > 0.5).any()
    assert (states.probabilities.argmax(1) != is_rare).sum() < 0.2 * is_rare.sum()
    low, high = states.summary(found.imaging.good, 4000)[1]["interval"]
    assert 0.012 < low < 0.02 < high < 0.03 and found.consensus.variable[12, 8, 6] > 0.9


def test_a_state_that_lacks_half_the_molecule_is_no_junk(tmp_path):
    star, truth = simulate(tmp_path, np.vstack([BODY, LOBE]), BODY[1:], count=2000, snr=1.0, shares=(8, 2))
    found, is_small = survey(star, tmp_path), truth["class_number"] == 2
    assert np.median(found.imaging.fits.match()[is_small]) < 0.65 * np.median(found.imaging.fits.match()[~is_small])
    assert (found.imaging.junk > 0.5).mean() < 0.01
    assert (found.screening.states.probabilities.argmax(1) == is_small).mean() > 0.98


def test_training_goes_on_while_it_improves_and_no_further_than_the_recipe_allows(project, tmp_path, monkeypatch):
    verdicts = iter(["improving"] * 9)
    monkeypatch.setattr(fitting, "convergence", lambda log: {"convergence": next(verdicts)})
    for states, rounds in ((2, 2), (1, 1)):
        recipe = QUICK | {"extra_rounds": 1, "training": {"epochs": 0.2}}
        results = workflows.reconstruct(project(states=states), tmp_path / f"{states}", recipe, analysis=False)
        assert results["training_rounds"] == rounds


def noisy(values, rng):
    noise = rng.uniform(0.5, 1.5, len(values))
    return (values + rng.normal(size=len(values)) * noise**0.5)[:, None], noise


def test_a_mixture_recovers_spreads_that_the_noise_hides():
    rng = np.random.default_rng(0)
    mixture = fit_mixture(*noisy(np.append(rng.normal(0, 0.8, 14_000), np.full(6000, 3.5)), rng), 5)
    order = mixture.means[:, 0].argsort()
    np.testing.assert_allclose(mixture.shares[order], [0.7, 0.3], atol=0.02)
    np.testing.assert_allclose(mixture.covariances[order, 0, 0], [0.64, 0], atol=0.1)


@pytest.mark.parametrize("width", [3, 6, 20])
def test_two_places_are_states_and_an_even_spread_between_them_is_not(width):
    rng, count = np.random.default_rng(width), 8000
    for values, expected in ((rng.random(count) < 0.3, [0.7, 0.3]), (rng.random(count), [1])):
        places, noise = noisy(width * values, rng)
        states = find_states(places, noise[:, None, None], np.ones(count, bool))
        found = [x["population"] for x in states.summary(np.ones(count), count)]
        assert found == pytest.approx(expected, abs=0.02) and states.are_fixed == (len(expected) > 1)


def test_a_populations_interval_covers_the_truth_and_is_wider_than_a_counts():
    rng, covered = np.random.default_rng(0), []
    for _ in range(30):
        places, noise = noisy(4.0 * (rng.random(1500) < 0.3), rng)
        low, high = find_states(places, noise[:, None, None], np.ones(1500, bool)).summary(np.ones(1500), 1500)[1][
            "interval"
        ]
        covered.append(low < 0.3 < high)
    assert sum(covered) >= 25 and high - low > np.ptp(stats.binom.interval(0.95, 1500, 0.3)) / 1500


def test_the_tests_power_grows_with_the_particles_but_a_trifle_never_passes():
    def passes(count, excess):
        rng = np.random.default_rng(0)
        folds = [
            (rng.normal(size=(count, 2)) * [(1 + excess) ** 0.5, 1], rng.normal(size=(count, 2)), np.arange(count) + x)
            for x in (0, count)
        ]
        return judge(folds).axes

    assert [passes(300, 0.2), passes(10_000, 0.2), passes(200_000, 0.05)] == [[], [0], []]


def test_an_axis_must_exceed_the_unevenness_of_the_noise_and_a_few_far_particles_suffice():
    def passes(values, controls, rare=0):
        rng, spreads = np.random.default_rng(0), np.sqrt([values, controls])
        drawn = rng.normal(size=(2, 2, 20_000, 3)) * spreads[:, None]
        drawn[:, 0, :rare, 1] += 3.5
        return judge([(*fold, np.arange(20_000) + 20_000 * n) for n, fold in enumerate(drawn)]).axes

    assert passes([1.16, 1, 1], [1, 1, 1]) == [0] and passes([1.16, 1, 0.8], [1, 1, 0.8]) == []
    assert passes([1, 1, 1], [1, 1, 1], rare=120) == [1]


def test_a_micrographs_blur_is_measured(tmp_path):
    star, truth = simulate(tmp_path, np.vstack([BODY, LOBE]), count=1000, snr=50, ice=1)
    found = survey(star, tmp_path)
    measured = found.imaging.measures(found.groups)["micrograph_b_factor"]
    assert np.polyfit(truth["b_factor"], measured, 1)[0] == pytest.approx(1, abs=0.3)


def test_the_simulators_alignment_finds_the_true_poses_again(tmp_path):
    star, truth = simulate(tmp_path, np.vstack([BODY, LOBE]), count=200, snr=50, pose_error=6, align=True, ice=1)
    turns = np.einsum("nij,nij->n", read_particles(star).rotations, truth["rotations"])
    assert np.degrees(np.median(np.arccos((turns.clip(max=3) - 1) / 2))) < 1
    assert starfile.read(star)["particles"].groupby("rlnMicrographName").rlnDefocusU.nunique().tolist() == [1, 1]
