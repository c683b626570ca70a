import mrcfile
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from nuvit_hf import NUViTConfig
from nuvit_hf.cryoem import backprojection
from nuvit_hf.cryoem.backprojection import HalfMaps
from nuvit_hf.cryoem.calibration import noise_power
from nuvit_hf.cryoem.consensus import backproject_halves
from nuvit_hf.cryoem.masks import automatic_mask
from nuvit_hf.cryoem.projection import USUAL_ERRORS, Projector, nuisance_volumes
from nuvit_hf.cryoem.stream import ParticleStream
from nuvit_hf.io import read_particles
from nuvit_hf.metrics.fsc import fsc, fsc_auc, last_shell_above
from nuvit_hf.models.particle_batch import ParticleBatch, from_rfft, half_disc, to_images
from nuvit_hf.models.particle_images import contrast_transfer
from nuvit_hf.models.particle_volumes import CONTRAST_DEVIATION, FourierVolumes
from nuvit_hf.models.transform import fourier_resize

CPU = torch.device("cpu")


def rotations(count, seed=0):
    return torch.tensor(Rotation.random(count, rng=seed).as_matrix(), dtype=torch.float32)


def error(found, expected):
    return float(np.linalg.norm(np.asarray(found) - np.asarray(expected)) / np.linalg.norm(expected))


def quick_map(star):
    particles = read_particles(star)
    rows = np.arange(len(particles))
    stream = ParticleStream.calibrated(particles, rows, 24, CPU)
    return backproject_halves(stream, rows, 24)[0].maps()[:, 0] * stream.map_scale(24), stream


def test_the_ctf_is_the_fixtures_with_relions_sign(shared_data):
    expected = np.load(shared_data / "cryoem" / "expected" / "ctf_image.npz")
    axis = (torch.arange(64) - 32) / 64 / float(expected["pixel_size"])
    names = set(expected) - {"ctf", "pixel_size", "box_size"}
    parameters = {name: torch.tensor([float(expected[name])]) for name in names}
    found = contrast_transfer(torch.cartesian_prod(axis, axis).flip(1), **parameters)
    np.testing.assert_allclose(found.reshape(64, 64), -expected["ctf"], atol=1e-3)


@pytest.mark.parametrize(("grid_size", "tolerance"), [(24, 0.12), (48, 0.03), (96, 0.008)])
def test_slices_are_the_direct_sum(truth, grid_size, tolerance):
    volumes, turns, points = np.stack([truth(0), truth(1)]), rotations(3), half_disc(24, CPU)
    z, y, x = np.indices((24,) * 3) - 12
    waves = np.exp(-2j * np.pi * (points @ turns[:, :2]).numpy() @ np.stack([x, y, z]).reshape(3, -1) / 24)
    ctf = torch.rand(3, len(points), generator=torch.manual_seed(0))
    found = Projector(torch.tensor(volumes), grid_size)(ParticleBatch(None, ctf, turns))
    expected = waves @ volumes.reshape(2, -1).T * ctf.numpy()[..., None]
    assert error(torch.complex(*found.unbind(2)), expected) < tolerance


@given(box=st.sampled_from([8, 10, 16]), padding=st.sampled_from([0, 2, 8]), seed=st.integers(0, 99))
def test_the_fast_likelihood_and_its_gradient_are_the_plain_ones(box, padding, seed):
    torch.manual_seed(seed)
    volumes = FourierVolumes(
        NUViTConfig(token_kind="slices", image_size=box, num_volumes=3, volume_grid_size=box + padding)
    )
    size, count = box**3, len(half_disc(box, CPU))
    state = {
        "fixed": torch.randn(7, size) / size,
        "scale": torch.rand(size) / size**0.5,
        "weight": torch.randn(3, size),
    }
    volumes.load_state_dict(state | {"voxels": torch.arange(size)})
    turns = torch.cat([rotations(2, seed), torch.eye(3)[None], torch.eye(3).roll(1, 0)[None]])
    batch, coefficients = ParticleBatch(torch.randn(4, count, 2), torch.randn(4, count), turns), torch.randn(4, 3)
    fast = volumes(batch).basis_likelihood_ratio(coefficients.requires_grad_())

    dense = torch.cat([volumes.fixed, volumes.weight * volumes.scale]).view(10, box, box, box)
    slices = Projector(dense, box + padding)(batch).flatten(1, 2).double()
    residual = batch.spectra.flatten(1) - slices[..., 0] / CONTRAST_DEVIATION
    noise = torch.distributions.LowRankMultivariateNormal(0 * residual, slices[..., :7], torch.ones_like(residual))
    plain = noise.log_prob(residual - (slices[..., 7:] * coefficients[:, None]).sum(2)) - noise.log_prob(residual)
    assert error(fast.detach(), plain.detach()) < 1e-4
    gradients = [
        torch.autograd.grad((x * torch.arange(4)).sum(), (volumes.weight, coefficients)) for x in (fast, plain)
    ]
    assert all(error(*pair) < 1e-4 for pair in zip(*gradients, strict=True))


