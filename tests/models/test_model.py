import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from nuvit_hf import NUViTConfig, NUViTImageProcessor, NUViTModel


def test_the_default_is_the_papers_nuvit_s():
    config = NUViTConfig()
    assert (config.num_hidden_layers, config.num_attention_heads, config.intermediate_size) == (12, 12, 1536)
    inputs = NUViTImageProcessor()(np.zeros((128, 128), np.uint8), return_tensors="pt")
    assert inputs["pixel_values"].shape == (1, 1, 128, 128, 2)
    assert NUViTModel(NUViTConfig(num_hidden_layers=1))(**inputs).last_hidden_state.shape == (1, 129, 384)


@pytest.mark.parametrize("num_channels", [1, 3])
def test_normalised_images_and_processed_spectra_give_the_same_logits(build, token_kind, num_channels, pictures):
    model, processor = build(token_kind=token_kind, num_channels=num_channels)
    processor.image_mean, processor.image_std = [0.4, 0.5, 0.6][:num_channels], [0.3, 0.2, 0.25][:num_channels]
    normalised = (np.stack(pictures) / 255 - processor.image_mean) / processor.image_std
    expected = model(**processor(pictures, return_tensors="pt")).logits
    assert_close(model(torch.tensor(normalised).permute(0, 3, 1, 2)).logits, expected, atol=2e-4, rtol=0)
    assert expected.std(0).min() > 1e-2


@pytest.mark.parametrize("representation", ["amplitude_phase", "log_amplitude_phase", "real_imaginary"])
def test_spectral_tokens_project_the_chosen_representation(build, representation):
    model, _ = build(representation=representation, channel_embedding=False)
    tokenizer, spectra = model.nuvit.embeddings.tokenizer, torch.randn(1, 1, 16, 24, 2)
    patch = torch.view_as_complex(spectra)[0, 0, 8:, :8].flatten()  # the fourth of 2 × 3 patches
    phase = torch.stack([patch.angle().cos(), patch.angle().sin()], 1).flatten()
    first, second = {
        "amplitude_phase": (patch.abs(), phase),
        "log_amplitude_phase": (patch.abs().log(), phase),
        "real_imaginary": (patch.real, patch.imag),
    }[representation]
    tokens, positions = tokenizer.embed(spectra, model.config.grid)
    assert_close(tokens[0, 3], tokenizer.projections[0].weight @ first, atol=1e-4, rtol=0)
    assert_close(tokens[0, 9], tokenizer.projections[1].weight @ second, atol=1e-4, rtol=0)
    assert positions[3].equal(positions[9]) and positions[3, 0] < -0.5 and positions[3, 1] > 0


def test_the_channel_embedding_is_added_to_each_kind_of_token(build):
    model, _ = build(representation="real_imaginary")
    tokenizer = model.nuvit.embeddings.tokenizer
    tokens, _ = tokenizer.embed(torch.zeros(1, 1, 16, 24, 2), model.config.grid)
    assert_close(tokens[0], tokenizer.channel_embedding.weight.repeat_interleave(6, 0))


def test_a_layer_agrees_with_torchs_own(build):
    layer, tokens = build()[0].nuvit.layers[0], torch.randn(2, 5, 16)
    oracle = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    parts = [layer.attention.q_proj, layer.attention.k_proj, layer.attention.v_proj]
    oracle.self_attn.in_proj_weight.data = torch.cat([part.weight for part in parts])
    oracle.self_attn.out_proj, oracle.linear1, oracle.linear2 = layer.attention.o_proj, layer.mlp.fc1, layer.mlp.fc2
    for eager in (False, True):
        assert_close(layer(tokens, eager)[0], oracle(tokens))


def test_hidden_states_attentions_and_tuples(build):
    model, _ = build()
    images = torch.randn(2, 1, 16, 16)
    outputs = model(images, output_hidden_states=True, output_attentions=True)
    assert [state.shape for state in outputs.hidden_states] == [(2, 13, 16)] * 3
    assert [weights.shape for weights in outputs.attentions] == [(2, 2, 13, 13)] * 2
    assert_close(outputs.attentions[1].sum(-1), torch.ones(2, 2, 13))
    assert model.config._attn_implementation == "sdpa"
    assert_close(model(images, return_dict=False, interpolate_pos_encoding=True), (outputs.logits,))
    model.set_attn_implementation("eager")
    assert_close(model(images).logits, outputs.logits)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(build, token_kind, use_reentrant):
    images, labels, gradients, calls = torch.randn(2, 1, 16, 16), torch.tensor([0, 2]), [], []
    for checkpointing in (False, True):
        model = build(token_kind=token_kind)[0].train()
        model.nuvit.layers[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
        if checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        model(images, labels=labels).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert_close(*gradients)
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("num_labels", "labels", "loss"),
    [
        (3, torch.tensor([2, 0]), functional.cross_entropy),
        (3, torch.tensor([[1.0, 0, 1], [0, 0, 1]]), functional.binary_cross_entropy_with_logits),
        (1, torch.tensor([0.5, -2.0]), lambda logits, labels: (logits[:, 0] - labels).square().mean()),
    ],
)
def test_the_loss_follows_the_labels(build, num_labels, labels, loss):
    outputs = build(num_labels=num_labels)[0](torch.randn(2, 1, 16, 16), labels=labels)
    assert_close(outputs.loss, loss(outputs.logits, labels))


