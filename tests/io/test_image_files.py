import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import read_image
from nuvit_hf.models.pixel_arrays import channels_first

DEEP = np.random.default_rng(0).integers(0, 65536, (7, 9, 3), np.uint16)
GRAY, PICTURE = DEEP[..., 0], (DEEP >> 8).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "array", "write"),
    [
        ("a.png", GRAY, lambda path, x: Image.fromarray(x).save(path)),
        ("a.PNG", DEEP, lambda path, x: path.write_bytes(imagecodecs.png_encode(x))),
        ("a.tif", DEEP, lambda path, x: tifffile.imwrite(path, x, compression="lzw")),
        ("a.TIFF", GRAY / -7.0, lambda path, x: tifffile.imwrite(path, x, byteorder=">")),
        ("a.tif", PICTURE, lambda path, x: Image.fromarray(x).save(path, compression="tiff_lzw")),
        ("a.pgm", GRAY, lambda path, x: Image.fromarray(x).save(path)),
        ("a.npy", GRAY * 1e-9, np.save),
        ("a.MRC", GRAY.astype("f4") - 5, mrcfile.write),
        ("really_png.jpg", PICTURE, lambda path, x: Image.fromarray(x).save(path, "png")),
    ],
)
def test_values_come_back_as_stored(tmp_path, name, array, write):
    write(tmp_path / name, array)
    read = np.asarray(read_image(tmp_path / name))
    np.testing.assert_array_equal(read, array)
    assert read.dtype.itemsize == array.dtype.itemsize


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(PICTURE).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.rot90(PICTURE, -1))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".npy", ".mrc"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_truncated_file_is_named(tmp_path, suffix, kept):
    path, array = tmp_path / f"cut{suffix}", np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    {".npy": np.save, ".mrc": mrcfile.write}.get(suffix, lambda path, x: Image.fromarray(x).save(path))(path, array)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=path.name):
        read_image(path)


@pytest.mark.parametrize(("name", "write"), [("stack.tif", tifffile.imwrite), ("stack.mrc", mrcfile.write)])
def test_a_stack_is_not_taken_for_its_first_image(tmp_path, name, write):
    write(tmp_path / name, np.zeros((5, 8, 8), np.float32))
    with pytest.raises(InputError, match="holds 5 images"):
        read_image(tmp_path / name)


def test_a_pickle_in_an_npy_file_is_not_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match="objects.npy cannot be read"):
        read_image(tmp_path / "objects.npy")


def shown(path):
    return channels_first(read_image(path), 3).transpose(1, 2, 0).squeeze()


def on_white(rgba):
    image = Image.fromarray(rgba)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def write_ycbcr(path, rgb, **options):
    values = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    tifffile.imwrite(path, values, photometric="ycbcr", subsampling=(1, 1), **options)


