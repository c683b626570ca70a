import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nuvit_hf.io import InputError, read_particles
from nuvit_hf.models.particle_images import cropped_spectra


def frequencies(box):
    return np.meshgrid(np.fft.fftfreq(box, 1 / box), np.fft.rfftfreq(box, 1 / box), indexing="ij")


@given(size=st.integers(4, 13), box=st.integers(2, 4), extra_span=st.sampled_from([0, 0, 0.3, 2.5]))
def test_spectra_are_the_direct_sum_about_the_central_pixel(size, box, extra_span):
    images, span = np.random.default_rng(size).normal(size=(2, size, size)).astype(np.float32), size + extra_span
    ky, kx = frequencies(box)
    expected = sum(
        images[:, y, x, None, None] * np.exp(-2j * np.pi * (ky * (y - size // 2) + kx * (x - size // 2)) / span)
        for y, x in np.ndindex(size, size)
    )
    found = cropped_spectra(torch.from_numpy(images), box, span).numpy()
    assert found.dtype == np.complex64
    np.testing.assert_allclose(found, expected / span, atol=1e-5)


def test_optics_groups_see_one_blob_as_the_same_spectrum(write_star, write_stack):
    boxes, pixel_sizes, centre, sigma = [48, 32, 50, 41], [2.0, 3.0, 2.3, 2.1], (7.0, -4.0), 6.0
    for group, (box, pixel_size) in enumerate(zip(boxes, pixel_sizes, strict=True)):
        y, x = (np.indices((box, box)) - box // 2) * pixel_size
        blob = np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))
        # Images are normalised to unit noise, so their signal grows in step with the pixel size.
        write_stack(f"{group}.mrcs", (pixel_size * blob).astype(np.float32))
    optics = {"rlnOpticsGroup": [1, 2, 3, 4], "rlnImageSize": boxes, "rlnImagePixelSize": pixel_sizes}
    names = [f"1@{group}.mrcs" for group in range(4)]
    particles = read_particles(write_star(optics=optics, rlnImageName=names, rlnOpticsGroup=[1, 2, 3, 4]))
    assert (particles.field_of_view_angstrom, particles.common_box_size) == (96, 32)

    sy, sx = (k / 96 for k in frequencies(24))
    envelope = 2 * np.pi * sigma**2 / 96 * np.exp(-2 * np.pi**2 * sigma**2 * (sx**2 + sy**2))
    expected = envelope * np.exp(-2j * np.pi * (sx * centre[0] + sy * centre[1]))
    np.testing.assert_allclose(particles.read_spectra([3, 1, 2, 0], 24), [expected] * 4, atol=1e-5)
    np.testing.assert_allclose(particles.subset([2]).read_spectra([0], 24)[0], expected, atol=1e-5)
    with pytest.raises(InputError, match="cannot supply a box of 34. Choose a box size from 2 to 32"):
        particles.read_spectra(range(4), 34)
    with pytest.raises(InputError, match=r"mixes boxes of \[32, 48\]"):
        particles.read_images([0, 1])


def test_white_noise_has_unit_power_at_each_pixel_size_within_one_stack(write_star, write_stack):
    write_stack(count=300, box=30)
    optics = {"rlnOpticsGroup": [1, 2], "rlnImageSize": 30, "rlnImagePixelSize": [1.0, 1.5]}
    names = [f"{row + 1}@a.mrcs" for row in range(300)]
    particles = read_particles(write_star(optics=optics, rlnImageName=names, rlnOpticsGroup=[1, 1, 2] * 100))
    power = np.abs(particles.read_spectra(range(300), 16)) ** 2
    assert [power[particles.optics_group == group].mean() for group in (1, 2)] == pytest.approx([1, 1], abs=0.04)


def test_a_stack_without_a_pixel_size_is_cropped_by_its_box(tmp_path, write_stack):
    images = write_stack(box=9)
    particles = read_particles(tmp_path / "a.mrcs")
    assert (particles.field_of_view_angstrom, particles.common_box_size) == (None, 8)
    expected = np.fft.rfft2(np.fft.ifftshift(images, axes=(1, 2)), norm="ortho")
    np.testing.assert_allclose(particles.read_spectra(range(3), 9), expected, atol=1e-5)
