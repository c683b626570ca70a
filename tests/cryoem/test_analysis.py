import json
import re
import shlex
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import mrcfile
import numpy as np
import pandas as pd
import pytest
import starfile
import torch
from matplotlib.path import Path as Polygon
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForPreTraining
from typer.testing import CliRunner

from nuvit_hf import workflows
from nuvit_hf.cli.main import app
from nuvit_hf.cryoem.analysis import explorer
from nuvit_hf.cryoem.reconstruction import results as reconstruction_results
from nuvit_hf.cryoem.reconstruction.saved import run_particles
from nuvit_hf.io import InputError
from nuvit_hf.workflows import analyze, reconstruct, reconstruction, select

RECIPE = {
    "model": {"image_size": 16, "hidden_size": 24, "num_hidden_layers": 1, "num_volumes": 5},
    "training": {"epochs": 6, "batch_size": 64},
    "maps": {"num_changes": 6},
}
GROUPS = ["=1+1<img/src=x>", "a\"b'</script><b>"]
RUN_NAME, FILE_NAME, STACK_NAME = "=run<i>\"';", "=a<u>\"b'.star", "=stack<s>.mrcs"
COUNT, EMPTY, MISPOSED, ICY = 1600, slice(0, 40), slice(40, 80), slice(80, 100)
KEPT = np.flatnonzero(np.arange(COUNT) % 8 != 3)


def spoil(table):
    table.iloc[MISPOSED, :3] = table.iloc[MISPOSED, :3].to_numpy()[::-1]
    names = table.rlnImageName.str.replace("stack.mrcs", STACK_NAME)
    return table.assign(rlnOpticsGroupName=np.resize(GROUPS, len(table)), rlnImageName=names)


@pytest.fixture(scope="module")
def run(project, tmp_path_factory):
    """Three states and three kinds of junk, under awkward names, reconstructed from some rows by the command."""
    star, folder = project(states=3, count=COUNT, edit=spoil), tmp_path_factory.mktemp("analysis")
    star, stack = (
        star.rename(star.with_name(FILE_NAME)),
        star.with_name("stack.mrcs").rename(star.with_name(STACK_NAME)),
    )
    with mrcfile.open(stack, "r+") as mrc:
        mrc.data[EMPTY] = np.random.default_rng(0).normal(0, 0.04, mrc.data[EMPTY].shape)
        mrc.data[ICY, 2:6, 15:19] += 0.3
    np.savetxt(folder / "kept.txt", KEPT, "%d")
    (folder / "recipe.yaml").write_text(json.dumps(RECIPE))
    options = ["--indices", folder / "kept.txt", "--recipe", folder / "recipe.yaml", "--out", folder / RUN_NAME]
    with pytest.MonkeyPatch.context() as patch:  # so that, as in a large run, most particles are not drawn
        patch.setattr(explorer, "_DRAWN", 200)
        patch.setattr(reconstruction_results, "_THUMBNAILS", 200)
        printed = CliRunner().invoke(app, ["reconstruct", *map(str, [star, *options])], catch_exceptions=False).stdout
    out = folder / RUN_NAME
    table, model = pd.read_csv(out / "analysis/particles.csv"), AutoModelForPreTraining.from_pretrained(out)
    return SimpleNamespace(star=star, out=out, analysis=out / "analysis", printed=printed, table=table, model=model)


def decoded(run, latents):
    return run.model.decode_volumes(torch.tensor(latents)).numpy()


def read_maps(folder):
    return np.array([mrcfile.read(path) for path in sorted(folder.glob("*.mrc"))])


def test_every_kind_of_junk_scores_high_and_the_gallery_shows_the_worst(run):
    scores = np.load(run.analysis / "outlier_scores.npy")
    for kind in (EMPTY, MISPOSED, ICY):
        junk = np.isin(KEPT, np.arange(COUNT)[kind])
        assert roc_auc_score(junk[junk | (KEPT >= 100)], scores[junk | (KEPT >= 100)]) > 0.95
    assert (scores[KEPT >= 100] > 3).mean() < 0.02
    assert pd.read_csv(run.analysis / "plots/worst_particles.csv")["index"].tolist() == [
        *KEPT[np.argsort(-scores)[:24]]
    ]
    is_junk = run.table.junk_probability > 0.5
    assert is_junk[KEPT < 100].mean() > 0.8 and is_junk[KEPT >= 100].mean() < 0.005
    assert f"{is_junk.sum()} of 1,400 particles" in run.printed and "There are 3 discrete states" in run.printed


