import h5py
import ismrmrd
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from mri_files import (
    coil_images,
    ismrmrd_header,
    phantom,
    readout,
    save_ismrmrd,
    to_kspace,
    write_analyze,
    write_cfl,
    write_fastmri,
    write_ismrmrd,
)

from nuvit_hf.io import InputError
from nuvit_hf.io.kspace import holds_kspace, kspace_files, read_kspace

IMAGES = coil_images(phantom((3, 40, 33)), coils=4)
KSPACE = to_kspace(IMAGES)
SQUARE = coil_images(phantom((3, 32, 32)), coils=4)
_ANGLES = np.arange(24) * np.pi / 24
SPOKES = np.stack([np.outer(f(_ANGLES), np.arange(-16, 16) / 32) for f in (np.sin, np.cos)], -1)  # cycles per pixel


def direct_sum(images, cycles):
    y, x = np.exp(-2j * np.pi * np.moveaxis(cycles, -1, 0)[..., None] * np.arange(-16, 16))
    return np.einsum("...yx,aby,abx->...ab", images, y, x, optimize=True)


RADIAL = direct_sum(SQUARE, SPOKES)  # (slice, coil, spoke, sample)


def assert_close(values, expected):
    assert values.dtype == np.complex64
    assert values.shape == expected.shape
    np.testing.assert_allclose(values, expected, atol=1e-5 * np.abs(expected).max())


def assert_samples(kspace, images):
    """Check each value against the direct sum at its own point."""
    assert kspace.shape == (32, 32)
    assert np.abs(kspace.trajectory).max() <= np.pi
    cycles = np.broadcast_to(kspace.trajectory / (2 * np.pi), (len(images), 24 * 32, 2))
    assert_close(kspace.values, np.array([direct_sum(i, c[None])[:, 0] for i, c in zip(images, cycles, strict=True)]))


def save(path, array):
    np.save(path, array)
    return path


def save_mat73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = np.rec.fromarrays([array.real.T, array.imag.T], names="real,imag")
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@given(st.permutations(range(4)), st.sampled_from([(3, 4), (1, 4), (3, 1), (1, 1)]), st.booleans(), st.integers(-9, 9))
def test_bare_arrays_in_any_layout_and_scale(tmp_path_factory, order, counts, corner, exponent):
    expected = KSPACE[: counts[0], : counts[1]] * np.float32(10.0**exponent)
    stored = np.fft.ifftshift(expected, (-2, -1)) if corner else expected
    path = save(tmp_path_factory.getbasetemp() / "any.npy", stored.transpose(order))
    assert_close(read_kspace(path).values, expected.swapaxes(-2, -1) if order.index(3) < order.index(2) else expected)
    axes = ",".join(np.array(["slices", "Coil", "ky", "x"])[order])
    assert_close(read_kspace(path, axes=axes, trajectory=None, matrix=None).values, expected)


@pytest.mark.parametrize(
    "stored",
    [np.fft.fft2(IMAGES[0]), np.fft.fftshift(np.fft.fft2(IMAGES[0]), (1, 2)), np.roll(KSPACE[0], (7, -5), (1, 2))],
    ids=["no shifts", "one shift", "off centre"],
)
def test_both_centres_are_found(tmp_path, stored):
    assert_close(read_kspace(save(tmp_path / "k.npy", stored)).values, KSPACE[:1])


def test_partial_fourier_is_zero_filled(tmp_path):
    expected = KSPACE[:1] * (np.arange(40) >= 14)[:, None]
    assert_close(read_kspace(save(tmp_path / "k.npy", KSPACE[0, :, 14:])).values, expected)


def test_compressed_coils_are_not_a_frequency(tmp_path):
    coils = to_kspace(coil_images(phantom((1, 40, 33)), coils=12))[0]
    compressed = np.tensordot(np.linalg.svd(coils.reshape(12, -1), full_matrices=False)[0].conj().T, coils, 1)
    assert_close(read_kspace(save(tmp_path / "k.npy", compressed)).values, compressed[None])