def test_the_half_disc_holds_a_smooth_image_whole_and_smaller_boxes_first(truth):
    image = torch.tensor(truth(0).sum(0))[None]
    values = from_rfft(torch.fft.rfft2(torch.fft.ifftshift(image, (1, 2)), norm="ortho"))
    assert error(to_images(values, 24), image) < 0.01
    assert half_disc(24, CPU)[: len(half_disc(16, CPU))].equal(half_disc(16, CPU))


@pytest.mark.parametrize(("old", "new"), [(16, 10), (10, 16), (15, 8), (8, 13)])
def test_resizing_keeps_a_wave_about_the_centre(old, new):
    def wave(size):
        y, x = (np.indices((size, size)) - size // 2) / size
        return torch.tensor(0.5 + np.sin(2 * np.pi * (2 * x - 3 * y) + 1))

    torch.testing.assert_close(fourier_resize(wave(old), new, 2), wave(new))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gain": -1.0},
        {"premultiplied": True},
        {"rlnCtfBfactor": 1500.0},
        {"rlnCtfScalefactor": 0.5},
        {"flipped": True},
        {"stretch": [[1.1, 0.15], [-0.05, 0.92]]},
    ],
    ids=str,
)
def test_backprojection_gives_the_true_volume_on_its_scale(project, truth, settings):
    halves, stream = quick_map(project(states=1, noise=0.001, **settings))
    assert error(halves.mean(0), truth(0)) < 0.1
    assert stream.calibration.gain == settings.get("gain", 1)


@pytest.mark.parametrize("gain", [1.0, -1.0])
def test_a_hollow_shell_that_fills_its_box_gets_its_sign(project, gain):
    shell = 10.3 * Rotation.random(60, rng=0).apply([0, 0, 1])
    assert quick_map(project(count=200, body=shell, gain=gain))[1].calibration.gain == gain


def test_real_projections_with_their_true_poses_agree_between_halves(shared_data):
    particles = read_particles(shared_data / "cryoem" / "hand.mrcs", poses=shared_data / "cryoem" / "hand_rot.pkl")
    spectra = torch.view_as_real(from_rfft(torch.tensor(particles.read_spectra(range(100), 32))))
    turns, agreement = torch.tensor(particles.rotations).float(), []
    for poses in (turns, turns.mT):
        sums = HalfMaps(32, 32, CPU)
        sums.add(ParticleBatch(spectra, torch.ones(spectra.shape[:2]), poses), np.arange(100) % 2)
        agreement.append(fsc(*sums.maps()[:, 0])[3:10].mean())
    assert agreement[0] > 0.95 > 0.6 > agreement[1]


def test_coloured_noise_is_measured_beside_a_bright_particle(truth):
    k = np.hypot(*np.meshgrid(np.fft.fftfreq(24, 1 / 24), np.arange(13), indexing="ij"))
    noise = np.fft.rfft2(np.random.default_rng(0).normal(size=(3000, 24, 24)), norm="ortho") / np.sqrt(1 + k / 6)
    particle = np.fft.rfft2(np.fft.ifftshift(truth(0).sum(0) * 20), norm="ortho")
    found = noise_power(from_rfft(torch.tensor(noise + particle, dtype=torch.complex64)), 24)
    np.testing.assert_allclose(found[2:], 1 / (1 + np.arange(2, 12) / 6), rtol=0.1)


