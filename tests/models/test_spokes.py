import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from scipy import ndimage
from torch.testing import assert_close
from transformers import AutoModelForImageClassification, pipeline

from nuvit_hf import NUViTConfig, NUViTModel
from nuvit_hf.models.polar import resampled, turned
from nuvit_hf.models.transform import mirrored, sample_spectrum
from nuvit_hf.workflows import export

SIZE = 32
SPOKES = {"token_kind": "spokes", "image_size": SIZE, "num_shells": 24, "num_angles": 64, "num_spokes": 16}
STEMS = [{"spoke_stem": "peaks"}, {"spoke_stem": "object", "find_centre": True}, {"num_spokes": 32}]


def blobs(seed, degrees=0, shift=(0, 0), size=SIZE, channels=1, reach=8):
    """Gaussian spots whose places are turned exactly about the middle of the image, so that nothing is interpolated."""
    rng = np.random.default_rng(seed)
    places = (
        reach * rng.random((channels, 7)) * np.exp(2j * np.pi * rng.random((channels, 7)) + 1j * np.radians(degrees))
    )
    y, x = np.indices((size, size)) - (size - 1) / 2
    distances = np.abs((x - shift[1] + 1j * (y - shift[0]))[..., None, None] - places)
    return torch.tensor((rng.uniform(2, 5, 7) * np.exp(-(distances**2) / 4)).sum(-1)).permute(2, 0, 1).float()[None]


@pytest.mark.parametrize("stem", STEMS)
@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize(("channels", "is_complex", "size"), [(1, False, 32), (3, False, 31), (1, True, 32)])
def test_quarter_turns_change_nothing_and_a_mirror_does(build, stem, pooling, channels, is_complex, size):
    settings = {"pooling": pooling, "num_channels": channels, "full_turn": is_complex, "image_size": size}
    model, processor = build(**SPOKES | stem | settings)
    images = torch.randn(3, channels, size, size, dtype=torch.complex64 if is_complex else torch.float32)
    logits = model(images).logits
    for quarters in (1, 2, 3):
        assert_close(model(images.rot90(quarters, (2, 3))).logits, logits, atol=1e-4, rtol=0)
    inputs = processor(images.rot90(1, (2, 3)), do_normalize=False, return_tensors="pt")
    assert_close(model(**inputs).logits, logits, atol=1e-4, rtol=0)
    assert (model(images.flip(-1)).logits - logits).abs().max() > 2e-3


@pytest.mark.parametrize("stem", STEMS)
def test_a_tokens_angle_rolls_the_tokens_and_other_angles_change_little(build, stem):
    model = build(**SPOKES | stem | {"pooling": "mean"})[0].nuvit
    step = (180 if stem.get("spoke_stem") == "peaks" else 360) / model.config.num_spokes
    plain, rolled, between, other = (model(blobs(*x)) for x in [(0,), (0, step), (0, 3.5 * step), (1,)])
    assert_close(rolled.last_hidden_state, plain.last_hidden_state.roll(1, 1), atol=5e-3, rtol=0)
    assert (plain.last_hidden_state - plain.last_hidden_state.roll(1, 1)).abs().max() > 0.1
    assert (between.pooler_output - plain.pooler_output).norm() < (other.pooler_output - plain.pooler_output).norm() / 4


@pytest.mark.parametrize("is_complex", [False, True])
def test_mirror_invariance_is_a_setting_that_holds_in_training_too(build, is_complex):
    model, processor = build(**SPOKES, mirror_invariant=True, full_turn=is_complex)
    images = torch.randn(4, 1, SIZE, SIZE, dtype=torch.complex64 if is_complex else torch.float32)
    for mode in (model.eval, model.train):
        inputs = processor(images.mT, do_normalize=False, return_tensors="pt")
        assert_close(mode().nuvit(**inputs).pooler_output, model.nuvit(images).pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["spokes", "spectral"])
@pytest.mark.parametrize("is_complex", [False, True])
def test_a_mirrored_spectrum_is_that_of_the_mirrored_image(kind, is_complex):
    grid = NUViTConfig(**SPOKES | {"token_kind": kind, "patch_size": 8}, full_turn=is_complex).grid
    images = torch.randn(2, 1, SIZE, SIZE, dtype=torch.complex64 if is_complex else torch.float32)
    expected = sample_spectrum(images.flip(-1), grid, "auto")
    assert_close(mirrored(sample_spectrum(images, grid, "auto"), grid), expected, atol=1e-3, rtol=0)