def test_each_cluster_has_its_count_and_the_true_map_of_its_particles(run, truth):
    clusters, table = np.load(run.analysis / "clusters.npy"), pd.read_csv(run.analysis / "plots/clusters.csv")
    assert np.load(run.out / "indices.npy").tolist() == run.table["index"].tolist() == KEPT.tolist()
    assert table.particles.tolist() == [(clusters == number).sum() for number in (1, 2, 3)]
    classes = starfile.read(run.star)["particles"].rlnClassNumber.to_numpy()[KEPT] - 1
    found = set()
    for number in table.cluster:
        density = mrcfile.read(run.analysis / f"clusters/cluster_{number:03d}.mrc")
        state = np.argmin([np.linalg.norm(density - truth(state)) for state in range(3)])
        assert state == np.bincount(classes[clusters == number]).argmax()
        found.add(state)
        own = run.analysis / f"backprojected/cluster_{number:03d}"
        for name in ("half1", "half2", "map_sharpened"):
            density = mrcfile.read(own / f"{name}.mrc")
            assert np.argmin([np.linalg.norm(density - truth(other)) for other in range(3)]) == state
        assert 16 < table.resolution_angstrom[number - 1] < 30
    assert found == {0, 1, 2}


def test_the_variance_and_the_frames_are_those_of_the_models_maps_of_real_particles(run):
    latents, frames = np.load(run.out / "z.npy"), pd.read_csv(run.analysis / "plots/trajectories.csv")
    variance = decoded(run, latents[run.table.cluster > 0]).var(0, ddof=1)
    np.testing.assert_allclose(mrcfile.read(run.analysis / "variance.mrc"), variance, atol=1e-3 * variance.max())
    assert frames.groupby("trajectory").size().to_dict() == {"clusters": 12, "pc1": 12, "pc2": 12}
    for name, rows in frames.groupby("trajectory"):
        expected = decoded(run, latents[np.searchsorted(KEPT, rows["index"])])
        np.testing.assert_allclose(read_maps(run.analysis / "trajectories" / name), expected, atol=1e-5)


def test_plots_come_with_tables_and_names_stay_text_in_them_and_in_the_script(run):
    plots = list((run.analysis / "plots").glob("*.svg"))
    assert {"pca", "umap", "clusters", "variance", "training"} < {path.stem for path in plots}
    for path in plots:
        assert ElementTree.parse(path).getroot().tag.endswith("svg") and len(pd.read_csv(path.with_suffix(".csv")))
    assert set(run.table.optics_group) == {"'" + GROUPS[0], GROUPS[1]} and set(run.table["stack"]) == {"'" + STACK_NAME}
    script = (run.analysis / "view.cxc").read_text()
    opened = {path for pattern in re.findall(r"(?m)^open (\S+)", script) for path in run.analysis.glob(pattern)}
    assert opened == {x for x in run.analysis.rglob("*.mrc") if "backprojected" not in x.parts} and not set(
        script
    ) & set("<\"'=")
    assert re.search(r"(?m)^vseries play (#\d+)", script)[1] == re.search(r"trajectories/clusters.* (#\d+)", script)[1]


def test_a_second_analysis_needs_only_the_run_and_leaves_the_first_alone(run, tmp_path):
    moved = shutil.copytree(run.out, tmp_path / "run")
    options = shlex.split("--clusters 4 --frames 3 --through 3 --through 1 --flip-hand --b-factor 2000")
    assert "analysis_2" in CliRunner().invoke(app, ["analyze", str(moved), *options], catch_exceptions=False).stdout
    second = moved / "analysis_2"
    for name in ("report.html", "analysis/clusters.npy"):
        assert (moved / name).read_bytes() == (run.out / name).read_bytes()
    assert pd.read_csv(second / "plots/trajectories.csv").cluster[[0, 2]].tolist() == [3, 1]

    s2 = sum(np.meshgrid(*[np.fft.fftfreq(24, 8.0) ** 2] * 3))
    plain = decoded(run, np.load(second / "clusters/z.npy"))
    blurred = np.fft.ifftn(np.fft.fftn(plain, axes=(1, 2, 3)) * np.exp(-2000 * s2 / 4), axes=(1, 2, 3)).real
    np.testing.assert_allclose(read_maps(second / "clusters"), blurred[:, -np.arange(24)], atol=0.01 * plain.max())

    with pytest.raises(InputError, match="analyses whose clusters.npy differ"):
        select(run.star, tmp_path / "rows.npy", run=moved, clusters=[2])
    select(run.star, tmp_path / "rows.npy", run=second, clusters=[2])
    assert np.load(tmp_path / "rows.npy").tolist() == KEPT[np.load(second / "clusters.npy") == 2].tolist()