def test_the_automatic_mask_holds_a_faint_arm_and_little_solvent(truth):
    volume = torch.tensor(0.93 * truth(0) + 0.07 * truth(1))
    mask = automatic_mask(volume + 5e-4 * torch.randn(2, 24, 24, 24, generator=torch.manual_seed(0)))
    assert mask[10, 9, 16] > 0.9 and mask.mean() < 0.3  # the second arm's place


def test_nuisances_span_a_small_turn_and_shift(truth):
    volume, points = torch.tensor(truth(0)), half_disc(24, CPU)
    turns, nudge = rotations(5), torch.tensor(Rotation.from_rotvec([0.02, -0.03, 0.01]).as_matrix()).float()
    projector, ones = Projector(nuisance_volumes(volume, 8.0, USUAL_ERRORS), 96), torch.ones(5, len(points))
    slices = projector(ParticleBatch(None, ones, turns))
    moved = torch.complex(*projector(ParticleBatch(None, ones, turns @ nudge))[..., 0].unbind(2))
    moved = torch.view_as_real(1.1 * moved * torch.exp(2j * torch.pi * (points @ torch.tensor([0.1, -0.05])) / 24))
    design, change = slices.flatten(1, 2), (moved - slices[..., 0]).flatten(1)
    assert error((design @ torch.linalg.lstsq(design, change[..., None]).solution)[..., 0], change) < 0.1


def test_the_fsc_is_the_fixtures(shared_data):
    expected = np.load(shared_data / "cryoem" / "expected" / "fsc.npz")
    maps = [torch.tensor(mrcfile.read(shared_data / "cryoem" / f"hand-vol{x}.mrc")) for x in ("", "-noisy")]
    curve = fsc(*maps, cryodrgn_shells=True)
    np.testing.assert_allclose(curve, expected["fsc"], atol=1e-4)
    assert float(fsc_auc(curve)) == pytest.approx(float(expected["auc"]), abs=1e-5)


@pytest.mark.parametrize("size", [12, 13])
def test_the_fsc_counts_each_voxel_in_its_nearest_shell(size):
    first, second = np.random.default_rng(0).normal(size=(2, size, size, size))
    a, b = np.fft.fftn(first), np.fft.fftn(first + second)
    shell = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 3), axis=0).round()
    expected = [
        np.vdot(a[m], b[m]).real / np.linalg.norm(a[m]) / np.linalg.norm(b[m])
        for m in (shell == n for n in range(1, 6))
    ]
    np.testing.assert_allclose(fsc(torch.tensor(first), torch.tensor(first + second))[1:], expected, atol=1e-5)
    assert not fsc(torch.tensor(first), torch.zeros(size, size, size))[1:].any()
    assert last_shell_above(torch.tensor([1, 0.9, 0.7, 0.3, 0.8]), 0.5) == pytest.approx(2.5)


@pytest.mark.parametrize("compiled_from", [0, np.inf])
@pytest.mark.parametrize(("box", "grid"), [(40, 60), (14, 14)])
def test_insertion_is_the_adjoint_of_scipys_interpolation(box, grid, compiled_from, monkeypatch):
    monkeypatch.setattr(backprojection, "_WORTH_COMPILING", compiled_from)
    rng, points = np.random.default_rng(box), half_disc(box, torch.device("cpu")).numpy()
    spectra, ctf = rng.normal(size=(7, len(points), 2)), rng.normal(size=(7, len(points)))
    rotations, table = Rotation.random(7, rng=rng).as_matrix(), rng.normal(size=(grid, grid, grid // 2 + 1))
    sums = backprojection.Backprojection(box, grid, torch.device("cpu"))
    sums.add(ParticleBatch(*(torch.tensor(x).float() for x in (spectra, ctf, rotations))))

    x, y, z = np.einsum("pi,bij->jbp", points * grid / box, rotations[:, :2])
    sign = np.where(x < 0, -1, 1)
    sampled = map_coordinates(table, [z * sign + grid // 2, y * sign + grid // 2, x * sign], order=1, mode="nearest")
    expected = [(sampled * ctf * values).sum() for values in (spectra[..., 0], spectra[..., 1] * sign, ctf)]
    found = table.ravel() @ np.column_stack([sums.sums[..., 0], sums.weights])
    assert found == pytest.approx(expected, abs=0.02)