def test_the_spectrum_is_a_direct_sum_about_the_middle_and_rolls_as_the_image_turns():
    grid, images = NUViTConfig(**SPOKES).grid, torch.cat([blobs(0, reach=5), blobs(1, reach=5)])
    offsets = np.stack(np.indices((SIZE, SIZE)), -1) - (SIZE - 1) / 2
    expected = np.einsum("bcyx,sayx->bcsa", images, np.exp(-1j * np.einsum("sak,yxk->sayx", grid.points(), offsets)))
    spectra = sample_spectrum(images, grid, "auto")
    np.testing.assert_allclose(torch.view_as_complex(spectra), expected / SIZE, atol=1e-3)
    both = torch.cat([blobs(0, 5 * 180 / 64, reach=5), blobs(1, 100 * 180 / 64, reach=5)])
    assert_close(turned(spectra, grid, torch.tensor([5, 100])), sample_spectrum(both, grid, "auto"), atol=5e-3, rtol=0)


@pytest.mark.parametrize("full_turn", [False, True])
@pytest.mark.parametrize("resolution", [(18, 48), (40, 90)])
def test_another_grid_is_interpolated_to_the_models_own(build, full_turn, resolution):
    model, processor = build(**SPOKES, full_turn=full_turn)
    own, image = model.config.grid, blobs(0) + 1j * blobs(1) if full_turn else blobs(0)
    other = own._replace(num_shells=resolution[0], num_angles=resolution[1])
    expected = sample_spectrum(image, own, "auto")
    assert (resampled(sample_spectrum(image, other, "auto"), other, own) - expected).norm() < 0.01 * expected.norm()
    inputs = processor(
        image, num_shells=resolution[0], num_angles=resolution[1], do_normalize=False, return_tensors="pt"
    )
    assert_close(model(**inputs).logits, model(image).logits, atol=0.02, rtol=0)


def test_the_centre_is_found_where_the_object_is(build):
    model = build(**SPOKES, spoke_stem="object", find_centre=True)[0]
    centring, grid = model.nuvit.embeddings.tokenizer.object.centring, model.config.grid
    image = 3 * blobs(0, shift=(2.5, -1.5), reach=1)
    expected = np.array(ndimage.center_of_mass(image[0, 0].numpy())) - (SIZE - 1) / 2
    spectra = sample_spectrum(image, grid, "auto")
    np.testing.assert_allclose(centring.centres(spectra, grid)[0].detach(), expected, atol=0.6)
    assert centring.centres(centring(spectra, grid), grid).norm() < 0.6


def test_the_default_config_takes_spokes_and_settings_that_break_the_ring_are_refused(build):
    model = NUViTModel(NUViTConfig(token_kind="spokes", num_hidden_layers=1))
    assert model(torch.randn(1, 1, 128, 128)).last_hidden_state.shape == (1, 33, 384)
    for settings, message in [
        ({"num_spokes": 6}, "multiple of 4"),
        ({"num_angles": 50}, "multiple of num_spokes"),
        ({"grid_kind": "cartesian"}, "polar"),
        ({"num_harmonics": 100}, "at most 64"),
        ({"hidden_size": 18}, "even width"),
    ]:
        with pytest.raises(Exception, match=message):
            build(**SPOKES | settings)
    with pytest.raises(ValueError, match="from_config"):
        build(**SPOKES)[0](**build(**SPOKES | {"token_kind": "spectral"})[1](np.zeros((8, 8)), return_tensors="pt"))


def test_lora_keeps_the_invariance_and_leaves_batch_norm_alone(build, tmp_path):
    model, images = build(**SPOKES)[0], 3 * torch.randn(4, 1, SIZE, SIZE)
    model.save_pretrained(tmp_path / "model")
    before = model(images).logits
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["classifier"]))
    tuned.train()(images, labels=torch.tensor([0, 1, 2, 0])).loss.backward()
    torch.optim.SGD(tuned.parameters(), 0.5).step()
    tuned.eval().save_pretrained(tmp_path / "lora")
    base = AutoModelForImageClassification.from_pretrained(tmp_path / "model")
    logits = PeftModel.from_pretrained(base, tmp_path / "lora")(images.rot90(1, (2, 3))).logits
    assert_close(logits, tuned(images).logits, atol=1e-4, rtol=0)
    assert (logits - before).abs().max() > 0.01


def test_onnx_and_the_pipeline_give_a_turned_picture_the_same_answer(build, tmp_path):
    import onnxruntime

    model, processor = build(**SPOKES, find_centre=True, num_channels=3, num_hidden_layers=1)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    picture = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE, 3), np.uint8)
    image = torch.tensor(picture / 127.5 - 1).permute(2, 0, 1)[None].float()
    expected = model(image).logits.detach()
    export(tmp_path / "model", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = session.run(None, {"pixel_values": image.rot90(1, (2, 3)).contiguous().numpy()})[0]
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    answers = pipeline("image-classification", str(tmp_path / "model"))(Image.fromarray(np.rot90(picture)))
    assert math.isclose(answers[0]["score"], expected.softmax(1).max(), abs_tol=1e-4)
