"""Aberrations, symmetry, sharpening and masks, beside RELION and direct formulas."""

import re

import mrcfile
import numpy as np
import pytest
import starfile
import torch
import yaml
from particle_oracle import write_pdb
from particle_projects import BODY, BOX, PIXEL, true_volume
from scipy import ndimage

from nuvit_hf import workflows
from nuvit_hf.cryoem.point_groups import PointGroup
from nuvit_hf.cryoem.stream import ParticleStream, centred_spectra
from nuvit_hf.cryoem.symmetry import SymmetryCheck
from nuvit_hf.cryoem.uneven_resolution import directional_fsc, local_resolution
from nuvit_hf.io import InputError, read_particles
from nuvit_hf.io.maps import write_map
from nuvit_hf.metrics.fsc import fsc, resolution
from nuvit_hf.models.particle_batch import half_disc
from nuvit_hf.models.particle_images import Calibration

CPU, SUBUNIT = torch.device("cpu"), np.array([[4.5, 1.5, 1], [2, 3, 4], [6, -1, 2.5]])


def for_relion(star, **optics):
    blocks = starfile.read(star)
    blocks["optics"] = blocks["optics"].assign(rlnImageDimensionality=2, rlnOpticsGroupName="a", **optics)
    starfile.write(blocks, star)
    star.write_text(star.read_text().replace("data_", "# version 30001\ndata_"))
    return star


def agreement(first, second):
    return fsc(*(torch.tensor(mrcfile.read(x) if not isinstance(x, np.ndarray) else x) for x in (first, second)))[1:9]


def symmetric(group, subunit=SUBUNIT):
    return np.concatenate([subunit @ rotation for rotation in PointGroup.named(group).rotations])


def coma_and_trefoil(s, angle):
    coma = (3 * s**3 - 2 * s) * (-6000 * np.sin(angle) + 3000 * np.cos(angle))
    return (
        coma
        + s * (-11990 * np.sin(angle) + 5985 * np.cos(angle))
        + s**3 * (2e4 * np.sin(3 * angle) - 1e4 * np.cos(3 * angle))
    )


def even_terms(s, angle):
    second = s**2 * (-300 * np.sin(2 * angle) + 150000 * np.cos(2 * angle)) + 200 * (2 * s**2 - 1)
    return 200.3 + second + 2e5 * s**4 * np.sin(4 * angle) + 5e4 * (4 * s**4 - 3 * s**2) * np.cos(2 * angle)


def tilted(s, angle):
    return -2 * np.pi * 2.7e7 * 0.019687**2 * s**3 * (0.6 * np.cos(angle) - 0.4 * np.sin(angle))


@pytest.mark.parametrize(
    ("optics", "faults"),
    [
        ({"rlnBeamTiltX": 600.0, "rlnBeamTiltY": -400.0}, {"odd": tilted, "stretch": [[1.08, 0.06], [-0.02, 0.95]]}),
        ({"rlnOddZernike": "[-11990,5985,20000,-6000,3000,-10000]"}, {"odd": coma_and_trefoil}),
        ({"rlnEvenZernike": "[200.3,-300,200,150000,2e5,0,0,5e4,0]"}, {"even": even_terms}),
    ],
    ids=["tilt and magnification", "odd", "even"],
)
def test_aberrations_are_applied_as_relion_applies_them(project, program, optics, faults, tmp_path):
    workflows.backproject(star := project(states=1, noise=0.01, **faults), tmp_path / "plain", check_poses=False)
    workflows.backproject(for_relion(star, **optics), tmp_path / "ours")
    program("relion_reconstruct", "--i", star.name, "--o", tmp_path / "relion.mrc", "--ctf", folder=star.parent)
    ours, theirs, plain = (
        agreement(tmp_path / x, true_volume(0)) for x in ("ours/map.mrc", "relion.mrc", "plain/map.mrc")
    )
    assert theirs.min() > 0.9 and (ours > theirs - 0.01).all() and plain.min() < theirs.min() - 0.1