def test_3d_kspace_becomes_slices(tmp_path):
    images = coil_images(phantom((8, 20, 16)), coils=2)
    volume = to_kspace(images, (0, 2, 3))
    path = save(tmp_path / "k.npy", volume)
    with pytest.raises(InputError, match="--axes z,coil,y,x"):
        read_kspace(path)
    assert_close(read_kspace(path, axes="z,coil,y,x").values, to_kspace(images))
    assert_close(read_kspace(write_cfl(tmp_path / "k.cfl", volume.transpose(2, 3, 0, 1))).values, to_kspace(images))
    readouts = [
        readout(volume[z, ..., y], counters={"kspace_encode_step_1": y, "kspace_encode_step_2": z})
        for z, y in np.ndindex(8, 16)
    ]
    path = save_ismrmrd(tmp_path / "k.h5", ismrmrd_header((20, 16, 8), (20, 16, 6)), readouts)
    assert_close(read_kspace(path).values, to_kspace(images)[1:7])


@pytest.mark.parametrize("write", [lambda path, **arrays: scipy.io.savemat(path, arrays), save_mat73])
def test_mat_files(tmp_path, write):
    path = tmp_path / "k.mat"
    write(path, k=KSPACE[0].transpose(1, 2, 0), te=np.ones((1, 1)))
    assert_close(read_kspace(path).values, KSPACE[:1])
    write(path, first=KSPACE[0], second=KSPACE[1])
    assert_close(read_kspace(path, variable="second").values, KSPACE[1:2])
    for variable, message in (None, "several arrays.*first, second.*--variable"), ("third", "one of: first, second"):
        with pytest.raises(InputError, match=message):
            read_kspace(path, variable=variable)
    write(path, raw=RADIAL[0].T, k=(SPOKES @ [1j, 1]).T)
    assert_samples(read_kspace(path, trajectory_unit="cycles_per_pixel"), SQUARE[:1])


def test_mat_structs(tmp_path):
    scipy.io.savemat(tmp_path / "k.mat", {"scan": {"data": RADIAL[0], "where": SPOKES, "site": "A"}})
    kspace = read_kspace(tmp_path / "k.mat", trajectory="scan.where", trajectory_unit="cycles_per_pixel")
    assert_samples(kspace, SQUARE[:1])


def test_bart_layouts(tmp_path):
    planes = KSPACE.transpose(2, 3, 0, 1)
    for stored, expected in [
        (planes[None, :, :, 0], KSPACE[:1]),
        (planes, KSPACE),
        (planes.swapaxes(2, 3).reshape(40, 33, 1, 4, *[1] * 9, 3), KSPACE),
    ]:
        write_cfl(tmp_path / "k.cfl", stored)
        assert_close(read_kspace(tmp_path / "k.hdr").values, expected)
    data = write_cfl(tmp_path / "k.cfl", RADIAL[0].T[None])
    write_cfl(tmp_path / "t.cfl", np.pad(32 * SPOKES.T, [(0, 1), (0, 0), (0, 0)]))
    assert_samples(read_kspace(data, trajectory=tmp_path / "t"), SQUARE[:1])
    assert [file.name for file in kspace_files(data, trajectory=tmp_path / "t")] == ["k.cfl", "k.hdr", "t.cfl", "t.hdr"]
    with pytest.raises(InputError, match="--trajectory"):
        read_kspace(data)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(InputError, match="bytes, but the sizes"):
        read_kspace(data)


@given(
    st.permutations(range(4)),
    st.sampled_from([("cycles_per_pixel", 1), ("radians_per_pixel", 2 * np.pi), ("cycles_per_fov", 32)]),
    st.sampled_from([SPOKES, SPOKES.T, SPOKES @ [1j, 1], SPOKES.reshape(-1, 2), SPOKES.reshape(-1, 2).T]),
    st.booleans(),
)
def test_trajectories_in_any_unit_and_layout(tmp_path_factory, order, unit, points, named):
    folder = tmp_path_factory.getbasetemp()
    kspace = read_kspace(
        save(folder / "radial.npy", RADIAL.transpose(order)),
        trajectory=save(folder / "points.npy", points * unit[1]),
        trajectory_unit=unit[0],
        axes=",".join(np.array(["slice", "coil", "spoke", "sample"])[order]) if named else None,
    )
    assert_samples(kspace, SQUARE)