def test_another_resolution_of_the_grid(build, pictures):
    model, processor = build()
    finer = processor(pictures, num_shells=32, num_angles=32, return_tensors="pt")
    assert model.nuvit(**finer).last_hidden_state.shape == (3, 33, 16)
    with pytest.raises(ValueError, match="not divisible by patch_size"):
        model(**processor(pictures, num_shells=20, return_tensors="pt"))

    model, processor = build(token_kind="wave_packets", num_angles=32)
    logits = model(**processor(pictures, return_tensors="pt")).logits
    finer = processor(pictures, num_shells=40, num_angles=70, return_tensors="pt")
    assert (model(**finer).logits - logits).abs().max() < 0.25 * logits.std(0).max()


@pytest.mark.parametrize(
    "change", [{"max_frequency": 0.5}, {"full_turn": True}, {"grid_kind": "cartesian"}, {"size": 32}]
)
def test_another_band_or_turn_is_refused(build, pictures, change):
    model, _ = build()
    with pytest.raises(ValueError, match="The processor sampled"):
        model(**NUViTImageProcessor.from_config(model.config, **change)(pictures, return_tensors="pt"))


@pytest.mark.parametrize("token_kind", ["spectral", "wave_packets"])
def test_complex_images_need_the_full_turn(build, token_kind):
    images = torch.randn(2, 1, 16, 16, dtype=torch.complex64)
    model, processor = build(token_kind=token_kind, full_turn=True)
    logits = model(**processor(images, do_normalize=False, return_tensors="pt")).logits
    assert_close(logits, model(images).logits)
    assert not torch.allclose(logits, model(images.conj()).logits, atol=1e-2)
    with pytest.raises(ValueError, match="full_turn=True"):
        build(token_kind=token_kind)[0](images)


def test_a_blank_image_has_finite_gradients(build, token_kind):
    images = torch.zeros(1, 1, 16, 16, requires_grad=True)
    build(token_kind=token_kind, representation="log_amplitude_phase")[0](images).logits.sum().backward()
    assert images.grad.isfinite().all()


def test_bfloat16_stays_close(build, token_kind):
    (model, _), images = build(token_kind=token_kind, initializer_range=0.05), torch.randn(4, 1, 16, 16)
    expected = model(images).logits
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(images).logits.float(), expected, atol=0.02, rtol=0)
    assert_close(model.bfloat16()(images).logits.float(), expected, atol=0.02, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(build, token_kind):
    (model, _), images = build(token_kind=token_kind), torch.randn(4, 1, 16, 16)
    expected = model(images).logits
    assert_close(model.cuda()(images.cuda()).logits.cpu(), expected, atol=1e-2, rtol=0)


def test_no_table_is_left_on_another_device(build, token_kind):
    model = build(token_kind=token_kind)[0].to("meta")
    assert model(torch.empty(2, 1, 16, 16, device="meta")).logits.shape == (2, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_shells": 100}, "num_shells is 100, which is not divisible by patch_size"),
        ({"token_kind": "pixels", "image_size": 100}, "image_size is 100, which is not divisible"),
        ({"max_frequency": 2}, "max_frequency is 2"),
        ({"representation": "polar"}, "representation is 'polar'"),
        ({"image_size": 100_000}, "image_size is 100000"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        NUViTConfig(**settings)


@pytest.mark.parametrize(
    ("name", "value"), [("num_shells", 32), ("representation", "real_imaginary"), ("stem_size", 4), ("num_rings", 2)]
)
def test_a_kind_of_token_lists_just_the_settings_that_change_it(build, token_kind, name, value):
    images = torch.randn(2, 1, 16, 16)
    (plain, _), (changed, _) = build(token_kind=token_kind), build(token_kind=token_kind, **{name: value})
    assert plain(images).logits.equal(changed(images).logits) == (name not in plain.config.tokens.settings)


@pytest.mark.parametrize("name", ["attention_mask", "bool_masked_pos", "rotations"])
def test_an_input_that_would_be_ignored_is_refused(build, token_kind, name):
    with pytest.raises(ValueError, match=f"would ignore {name}"):
        build(token_kind=token_kind)[0](torch.randn(2, 1, 16, 16), **{name: torch.ones(2, 4)})


def test_pixel_tokens_never_drop_an_imaginary_part(build):
    with pytest.raises(ValueError, match="take real images"):
        build(token_kind="pixels")[0](torch.randn(2, 1, 16, 16, dtype=torch.complex64))
