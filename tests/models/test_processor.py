import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from transformers.image_utils import ChannelDimension

from nuvit_hf import NUViTImageProcessor


def pixels(image, size=6, **settings):
    processor = NUViTImageProcessor(size=size, token_kind="pixels", do_normalize=False, **settings)
    return processor(image, return_tensors="pt")["pixel_values"]


def test_a_cartesian_grid_of_the_images_size_is_its_fft():
    image = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)
    processor = NUViTImageProcessor(size=12, grid_kind="cartesian", num_shells=12, num_angles=12, image_std=0.2)
    values = processor(image, return_tensors="np")["pixel_values"][0, 0] @ [1, 1j]
    expected = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift((image / 255 - 0.5) / 0.2), norm="ortho"))
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_gray_conversion_and_resizing_agree_with_pillow(pictures):
    expected = Image.fromarray(pictures[0]).convert("L").resize((8, 8), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels(pictures[0], size=8)[0, 0] * 255, expected, atol=1.5)


def test_every_way_to_hold_a_picture_gives_the_same_values(pictures):
    array = pictures[0]
    image, tensor = Image.fromarray(array), torch.tensor(array).permute(2, 0, 1)
    alike = [
        image,
        image.convert("RGBA"),
        image.convert("CMYK"),
        np.asarray(image.convert("RGBA")),
        tensor,
        tensor[None],
    ]
    alike += [array.transpose(2, 0, 1), array[None], array / 255, array.astype(">u2") * 257]
    for value_scale, more in [("by_type", []), ("8_bit", [array.astype("f4"), array.astype(int)])]:
        for other in alike + more:
            assert_close(pixels(other, num_channels=3, value_scale=value_scale), pixels(array, num_channels=3))


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_measurements_keep_their_range(dtype):
    array = (np.arange(36).reshape(6, 6) * 1500 + 1).astype(dtype)
    for image in (array, Image.fromarray(array)):
        np.testing.assert_array_equal(pixels(image, value_scale="as_stored")[0, 0], array)


@pytest.mark.parametrize(
    ("image", "settings", "message"),
    [
        (np.full((6, 6), np.nan), {}, "NaN"),
        (np.zeros((5, 6, 6)), {}, "not one image"),
        (np.zeros((6, 6), np.uint8), {"value_scale": "as_stored"}, "clips files to 8 bits"),
        (np.full((6, 6), 4000.0), {"value_scale": "8_bit"}, "takes 8-bit pictures"),
        (np.zeros((6, 6, 3)), {"num_channels": 2}, "has 3 channels"),
    ],
)
def test_images_that_would_be_misread_are_refused(image, settings, message):
    with pytest.raises(ValueError, match=message):
        pixels(image, **settings)


def test_a_dark_16_bit_image_is_not_taken_for_an_8_bit_one():
    dark = np.full((6, 6), 200, np.uint16)
    assert pixels(dark, value_scale="8_bit", significant_bits=16).max() == pytest.approx(200 / 65535)
    with pytest.raises(ValueError, match="uses only 8 bits.*--significant-bits"):
        pixels(dark, value_scale="8_bit")


def test_a_call_changes_neither_the_image_nor_the_processor():
    image, processor = np.full((8, 8), 200, np.float32), NUViTImageProcessor(size=8, value_scale="8_bit")
    processor(image, num_shells=4)
    assert (image == 200).all() and processor.num_shells == 128
    with pytest.raises(ValueError, match="max_frequency cannot be set"):
        processor(image, max_frequency=0.5)


def test_a_call_takes_the_arguments_that_other_processors_do(build, token_kind, pictures):
    model, processor = build(token_kind=token_kind, num_channels=3, spoke_stem="peaks")
    squares = [picture[:, :20] for picture in pictures]
    model.config.update(model.config.resized(20))
    expected = processor.for_config(model.config)(squares, return_tensors="pt")
    for size in (20, {"height": 20, "width": 20}, (20, 20)):
        assert_close(dict(processor(squares, size=size, device="cpu", return_tensors="pt")), dict(expected))
    kept = processor(squares, size=24, do_resize=False, return_tensors="pt")
    assert kept.get("grid", torch.tensor([[20]]))[0, -1] == 20


def test_without_resizing_an_image_keeps_its_pixels_or_is_refused(pictures):
    processor = NUViTImageProcessor(8, num_channels=3, token_kind="pixels", do_normalize=False)
    kept = processor(pictures[0][:, :20], do_resize=False, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(kept[0].transpose(1, 2, 0) * 255, pictures[0][:, :20], atol=1e-4)
    for images, message in [(pictures[0], "must be square"), ([np.ones((4, 4)), np.ones((6, 6))], "must be equal")]:
        with pytest.raises(ValueError, match=message):
            processor(images, do_resize=False)


@pytest.mark.parametrize("hold", [np.asarray, torch.tensor])
def test_the_stated_layout_settles_an_ambiguous_shape(hold):
    values = np.random.default_rng(0).random((3, 3, 3), np.float32)
    processor = NUViTImageProcessor(3, num_channels=3, token_kind="pixels", do_normalize=False)
    for layout, expected in [(ChannelDimension.FIRST, values), ("channels_last", values.transpose(2, 0, 1))]:
        found = processor(hold(values), input_data_format=layout, return_tensors="np")["pixel_values"]
        np.testing.assert_array_equal(found[0], expected)
