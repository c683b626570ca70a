import gzip

import gemmi
import mrcfile
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from particle_oracle import LOPSIDED, relative_error, write_pdb
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from nuvit_hf.simulate.particles.conformations import centred, hinge_states, linker_states
from nuvit_hf.simulate.particles.structures import read_atoms


@pytest.fixture(scope="module")
def igg(antibody):
    return centred(read_atoms(antibody))


@given(count=st.integers(2, 9), swing=st.floats(1, 170))
def test_the_hinge_turns_only_the_arm_by_the_recorded_angle(lopsided, count, swing):
    atoms = centred(read_atoms(lopsided))
    states = hinge_states(atoms, "A:2-4", "A:5", count, swing)
    angles = states.coordinates["hinge_angle_degrees"]
    assert angles[[0, -1]] == pytest.approx([0, swing])
    for make, angle in zip(states.molecules, angles, strict=True):
        before, after = atoms.positions - atoms.positions[4], make().positions - atoms.positions[4]
        np.testing.assert_array_equal(after[[0, 4, 5]], before[[0, 4, 5]])
        turn, _ = Rotation.align_vectors(after[1:4], before[1:4])
        np.testing.assert_allclose(turn.apply(before[1:4]), after[1:4], atol=1e-8)
        assert np.degrees(turn.magnitude()) == pytest.approx(angle, abs=1e-6)


def test_the_hinge_preset_fits_1hzh(simulate, antibody):
    project = simulate(antibody, preset="hinge", states=4, count=40, box_size=32)
    assert project.pixel == 12
    np.testing.assert_array_equal(project.truth["hinge_angle_degrees"], 90 * (project.rows.rlnClassNumber - 1))
    assert 25 < project.rows[["rlnOriginXAngst", "rlnOriginYAngst"]].abs().to_numpy().max() <= 30
    assert 0.3 < relative_error(project.volumes[2], project.volumes[0]) < 1
    mask = mrcfile.read(project.folder / "truth" / "mask.mrc")
    assert (mask[(project.volumes > 0.15 * project.volumes.max()).any(0)] == 1).all()
    assert mask.mean() < 0.1
    assert ((mask > 0.1) & (mask < 0.9)).any()


@pytest.mark.parametrize("moving", ["L,H:1-230", "H:239-600,K,M,A,B"])
def test_the_linker_keeps_its_backbone_and_the_arm_clear_of_the_rest(igg, moving):
    arm, linker = igg.select(moving, ""), igg.select("H:232-238", "")
    backbone = igg.select("H:230-239", "") & np.isin(igg.names, ["N", "CA", "C"])
    states = linker_states(igg, moving, "H:232-238", 4)

    def bond_lengths_and_spans(positions):
        chain = positions[backbone]
        return np.concatenate([np.linalg.norm(chain[step:] - chain[:-step], axis=1) for step in (1, 2)])

    for make, centre in zip(states.molecules, states.coordinates["arm_centre_angstrom"], strict=True):
        positions, rest = make().positions, ~arm & ~linker
        np.testing.assert_array_equal(positions[rest], igg.positions[rest])
        np.testing.assert_allclose(pdist(positions[arm][::50]), pdist(igg.positions[arm][::50]))
        np.testing.assert_allclose(bond_lengths_and_spans(positions), bond_lengths_and_spans(igg.positions))
        np.testing.assert_allclose(positions[arm].mean(0), centre)
        assert (KDTree(positions[rest]).query(positions[arm], distance_upper_bound=2)[0] < 2).sum() < 15
    assert pdist(states.coordinates["arm_centre_angstrom"]).min() > 5


def test_another_seed_gives_new_particles_of_the_same_states(simulate, antibody):
    first, second = (simulate(antibody, preset="linker", states=2, seed=seed, count=6 + seed) for seed in (0, 1))
    np.testing.assert_allclose(first.volumes, second.volumes, atol=1e-4 * first.volumes.max())
    assert relative_error(first.volumes[0], first.volumes[1]) > 0.1
    assert relative_error(first.images, second.images[:6]) > 1
    assert not np.isin(first.rows.rlnAngleRot, second.rows.rlnAngleRot).any()
    assert first.truth["arm_centre_angstrom"].shape == (6, 3)


def test_a_folder_gives_one_class_per_file_in_order_of_name(simulate, tmp_path):
    write_pdb(tmp_path / "b.pdb", 3 * LOPSIDED[:2])
    write_pdb(tmp_path / "a.pdb", LOPSIDED)
    (tmp_path / "notes.txt").write_text("not a structure")
    project = simulate(tmp_path)
    assert project.volumes[0].sum() / project.volumes[1].sum() == pytest.approx(3, rel=5e-3)
    assert [entry["name"] for entry in project.record["structures"]] == ["a.pdb", "b.pdb"]
    assert (
        project.box * project.pixel / 2 > np.linalg.norm(LOPSIDED[1] - LOPSIDED[0]) * 1.5 + project.record["max_shift"]
    )


def test_gzipped_mmcif_and_numbered_pdb_lines_give_the_same_atoms(lopsided, tmp_path):
    text = gemmi.read_structure(str(lopsided)).make_mmcif_document().as_string()
    (tmp_path / "model.cif.gz").write_bytes(gzip.compress(text.encode()))
    lines = [f"{line[:72]}1ABC{119 + n:4d}\n" for n, line in enumerate(lopsided.read_text().splitlines())]
    water = "HETATM    7  O   HOH A   7       1.000   2.000   3.000  1.00  0.00           O\n"
    (tmp_path / "old.ent").write_text("".join(lines) + water)
    for name in ("model.cif.gz", "old.ent"):
        atoms = read_atoms(tmp_path / name)
        np.testing.assert_allclose(atoms.positions, LOPSIDED, atol=1e-3)
        np.testing.assert_allclose(atoms.scattering, 2.509, atol=1e-3)
        assert atoms.select("A:2, A:4-5", "").tolist() == [False, True, False, True, True, False]