def test_a_trajectory_for_each_slice(tmp_path):
    points = np.array([SPOKES, -SPOKES, SPOKES[..., ::-1]])
    path = save(tmp_path / "k.npy", [direct_sum(*pair) for pair in zip(SQUARE, points, strict=True)])
    options = {"trajectory": save(tmp_path / "t.npy", points), "trajectory_unit": "cycles_per_pixel"}
    assert_samples(read_kspace(path, axes="slice,coil,spoke,sample", matrix="32", **options), SQUARE)
    with pytest.raises(InputError, match="--axes"):
        read_kspace(path, **options)


@pytest.mark.parametrize(
    ("points", "unit", "message"),
    [
        (SPOKES, None, "from -0.5 to .*not stated.*cycles_per_pixel.*radians_per_pixel.*cycles_per_fov"),
        (SPOKES, "metres", "not a known unit"),
        (SPOKES * 32, "cycles_per_pixel", "does not fit cycles_per_pixel"),
        (SPOKES, "radians_per_pixel", "does not fit radians_per_pixel"),
        (SPOKES, "cycles_per_fov", "does not fit cycles_per_fov"),
        (SPOKES[1:], "cycles_per_pixel", r"\(23, 32\), do not fit the data"),
        (np.roll(SPOKES, 16, axis=1), "cycles_per_pixel", "not strongest near k = 0"),
        (SPOKES[..., [0, 1, 1]], "cycles_per_pixel", "3D"),
        (SPOKES * np.nan, "cycles_per_pixel", "finite"),
    ],
)
def test_bad_trajectories_name_the_cause(tmp_path, points, unit, message):
    with pytest.raises(InputError, match=message):
        read_kspace(
            save(tmp_path / "k.npy", RADIAL[0]), trajectory=save(tmp_path / "t.npy", points), trajectory_unit=unit
        )


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (KSPACE * 0, {}, "all zero"),
        (KSPACE * np.nan, {}, "NaN"),
        (IMAGES[0], {}, "full_turn: true"),
        (IMAGES[0], {"axes": "coil,y,x"}, "full_turn: true"),
        (RADIAL[0], {}, "--trajectory"),
        (KSPACE.real, {}, "no complex array"),
        (KSPACE[[0, 0], 0], {}, "--axes"),
        (KSPACE[:, 0] * (np.arange(33) % 2 == 0), {}, "--axes"),
        (KSPACE, {"axes": "coil,y,x"}, "names 3 axes"),
        (KSPACE, {"axes": "a,b,y,x"}, "Name each axis once"),
        (KSPACE, {"trajectory": "absent.npy"}, "neither a file nor a variable"),
        (KSPACE, {"matrix": 10**6}, "whole number from"),
        (np.array([{}]), {}, "cannot be read"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, array, options, message):
    with pytest.raises(InputError, match=f"k.npy.*{message}"):
        read_kspace(save(tmp_path / "k.npy", array), **options)


def test_formats_are_told_apart(tmp_path):
    write_cfl(tmp_path / "bart.cfl", KSPACE)
    write_analyze(tmp_path / "analyze.img", phantom(), (1, 1, 1))
    np.save(tmp_path / "complex.npy", KSPACE)
    np.save(tmp_path / "real.npy", KSPACE.real)
    assert {path.name for path in tmp_path.iterdir() if holds_kspace(path)} == {"bart.cfl", "bart.hdr", "complex.npy"}


def test_fastmri_crop_padding_and_mask(tmp_path):
    path, columns = tmp_path / "k.h5", np.arange(33)
    kspace = read_kspace(write_fastmri(path, KSPACE, crop=(20, 30), lines=(26, 13)))
    assert kspace.crop == (20, 30)
    assert_close(kspace.values, KSPACE * ((columns >= 3) & (columns < 30)))
    kspace = read_kspace(write_fastmri(path, KSPACE[:, 0], crop=(36, 36), mask=columns % 2 == 0))
    assert kspace.crop == (33, 33)
    assert_close(kspace.values, KSPACE[:, :1] * (columns % 2 == 0))


def test_hdf5_reaches_no_other_file_and_believes_no_huge_claim(tmp_path):
    path, other = tmp_path / "k.h5", write_fastmri(tmp_path / "other.h5", KSPACE)
    with h5py.File(path, "w") as file:
        file["kspace"] = h5py.ExternalLink(other, "kspace")
        file.create_dataset("outside", (8, 8), "c8", external=[(other, 0, 512)])
        file.create_dataset("huge", (10**6, 10**6), "c8", chunks=(8, 8))
    for variable, message in {"kspace": "no k-space named", "outside": "does not itself", "huge": "limit"}.items():
        with pytest.raises(InputError, match=message):
            read_kspace(path, variable=variable)
    with h5py.File(other, "r+") as file:
        file["ismrmrd_header"][()] = '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>'
    with pytest.raises(InputError, match="document type"):
        read_kspace(other)