def test_cryosparcs_aberrations_follow_its_formulas(tmp_path):
    terms = {"shift_A": [0.7, -0.4], "tilt_A": [3e4, -2e4], "trefoil_A": [4e4, 1e4], "tetra_A": [2e6, -1e6, 3e6, 4e6]}
    fields = {f"ctf/{name}": x for name, x in terms.items()} | {"ctf/anisomag": [0.02, 0.01, 0.01, -0.03]}
    fields |= {"ctf/df1_A": 9e3, "ctf/df2_A": 9e3, "ctf/df_angle_rad": 0.0, "ctf/accel_kv": 300.0, "ctf/cs_mm": 2.7}
    fields |= {"ctf/amp_contrast": 0.1, "blob/psize_A": 2.0, "blob/path": b"a.mrc", "blob/idx": 0, "uid": 1}
    fields |= {"alignments3D/pose": [0.0, 0.0, 0.0]}
    records = np.array([tuple(fields.values())], [(name, np.array(x).dtype, np.shape(x)) for name, x in fields.items()])
    with (tmp_path / "a.cs").open("wb") as file:
        np.save(file, records)
    mrcfile.write(tmp_path / "a.mrc", np.pad(np.full((1, 1, 1), 16, np.float32), [(0, 0), (8, 7), (8, 7)]))

    stretch, wavelength = np.array([[1.02, 0.01], [0.01, 0.97]]), 0.019687
    k = half_disc(16, CPU).numpy() / 32 @ stretch.T
    s, angle = np.hypot(*k.T), np.arctan2(k[:, 1], k[:, 0])

    def waves(pair, order):
        return pair[0] * np.cos(order * angle) + pair[1] * np.sin(order * angle)

    odd = s * waves(terms["shift_A"], 1) - wavelength**2 * s**3 * (
        waves(terms["tilt_A"], 1) + waves(terms["trefoil_A"], 3) / 3
    )
    even = wavelength**3 * s**4 * (2.7e7 / 4 + waves(terms["tetra_A"][:2], 2) + waves(terms["tetra_A"][2:], 4) / 4)
    particles, rows = read_particles(tmp_path / "a.cs"), np.zeros(1, int)
    np.testing.assert_allclose(centred_spectra(particles, rows, 16, CPU)[0], np.exp(2j * np.pi * odd), atol=1e-3)
    batch = ParticleStream(particles, Calibration(32.0, 1.0, [2.0] * 8, [2.0] * 8), 0, CPU).batch(rows, 16)
    ctf = np.sin(np.pi * wavelength * 9e3 * s**2 - 2 * np.pi * even + np.arcsin(0.1))
    np.testing.assert_allclose(batch.ctf[0], ctf, atol=2e-3)
    np.testing.assert_allclose(batch.rotations[0, :2, :2], stretch.T, atol=1e-6)

    workflows.select(tmp_path / "a.cs", tmp_path / "b.cs", indices=[0])
    slots = yaml.safe_load((tmp_path / "b.csg").read_text())["results"]
    assert slots == {
        x: {"metafile": ">b.cs", "num_items": 1, "type": f"particle.{x}"} for x in ("ctf", "blob", "alignments3D")
    }


@pytest.mark.parametrize("text", ["[0.1,x]", "[nan,1]", "0;1"])
def test_a_zernike_list_that_cannot_be_read_is_named(project, text, tmp_path):
    with pytest.raises(InputError, match="rlnOddZernike is .* Write it as a list"):
        workflows.backproject(for_relion(project(count=20), rlnOddZernike=text), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["C5", "d3", "D4", "T", "O", "I", "I1", "I3", "I4"])
def test_the_groups_are_relions(program, name, tmp_path):
    printed = program(
        "relion_refine", "--sym", name.upper(), "--print_symmetry_ops", "--i", "x", "--o", "x", folder=tmp_path
    )
    blocks = re.findall(r"R\(\d+\)=([-+\d.e\s]+)", printed)
    theirs, ours = np.array([x.split()[:9] for x in blocks], float), PointGroup.named(name).rotations.reshape(-1, 9)
    assert len(theirs) == len(ours) and np.abs(theirs[:, None] - ours).max(2).min(1).max() < 1e-3


