import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
from PIL import Image

from nuvit_hf.io.errors import InputError
from nuvit_hf.io.images import read_image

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