def test_bad_options_and_foreign_files_are_refused_and_nothing_is_written(run, project, tmp_path):
    before = set(run.out.iterdir())
    for options, message in [
        ({"out": run.analysis}, "already exists"),
        ({"clusters": 0}, "--clusters 0"),
        ({"frames": 1}, "--frames 1"),
        ({"through": [1, 11]}, "--through 11"),
        ({"through": [2]}, "only one cluster"),
        ({"box_size": 32}, "--box-size 32"),
        ({"b_factor": float("nan")}, "--b-factor nan"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze(run.out, **options)
    with pytest.raises(InputError, match="not a finished reconstruction"):
        analyze(tmp_path)
    assert set(run.out.iterdir()) == before and not any(tmp_path.iterdir())
    for other, message in [(project(count=COUNT, seed=5), "other poses"), (project(count=120), "120 rows")]:
        with pytest.raises(InputError, match=f"not the particle file .* {message}"):
            run_particles(run.out, other)


@pytest.fixture(scope="module")
def rigid(project, tmp_path_factory):
    """A rigid molecule, from a subset of a subset, whose first analysis fails."""
    star, out = project(states=1, count=600), tmp_path_factory.mktemp("rigid")
    subset, recipe = star.with_name("subset.star"), RECIPE | {"training": {"epochs": 1, "batch_size": 64}}
    select(star, subset, indices=np.arange(100, 600))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workflows, "analyze", lambda run, particles, device: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            reconstruct(subset, out, recipe, indices=np.arange(100, 600, 2))
        patch.undo()
        patch.setattr(reconstruction, "fit_reconstruction", None)  # the second call must not train again
        reconstruct(subset, out, recipe, indices=np.arange(100, 600, 2))
    return SimpleNamespace(star=star, subset=subset, out=out)


def test_a_rigid_molecule_gets_junk_scores_but_no_states_and_indices_reach_the_first_file(rigid):
    assert [path.name for path in (rigid.out / "analysis").rglob("*.mrc")] == ["consensus.mrc"]
    assert set(np.load(rigid.out / "analysis/clusters.npy")) == {1}
    assert np.load(rigid.out / "analysis/outlier_scores.npy").std() > 0.5
    assert np.load(rigid.out / "indices.npy").tolist() == list(range(100, 600, 2))
    for star in (rigid.star, rigid.subset):
        assert run_particles(rigid.out, star).image_index.tolist() == list(range(100, 600, 2))


@pytest.fixture
def open_report(browser):
    """Open a report, and hold afterwards that it asked for nothing but itself and raised no error."""
    page, seen, expected = browser.new_page(viewport={"width": 900, "height": 700}), [], []
    page.set_default_timeout(60_000)
    page.on("request", lambda request: request.url.startswith(("data:", "blob:")) or seen.append("request"))
    page.on("pageerror", lambda error: seen.append(error))

    def opened(path):
        expected.append("request")
        page.goto(path.as_uri())
        page.wait_for_selector("#explorer[aria-busy=false]").scroll_into_view_if_needed()
        return page

    yield opened
    page.close()
    assert seen == expected


def on_screen(page, points):
    """Turn the plot's coordinates into the mouse's."""
    box = page.locator("#plot .nsewdrag").bounding_box()
    ranges = np.array(page.evaluate("[plot.layout.xaxis.range, plot.layout.yaxis.range]"))
    shares = (np.asarray(points) - ranges[:, 0]) / np.ptp(ranges, axis=1)
    return (shares * [box["width"], -box["height"]] + [box["x"], box["y"] + box["height"]]).tolist()


def drag(page, places):
    page.mouse.move(*places[0])
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(*place)
    page.mouse.up()


def test_the_report_in_a_browser(run, open_report):
    page, latents = open_report(run.out / "report.html"), np.load(run.out / "z.npy")
    assert page.inner_text("h1").endswith(RUN_NAME) and FILE_NAME in page.inner_text("table")

    # A click shows that particle's map, which turns, and particles of its state.
    places = run.table[["umap1", "umap2"]].to_numpy()
    centre = pd.read_csv(run.analysis / "plots/clusters.csv").sort_values("particles").iloc[-1]
    page.mouse.click(*on_screen(page, [[centre.umap1, centre.umap2]])[0], delay=100)
    index = int(re.match(r"Particle (\d+)", page.inner_text("#state:has-text('Particle')"))[1])
    position, size = np.searchsorted(KEPT, index), page.evaluate("nuvit.data.maps.size")
    assert np.linalg.norm(places[position] - [centre.umap1, centre.umap2]) < 0.5
    expected = decoded(run, latents[[position]])[0][(slice(12 - size // 2, 12 + size // 2),) * 3]
    np.testing.assert_allclose(page.evaluate("[...nuvit.density]"), expected.ravel(), atol=0.02 * expected.max())
    surface = np.array(page.evaluate("[map.data[0].z, map.data[0].y, map.data[0].x]"))
    inside = np.argwhere(expected > page.evaluate("nuvit.data.maps.level"))
    np.testing.assert_allclose([surface.min(1), surface.max(1)], [inside.min(0), inside.max(0)], atol=1)
    pictured = np.searchsorted(KEPT, np.array(page.locator("#thumbnails figcaption").all_inner_texts(), int))
    assert (run.table.input_class[pictured] == run.table.input_class[position]).sum() >= 11
    box = page.locator("#map").bounding_box()
    before = page.screenshot(clip=box)
    drag(page, [(box["x"] + x, box["y"] + 100) for x in (60, 100, 140)])
    assert any(page.screenshot(clip=box) != before for _ in range(10))

    # Colours are the particles' own values, and names are text.
    drawn = np.array(page.evaluate("[...nuvit.data.drawn]"), int)
    offered = {"cluster", "defocus_angstrom", "view_tilt_degrees", "contrast", "optics_group", "residual"}
    assert offered < set(page.evaluate("[...colour.options].map((option) => option.value)"))
    page.select_option("#colour", "defocus_angstrom")
    defocus = starfile.read(run.star)["particles"].rlnDefocusU[KEPT[drawn]]
    np.testing.assert_allclose(page.evaluate("[...plot.data[0].marker.color]"), defocus, atol=1)
    page.select_option("#colour", "optics_group")
    assert page.locator("#legend span").all_inner_texts() == GROUPS

    # The lasso takes every particle in the region, drawn or not, by its row in the file.
    page.select_option("#view", "PCA 1 and 2")
    places = run.table[["pc1", "pc2"]].to_numpy()
    (left, bottom), (right, top) = np.quantile(places, [0.02, 0.98], axis=0)
    corners = [(left, bottom), (right, bottom), (0, 0), (right, top), (left, top)]
    drag(page, on_screen(page, corners))
    with page.expect_download() as download:
        page.click("#download")
    polygon = np.array(page.evaluate("[...'xy'].map((axis) => nuvit.region.outlines[0].polygon[axis])")).T
    np.testing.assert_allclose(polygon, corners, atol=0.1)
    chosen = np.loadtxt(download.value.path(), int)
    assert len(set(chosen) ^ set(KEPT[Polygon(polygon).contains_points(places)])) <= 1  # coordinates have 16 bits
    assert len(chosen) > len(drawn) and page.inner_text("#selection") == f"{len(chosen):,} of 1,400 particles selected"


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value.path()


def test_regions_add_up_and_outlast_a_click_that_slips(run, open_report):
    page, places = open_report(run.out / "report.html"), run.table[["pc1", "pc2"]].to_numpy()
    page.select_option("#view", "PCA 1 and 2")
    centres, expected = (
        pd.read_csv(run.analysis / "plots/clusters.csv")[["pc1", "pc2"]].to_numpy(),
        np.zeros(1400, bool),
    )
    for centre in centres[:2]:
        drag(page, on_screen(page, centre + 0.2 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])))
        expected |= (np.abs(places - centre) < 0.2).all(1)
        page.wait_for_timeout(500)  # or the next press would be a double click's
        page.keyboard.down("Shift")
    page.keyboard.up("Shift")
    x, y = on_screen(page, centres[2:])[0]
    drag(page, [(x, y), (x + 2, y + 1), (x + 4, y + 3)])
    assert "cluster 3" in page.inner_text("#state:has-text('Particle')")
    chosen, others = (np.loadtxt(downloaded(page, button), int) for button in ("#download", "#others"))
    assert (
        len(set(chosen) ^ set(KEPT[expected])) < 0.15 * expected.sum() and sorted([*chosen, *others]) == KEPT.tolist()
    )
    page.mouse.dblclick(*on_screen(page, centres[:1])[0])
    page.wait_for_selector("#others[disabled]")
    assert page.evaluate("plot.layout.shapes.length") == 0
    page.select_option("#colour", "contrast")
    assert page.text_content("#plot .cbtitle") == "Contrast"


def test_the_map_plays_keeps_its_view_and_is_saved(run, open_report):
    page = open_report(run.out / "report.html")
    distance = "Math.hypot(...Object.values(map.layout.scene.camera.eye))"
    first, scrolled = page.evaluate(distance), page.evaluate("scrollY")
    page.hover("#map")
    page.mouse.wheel(0, 60)
    page.wait_for_function(f"scrollY > {scrolled}")
    page.click("#closer")
    page.click("#keep")
    consensus = page.evaluate("[...nuvit.density]")
    page.click("#play")
    page.wait_for_function("nuvit.picked === nuvit.data.trajectories[0][1][2]")
    page.click("#play")
    assert page.evaluate(distance) == pytest.approx(first / 1.25, rel=1e-3)
    assert page.evaluate("[...nuvit.kept]") == consensus != page.evaluate("[...nuvit.density]")
    assert page.locator("#kept canvas").count() and page.evaluate(
        "kept.layout.scene.camera.eye.y == map.layout.scene.camera.eye.y"
    )
    front = page.evaluate("map.data[0].intensity")
    page.evaluate("nuvit.surfaces.look({...nuvit.surfaces.camera, eye: {x: 1.2, y: 0, z: 0}})")
    x, lit = (np.array(page.evaluate(f"map.data[0].{name}")) for name in ("x", "intensity"))
    assert lit[x.argmax()] > 0.8 and np.abs(lit - front).mean() > 0.1
    page.click("#reset")
    assert page.evaluate(distance) == pytest.approx(first, rel=1e-3)
    assert mrcfile.validate(path := downloaded(page, "#mrc"))
    with mrcfile.open(path) as mrc:
        np.testing.assert_allclose(mrc.data.ravel(), page.evaluate("[...nuvit.density]"), atol=1e-6)
        assert mrc.voxel_size.x == 8 and mrc.header.origin.x == 8 * (12 - len(mrc.data) // 2)
    assert downloaded(page, "#picture").read_bytes().startswith(b"\x89PNG")


def test_every_cluster_is_written_at_once_and_the_variance_gives_a_focus_mask(run, truth, tmp_path):
    select(run.star, tmp_path / "all", run=run.out, each_cluster=True)
    for number, name in enumerate(["junk", "cluster_001", "cluster_002", "cluster_003"]):
        assert np.load(tmp_path / f"all/{name}.star.indices.npy").tolist() == KEPT[run.table.cluster == number].tolist()
        assert len(starfile.read(tmp_path / f"all/{name}.star")["particles"]) == (run.table.cluster == number).sum()
    workflows.mask(run.out, tmp_path / "focus.mrc", extend=0)
    focus, spread = mrcfile.read(tmp_path / "focus.mrc"), np.std([truth(state) for state in range(3)], 0)
    assert focus[spread > 0.7 * spread.max()].min() == 1 and focus[12, 12, 12] < 0.1
    assert "nuvit mask" in (run.out / "report.html").read_text()


def test_a_rigid_molecules_report_offers_only_junk_and_works_without_webgl(rigid, open_report, browser):
    browser.contexts[0].add_init_script(
        """const getContext = HTMLCanvasElement.prototype.getContext;
        HTMLCanvasElement.prototype.getContext = function (kind) {
          return kind === "2d" ? getContext.call(this, kind) : null;
        };"""
    )
    page = open_report(rigid.out / "report.html")
    text = page.inner_text("body")
    assert (
        "No variability was found" in text and "epochs" not in text.split("Explore")[0] and "Trajectories" not in text
    )
    assert page.locator("#view option").all_inner_texts() == ["Junk"]
    assert page.locator("#plot .point").count() == 250 and page.locator("#projections canvas").count() == 3