@pytest.mark.parametrize(("name", "lacked"), [("C3", "D3"), ("D2", "C4"), ("T", "O")])
def test_symmetry_is_seen_and_applied_as_relion_applies_it(project, program, name, lacked, tmp_path):
    body = symmetric(name, SUBUNIT[: 1 if name == "T" else 3] * (1.4 if name == "T" else 1))
    star = for_relion(project(count=300, states=1, body=body, noise=0.06))
    stream = ParticleStream.calibrated(particles := read_particles(star), particles.rows, BOX, CPU)
    assert SymmetryCheck(stream).suggestion().name == name
    with pytest.raises(InputError, match=f"does not have {lacked} symmetry.* It has {name}"):
        workflows.backproject(star, tmp_path / "wrong", symmetry=lacked)

    offsets = np.stack(np.indices((BOX,) * 3)[::-1], -1)[..., None, :] - BOX // 2 - body
    truth = (np.exp(-(offsets**2).sum(-1) / 2 / 1.1**2).sum(-1) / (2 * np.pi * 1.1**2) ** 1.5).astype(np.float32)
    program(
        "relion_reconstruct",
        "--i",
        star.name,
        "--o",
        tmp_path / "relion.mrc",
        "--ctf",
        "--sym",
        name,
        folder=star.parent,
    )
    for group in (name, "C1"):
        workflows.backproject(star, tmp_path / group, symmetry=group, check_poses=False)
    ours, plain, theirs = (agreement(tmp_path / x, truth) for x in (f"{name}/map.mrc", "C1/map.mrc", "relion.mrc"))
    assert ours.mean() > max(theirs.mean() - 0.01, plain.mean() + 0.01)
    assert (mrcfile.read(tmp_path / name / "map.mrc") * truth).sum() / (truth**2).sum() == pytest.approx(1, abs=0.08)


def test_an_asymmetric_molecule_has_no_group_and_an_unknown_one_is_refused(project, tmp_path):
    star = project(count=300, states=1, noise=0.02)
    assert workflows.inspect(star, tmp_path / "picture.png")[0].facts["Symmetry"] == "none seen"
    for name in ("C0", "D", "X2", "C500"):
        with pytest.raises(InputError, match="not a point group"):
            workflows.reconstruct(star, tmp_path / "run", symmetry=name)
    assert not (tmp_path / "run").exists()


def test_a_reconstruction_with_symmetry_finds_the_one_subunit_that_differs(tmp_path):
    extra, turns = np.array([[3, -4, -4], [4, -4, -5]]), PointGroup.named("C2").rotations
    for number, places in enumerate([symmetric("C2"), *(np.vstack([symmetric("C2"), extra @ x]) for x in turns)]):
        offsets = np.stack(np.indices((BOX,) * 3)[::-1], -1)[..., None, :] - BOX // 2 - places
        write_map(tmp_path / f"maps/{number}.mrc", np.exp(-(offsets**2).sum(-1) / 2).sum(-1), PIXEL)
    star = workflows.simulate_particles(tmp_path / "maps", tmp_path / "data", count=900, box_size=BOX, snr=1)
    workflows.mask(tmp_path / "maps/0.mrc", tmp_path / "focus.mrc", sphere=[*(extra.mean(0) + 12) * PIXEL, 20])
    recipe = {"model": {"image_size": 16, "hidden_size": 24}, "training": {"epochs": 1}}
    run, classes = tmp_path / "run", read_particles(star).column("rlnClassNumber")
    results = workflows.reconstruct(star, run, recipe, symmetry="c2", focus_mask=tmp_path / "focus.mrc")
    assert np.load(run / "indices.npy").tolist() == np.repeat(np.arange(900), 2).tolist()
    assert results["states"][-1]["population"] == pytest.approx(1 / 3, abs=0.03) and results["tested_particles"] > 880
    cluster = {"run": run, "clusters": [len(results["states"])]}
    for name, others in (("with.star", False), ("without.star", True)):
        workflows.select(star, tmp_path / name, complement=others, **cluster)
        rows = np.load(tmp_path / f"{name}.indices.npy")
        assert len(rows) == len(read_particles(tmp_path / name)) and ((classes[rows] == 1) == others).mean() > 0.9