RGBA, CMYK = (np.dstack([PICTURE, PICTURE[::-1, :, 0] // divisor]) for divisor in (1, 2))
PALETTE = np.random.default_rng(1).integers(0, 256, (256, 3), np.uint8)
INDICES, FROM_CMYK = PICTURE[..., 0], np.asarray(Image.frombytes("CMYK", (9, 7), CMYK.tobytes()).convert("RGB"))
PREMULTIPLIED = np.dstack([RGBA[..., :3] * (RGBA[..., 3:] / 255), RGBA[..., 3]]).round().astype(np.uint8)


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize(
    ("stored", "tags", "expected"),
    [
        (INDICES, {"photometric": "miniswhite"}, 255 - INDICES),
        (PICTURE.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, PICTURE),
        (PICTURE, {"photometric": "rgb", "compression": "zstd", "tile": (16, 16)}, PICTURE),
        (CMYK, {"photometric": "separated"}, FROM_CMYK),
        (RGBA, {"photometric": "rgb", "extrasamples": ["unassalpha"]}, on_white(RGBA)),
        (PREMULTIPLIED, {"photometric": "rgb", "extrasamples": ["assocalpha"]}, on_white(RGBA)),
        (RGBA, {"photometric": "rgb", "extrasamples": ["unspecified"]}, PICTURE),
        (
            RGBA[..., 2:],
            {"photometric": "minisblack", "extrasamples": ["unassalpha"]},
            on_white(RGBA)[..., 2],
        ),
        (PICTURE.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite"}}, PICTURE),
        (PICTURE.transpose(2, 0, 1)[:2], {"ome": True, "metadata": {"axes": "CYX"}}, PICTURE * [1, 1, 0]),
    ],
)
def test_a_tiff_is_read_as_its_tags_say(tmp_path, depth, stored, tags, expected):
    factor = 1 if depth == 8 else 257
    tifffile.imwrite(tmp_path / "a.tif", stored.astype(f"u{depth // 8}") * factor, **tags)
    found = shown(tmp_path / "a.tif")
    assert found.itemsize == depth // 8
    np.testing.assert_allclose(found / factor, expected, atol=1.6)


@pytest.mark.parametrize(
    ("write", "expected", "tolerance"),
    [
        (lambda path: write_ycbcr(path, PICTURE), PICTURE, 3),
        (lambda path: write_ycbcr(path, PICTURE, compression="lzw"), PICTURE, 3),
        (
            lambda path: tifffile.imwrite(path, np.full((16, 16, 3), PICTURE[0, 0]), compression="jpeg"),
            PICTURE[0, 0],
            3,
        ),
        (lambda path: tifffile.imwrite(path, INDICES, colormap=PALETTE.T.astype("u2") * 257), PALETTE[INDICES], 0),
        (lambda path: tifffile.imwrite(path, INDICES > 99, photometric="miniswhite"), 255 * (INDICES <= 99), 0),
        (lambda path: tifffile.imwrite(path, INDICES / 255, photometric="miniswhite"), 1 - INDICES / 255, 1e-9),
    ],
)
def test_other_colour_encodings_of_tiff(tmp_path, write, expected, tolerance):
    write(tmp_path / "a.tif")
    assert np.abs(shown(tmp_path / "a.tif").astype(float) - expected).max() <= tolerance


@pytest.mark.parametrize(
    ("axes", "shape", "message"), [("ZCYX", (2, 3), "holds 2 images"), ("CYX", (5,), "5 channels")]
)
def test_a_hyperstack_that_is_no_one_picture_is_refused(tmp_path, axes, shape, message):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((*shape, 8, 8), "u2"), imagej=True, metadata={"axes": axes})
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_and_pil_images_are_turned_as_pillow_turns_a_photo(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(INDICES).save(tmp_path / "8.png", exif=exif)
    Image.fromarray(INDICES.astype("u2")).save(tmp_path / "16.png", exif=exif)
    tifffile.imwrite(tmp_path / "a.tif", INDICES.astype("f4"), extratags=[(274, "H", 1, orientation)])
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "8.png")))
    for name in "8.png", "16.png", "a.tif":
        np.testing.assert_array_equal(shown(tmp_path / name), expected)
        np.testing.assert_array_equal(channels_first(Image.open(tmp_path / name), 1)[0], expected)


def test_transparency_is_laid_on_white_in_every_form(tmp_path):
    expected, indexed = on_white(RGBA), Image.fromarray(np.arange(63, dtype="u1").reshape(7, 9))
    indexed.putpalette(PICTURE.tobytes())
    indexed.save(tmp_path / "palette.png", transparency=RGBA[..., 3].tobytes())
    Image.fromarray(RGBA).save(tmp_path / "rgba.png")
    Image.fromarray(RGBA[..., 2:]).save(tmp_path / "la.png")
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(RGBA.astype("u2") * 257))
    Image.fromarray(GRAY).save(tmp_path / "keyed.png", transparency=int(GRAY[0, 0]))
    np.save(tmp_path / "floats.npy", RGBA / 255)
    for name, factor in {"palette.png": 1, "rgba.png": 1, "deep.png": 257, "floats.npy": 1 / 255}.items():
        np.testing.assert_allclose(shown(tmp_path / name) / factor, expected, atol=1)
    np.testing.assert_allclose(shown(tmp_path / "la.png"), expected[..., 2], atol=1)
    np.testing.assert_allclose(channels_first(torch.tensor(RGBA), 3).permute(1, 2, 0), expected, atol=1)
    np.testing.assert_array_equal(shown(tmp_path / "keyed.png"), np.where(GRAY[0, 0] == GRAY, 65535, GRAY))


def test_a_white_drawing_on_nothing_shows_and_a_channel_that_is_no_alpha_is_refused():
    drawing = np.dstack([np.full((7, 9, 3), 255, np.uint8), INDICES])
    np.testing.assert_array_equal(channels_first(drawing, 3)[0], INDICES)
    with pytest.raises(ValueError, match="no alpha channel"):
        channels_first(np.random.default_rng(0).normal(size=(7, 9, 2)), 1)
