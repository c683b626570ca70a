from itertools import permutations

import mrcfile
import numpy as np
import pytest

from nuvit_hf.io import InputError
from nuvit_hf.io.maps import read_map, read_mask, write_map


def soft_ball(box, pixel_size, centre=(12.0, -6.0, 3.0)):
    z, y, x = (np.indices((box,) * 3) - box // 2) * pixel_size
    distance = np.sqrt((x - centre[0]) ** 2 + (y - centre[1]) ** 2 + (z - centre[2]) ** 2)
    return 0.5 + 0.5 * np.cos(np.pi * np.clip((distance - 8) / 20, 0, 1))


@pytest.mark.parametrize("axes", ["".join(order) for order in permutations("xyz")])
def test_every_axis_order_gives_z_y_x(tmp_path, axes):
    density = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    with mrcfile.new(tmp_path / "m.mrc", np.einsum(f"zyx->{axes}", density).copy()) as mrc:
        mrc.header.maps, mrc.header.mapr, mrc.header.mapc = ("xyz".index(axis) + 1 for axis in axes)
        mrc.header.mx, mrc.header.my, mrc.header.mz, mrc.header.cella = 4, 3, 2, (6.0, 4.5, 3.0)
    found = read_map(tmp_path / "m.mrc")
    np.testing.assert_array_equal(found.density, density)
    assert found.pixel_size == 1.5


@pytest.mark.parametrize("pixel_size", [2.806, None])
def test_a_written_map_is_valid_and_never_overwritten(tmp_path, pixel_size):
    density, path = soft_ball(8, 5.0), tmp_path / "new" / "m.mrc"
    write_map(path, density, pixel_size)
    assert mrcfile.validate(path)
    with pytest.raises(InputError, match="already exists"):
        write_map(path, density * 0, 1.0)
    np.testing.assert_array_equal(mrcfile.read(path), density.astype(np.float32))
    assert read_map(path).pixel_size == pixel_size


def test_maps_that_cannot_be_used(tmp_path):
    path = tmp_path / "m.mrc"
    with pytest.raises(InputError, match="m.mrc cannot be opened: No such file"):
        read_map(path)
    path.write_text("not a map\n" * 200)
    with pytest.raises(InputError, match="no valid MRC header"):
        read_map(path)
    mrcfile.write(path, np.ones((4, 4, 4), np.float32), overwrite=True, voxel_size=(1, 1, 2))
    with pytest.raises(InputError, match="1 × 1 × 2 Å"):
        read_map(path)
    with mrcfile.open(path, "r+") as mrc:
        mrc.voxel_size, mrc.data[0, 0, 0] = 1, np.nan
    with pytest.raises(InputError, match="holds NaN"):
        read_map(path)


@pytest.mark.parametrize(("box", "pixel_size"), [(48, 2.0), (24, 4.0), (64, 1.5), (35, 2.6), (40, 3.5)])
def test_a_soft_mask_keeps_its_place_and_edge_in_angstrom(tmp_path, box, pixel_size):
    write_map(tmp_path / "m.mrc", soft_ball(48, 2.0), 2.0)
    mask = read_mask(tmp_path / "m.mrc", box, pixel_size)
    assert mask.dtype == np.float32
    np.testing.assert_allclose(mask, soft_ball(box, pixel_size), atol=0.04)


def test_a_thin_part_of_a_mask_survives_shrinking(tmp_path):
    sheet = np.zeros((32, 32, 32))
    sheet[18, 8:24, 8:24] = 1
    write_map(tmp_path / "m.mrc", sheet, 1.0)
    assert read_mask(tmp_path / "m.mrc", 8, 4.0).sum() * 4**3 == pytest.approx(sheet.sum())


@pytest.mark.parametrize(
    ("scale", "header_pixel_size", "pixel_size", "message"),
    [
        (0, 4.0, 6.0, "is an empty mask"),
        (9, 4.0, 6.0, "a mask runs from 0 to 1"),
        (1, 1.0, 6.0, "spans 24 Å .* the data span 96 Å"),
        (1, 4.0, 3.1, "[1-9]% of the mask lies outside"),
        (1, None, 6.0, "its header has no pixel size"),
    ],
)
def test_masks_that_do_not_fit(tmp_path, scale, header_pixel_size, pixel_size, message):
    write_map(tmp_path / "m.mrc", scale * soft_ball(24, 4.0, centre=(20, 0, 0)), header_pixel_size)
    with pytest.raises(InputError, match=f"m.mrc .*{message}"):
        read_mask(tmp_path / "m.mrc", 16, pixel_size)


def test_a_placeholder_pixel_size_does_not_shrink_a_mask(tmp_path):
    mask = np.pad(np.ones((8, 8, 8), np.float32), 4)
    mrcfile.write(tmp_path / "m.mrc", mask, voxel_size=1)
    np.testing.assert_array_equal(read_mask(tmp_path / "m.mrc", 16, 1.4), mask)


def test_a_mask_cut_from_a_larger_box_is_not_moved_to_the_middle(tmp_path):
    with mrcfile.new(tmp_path / "m.mrc", np.ones((10, 10, 10), np.float32)) as mrc:
        mrc.voxel_size, mrc.nstart = 2, (5, 0, 1)
    with pytest.raises(InputError, match="piece of a larger box"):
        read_mask(tmp_path / "m.mrc", 16, 2.0)