def test_relion_takes_the_half_maps_and_agrees_on_the_resolution_and_the_b_factor(program, tmp_path):
    model = write_pdb(tmp_path / "model.pdb", np.random.default_rng(0).normal(0, 7, (400, 3)).clip(-16, 16))
    options = {"count": 600, "box_size": 48, "pixel_size": 1.6, "b_factor": 150, "snr": 0.1}
    results = workflows.backproject(workflows.simulate_particles(model, tmp_path / "data", **options), tmp_path / "out")
    (tmp_path / "out/postprocess").mkdir()  # where it puts an empty PDF if Ghostscript is missing
    program(
        "relion_postprocess",
        "--i",
        "half1.mrc",
        "--mask",
        "mask.mrc",
        "--auto_bfac",
        "--angpix",
        1.6,
        folder=tmp_path / "out",
    )
    theirs = starfile.read(tmp_path / "out/postprocess.star")["general"]
    assert results["resolution_angstrom"] == pytest.approx(theirs["rlnFinalResolution"], rel=0.08)
    assert results["automatic_b_factor"] == pytest.approx(theirs["rlnBfactorUsedForSharpening"], rel=0.25)
    assert agreement(tmp_path / "out/map_sharpened.mrc", tmp_path / "out/postprocess.mrc").min() > 0.98


def halves_with(signal, rng):
    return torch.tensor(signal + 0.5 * rng.normal(size=(2, *signal.shape))).float()


def band_limited(noise, radii, shell):
    return np.fft.ifftn(np.fft.fftn(noise) * (radii < shell)).real


def test_local_and_directional_resolutions_find_where_the_signal_ends():
    rng, frequencies = np.random.default_rng(0), np.array(np.meshgrid(*[np.fft.fftfreq(64, 1 / 64)] * 3, indexing="ij"))
    noise, radii = rng.normal(size=(64,) * 3), np.linalg.norm(frequencies, axis=0)
    halves = halves_with(np.where(np.arange(64) < 32, *(band_limited(noise, radii, x) for x in (22, 12))), rng)
    local = local_resolution(halves, 128.0, 128 / 22)
    assert [local[..., 16].median(), local[..., 48].median()] == pytest.approx([128 / 22, 128 / 12], rel=0.16)

    squashed = np.linalg.norm(frequencies * np.reshape([2, 1, 1], (3, 1, 1, 1)), axis=0)
    curves = directional_fsc(halves_with(band_limited(noise, squashed, 24), rng)).curves
    assert [resolution(curve, 128.0) for curve in curves[:3]] == pytest.approx([128 / 24, 128 / 24, 128 / 12], rel=0.1)


def test_masks_lie_where_they_are_asked_for_also_on_a_map_with_an_origin(tmp_path):
    source, origin = tmp_path / "map.mrc", np.array([100.0, -40.0, 8.0])
    write_map(source, true_volume(0), PIXEL, origin)
    atom = origin + (BODY[1] + BOX // 2) * PIXEL
    model = write_pdb(tmp_path / "model.pdb", [atom, origin])

    def made(name, **options):
        workflows.mask(source, tmp_path / name, **options)
        return mrcfile.read(tmp_path / name)

    inside = true_volume(0) > 0.02
    distances = ndimage.distance_transform_edt(~inside, PIXEL)
    expected = (1 + np.cos(np.pi * ((distances - 8) / 30).clip(0, 1))) / 2
    np.testing.assert_allclose(made("level.mrc", threshold=0.02, extend=8, soft_edge=30), expected, atol=1e-5)
    for name, options in {
        "ball.mrc": {"sphere": "{}, {}, {}, 12".format(*atom)},
        "chain.mrc": {"model": model, "chains": "A:1"},
    }.items():
        np.testing.assert_allclose(ndimage.center_of_mass(made(name, **options))[::-1], BODY[1] + BOX // 2, atol=0.01)
    for options, message in [
        ({"threshold": 9}, "would be empty"),
        ({"sphere": "0,0,0,10"}, "would be empty"),
        ({"sphere": "1,2,3"}, "X,Y,Z,RADIUS"),
        ({"model": model, "chains": "B"}, "selects no atoms"),
        ({"model": write_pdb(tmp_path / "far.pdb", [[0, 0, 0]])}, "outside the map"),
        ({"chains": "A"}, "Add --model"),
    ]:
        with pytest.raises(InputError, match=message):
            made("bad.mrc", **options)
    assert not (tmp_path / "bad.mrc").exists()
