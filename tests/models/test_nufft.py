import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf import NUFFT, polar_grid


def waves(points, shape):
    """The transform's matrix, `(points, H, W)`, straight from its definition."""
    k = np.asarray(points, np.float64).reshape(-1, 2)
    y, x = (np.arange(size) - size // 2 for size in shape)
    return np.exp(-1j * (k[:, 0, None, None] * y[:, None] + k[:, 1, None, None] * x))


def direct_sum(images, points):
    values = np.einsum("pyx,...yx->...p", waves(points, images.shape[-2:]), images.numpy())
    return values.reshape(*images.shape[:-2], *points.shape[:-1])


def relative_error(values, expected):
    return np.linalg.norm(np.asarray(values) - expected) / np.linalg.norm(expected)


def random_images(*shape, is_complex=False, seed=0):
    dtype = torch.complex64 if is_complex else torch.float32
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("backend", ["auto", "torchkbnufft"])
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("size", [(32, 32), (33, 20), (7, 45)])
def test_matches_the_direct_sum(size, is_complex, backend):
    points, images = polar_grid(9, 14, full_turn=True), random_images(2, 3, *size, is_complex=is_complex)
    values = NUFFT(points, size, backend)(images)
    assert values.shape == (2, 3, 9, 14) and values.dtype == torch.complex64
    assert relative_error(values, direct_sum(images, points)) < 2e-5


@given(height=st.integers(1, 40), width=st.integers(1, 40), is_complex=st.booleans(), seed=st.integers(0, 999))
def test_any_size_and_any_points_within_nyquist(height, width, is_complex, seed):
    corners = [[np.pi, np.pi], [-np.pi, np.pi], [0, 0], [np.pi, -np.pi]]
    points = np.concatenate([np.random.default_rng(seed).uniform(-np.pi, np.pi, (60, 2)), corners])
    image = random_images(height, width, is_complex=is_complex, seed=seed)
    assert relative_error(NUFFT(points, (height, width))(image), direct_sum(image, points)) < 2e-5


@pytest.mark.parametrize("is_complex", [False, True])
def test_a_batch_of_several_chunks_keeps_its_order(is_complex):
    points, images = polar_grid(3, 5), random_images(70, 128, 128, is_complex=is_complex)
    assert relative_error(NUFFT(points, (128, 128))(images), direct_sum(images, points)) < 2e-5


@pytest.mark.parametrize("backend", ["auto", "torchkbnufft"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_the_gradient_is_the_adjoint_even_after_inference_mode(is_complex, backend):
    points, image = polar_grid(6, 8, full_turn=True), random_images(9, 12, is_complex=is_complex)
    nufft, weights = NUFFT(points, (9, 12), backend), random_images(6, 8, is_complex=True, seed=1)
    with torch.inference_mode():
        nufft(image)
    (nufft(image.requires_grad_()) * weights.conj()).real.sum().backward()
    adjoint = np.einsum("pyx,p->yx", waves(points, (9, 12)).conj(), weights.flatten().numpy())
    assert relative_error(image.grad, adjoint if is_complex else adjoint.real) < 5e-5


@pytest.mark.parametrize("backend", ["auto", "torchkbnufft"])
def test_forked_workers_transform(backend):
    points, images = polar_grid(8, 8), random_images(4, 16, 16)
    nufft = NUFFT(points, (16, 16), backend)
    nufft(images)
    loader = torch.utils.data.DataLoader(
        images, 2, num_workers=1, collate_fn=lambda x: nufft(torch.stack(x)), multiprocessing_context="fork", timeout=60
    )
    assert relative_error(torch.cat(list(loader)), direct_sum(images, points)) < 2e-5


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float64, torch.bfloat16])
def test_other_types_and_empty_batches(dtype):
    points, image = polar_grid(4, 4), torch.arange(30).reshape(5, 6)
    nufft = NUFFT(points, (5, 6))
    assert relative_error(nufft(image.to(dtype)), direct_sum(image, points)) < 2e-5
    assert nufft(torch.zeros(0, 5, 6, dtype=dtype)).shape == (0, 4, 4)


def test_the_polar_grid_steps_evenly_through_half_a_disc():
    ky, kx = polar_grid(4, 6, max_frequency=0.5).unbind(-1)
    np.testing.assert_allclose(torch.hypot(ky, kx)[:, 0], np.array([1, 3, 5, 7]) * np.pi / 16, rtol=1e-6)
    np.testing.assert_allclose(torch.atan2(ky, kx)[2].rad2deg(), [-75, -45, -15, 15, 45, 75], rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polar_grid(max_frequency=1.2), "max_frequency is 1.2"),
        (lambda: NUFFT([[0, 3.2]], (8, 8)), "past Nyquist"),
        (lambda: NUFFT([[0, float("nan")]], (8, 8)), "past Nyquist"),
        (lambda: NUFFT(torch.zeros(2, 5), (8, 8)), r"shape \(2, 5\)"),
        (lambda: NUFFT([[0, 1]], (8, 8), "finufft"), "backend is 'finufft'"),
        (lambda: NUFFT([[0, 1]], (8, 6))(torch.zeros(6, 8)), r"got shape \(6, 8\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({}, 3e-5), ({"kernel_width": 4}, 3e-3), ({"backend": "torchkbnufft"}, 1e-3)]
)
@given(st.integers(8, 21), st.integers(8, 21), st.sampled_from([(), (1,), (2, 3)]), st.integers(0, 99))
def test_the_adjoint_is_the_direct_sum_and_matches_the_transform(settings, tolerance, height, width, batch, seed):
    points = np.random.default_rng(seed).uniform(-np.pi, np.pi, (20, 10, 2))
    nufft, values = (
        NUFFT(points, (height, width), **settings),
        random_images(*batch, 20, 10, is_complex=True, seed=seed),
    )
    found, images = nufft.adjoint(values), random_images(*batch, height, width, is_complex=True)
    expected = np.einsum("pyx,...p->...yx", waves(points, (height, width)).conj(), values.flatten(-2).numpy())
    assert relative_error(found, expected) < tolerance
    difference = nufft(images).flatten().vdot(values.flatten()) - images.flatten().vdot(found.flatten())
    assert difference.abs() < 1e-5 * images.norm() * found.norm()


def test_the_adjoint_has_gradients_and_checks_its_shape():
    nufft, values = NUFFT(polar_grid(4, 6), (5, 7)), random_images(2, 4, 6, is_complex=True).requires_grad_()
    images = random_images(2, 5, 7, is_complex=True, seed=1)
    (nufft.adjoint(values) * images.conj()).real.sum().backward()
    assert relative_error(values.grad, direct_sum(images, polar_grid(4, 6))) < 3e-5
    with pytest.raises(ValueError, match=r"points of shape \(4, 6\)"):
        nufft.adjoint(torch.zeros(6, 4))


@pytest.mark.parametrize("size", [(12, 12), (13, 13), (10, 15)])
@pytest.mark.parametrize(("angles", "full_turn"), [(8, False), (7, False), (16, True), (6, True)])
@pytest.mark.parametrize("is_complex", [False, True])
def test_points_that_mirror_or_repeat_each_other_keep_their_own_values(size, angles, full_turn, is_complex):
    points = polar_grid(5, angles, full_turn=full_turn).reshape(-1, 2)
    points = torch.cat([points, points[:3], torch.zeros(2, 2)])
    nufft, images = NUFFT(points, size), random_images(3, *size, is_complex=is_complex)
    values, exact = random_images(3, len(points), is_complex=True, seed=1), torch.as_tensor(direct_sum(images, points))
    assert relative_error(nufft(images), exact.numpy()) < 2e-5
    found, expected = (nufft.adjoint(values) * images.conj()).sum(), (values * exact.conj()).sum()
    assert abs(found - expected) < 2e-5 * values.norm() * exact.norm()