def test_ismrmrd_slices_and_oversampling(tmp_path):
    kspace = read_kspace(write_ismrmrd(tmp_path / "k.mrd", KSPACE[:2], crop=(20, 33)))
    assert kspace.crop == (20, 33)
    assert_close(kspace.values, KSPACE[:2])


def test_ismrmrd_readouts_as_scanners_store_them(tmp_path, caplog):
    """An asymmetric echo, partial Fourier, discards, reversed lines, two averages, and readouts to leave out."""
    junk = np.full((4, 35), 1e6)
    readouts = [readout(junk, flags=[flag]) for flag in (19, 20, 23, 24, 27)] + [
        readout(junk, counters={"contrast": 1})
    ]
    for line, average in np.ndindex(28, 2):
        data = np.hstack([junk[:, :2], KSPACE[0, :, 8:, line + 5] * (0.5 + average), junk[:, :1]])
        counters = {"kspace_encode_step_1": line, "average": average}
        fields = {"center_sample": 14, "discard_pre": 2, "discard_post": 1, "flags": [20, 21]}
        if line % 2:
            data = data[:, ::-1]
            fields |= {"discard_pre": 1, "discard_post": 2, "flags": [ismrmrd.ACQ_IS_REVERSE]}
        readouts.append(readout(data, counters=counters, **fields))
    header = ismrmrd_header((40, 33, 1), (40, 49, 1), lines=(27, 11), recon_fov=(40, 33, 1))
    kspace = read_kspace(save_ismrmrd(tmp_path / "k.h5", header, readouts, group="scan"))
    assert_close(kspace.values, np.pad(KSPACE[:1, :, 8:, 5:], [(0, 0), (0, 0), (8, 0), (5 + 8, 8)]))
    assert kspace.crop == (40, 49)
    assert "2 contrasts" in caplog.text


def test_ismrmrd_radial_with_interleaved_slices(tmp_path):
    def write(points):
        readouts = [
            readout(
                RADIAL[z, :, spoke], points[spoke], counters={"slice": n}, position=(0, 0, z), slice_dir=(0.0, 0.0, 1.0)
            )
            for spoke in range(24)
            for n, z in enumerate([0, 2, 1])
        ]
        header = ismrmrd_header((32, 24, 1), (16, 16, 1), trajectory="radial")
        return save_ismrmrd(tmp_path / "k.h5", header, readouts)

    path = write(np.dstack([SPOKES, np.ones((24, 32))]))
    kspace = read_kspace(path, trajectory_unit="cycles_per_pixel")
    assert_samples(kspace, SQUARE)
    assert kspace.crop == (16, 16)
    with pytest.raises(InputError, match="--trajectory-unit"):
        read_kspace(path)
    path = write([None] * 24)
    given_points = save(tmp_path / "t.npy", SPOKES)
    assert_samples(read_kspace(path, trajectory=given_points, trajectory_unit="cycles_per_pixel"), SQUARE)
    with pytest.raises(InputError, match="stores no trajectory"):
        read_kspace(path)


def test_real_scans(shared_data):
    folder = shared_data / "kspace"
    assert_close(read_kspace(folder / "cartesian_ksp.npy").values, np.load(folder / "cartesian_ksp.npy")[None])
    stored = scipy.io.loadmat(folder / "se_t1_sag_data.mat")["data"]
    assert_close(np.abs(read_kspace(folder / "se_t1_sag_data.mat").values) + 0j, np.abs(stored)[None, None])
    path = folder / "radial_cardiac_25_projections.mat"
    kspace, stored = read_kspace(path, trajectory_unit="cycles_per_pixel"), scipy.io.loadmat(path)
    assert kspace.shape == (256, 256)
    assert_close(kspace.values, stored["rawdata"].reshape(-1, 12).T[None])
    np.testing.assert_allclose(kspace.trajectory @ [1j, 1], 2 * np.pi * stored["k"].ravel(), atol=1e-6)
