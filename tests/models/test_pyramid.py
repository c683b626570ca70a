import pytest
import torch
from torch.testing import assert_close

from nuvit_hf.models.packet_stems import GroupedBatchNorm
from nuvit_hf.models.transform import sample_spectrum

PYRAMID = {"token_kind": "wave_packets", "stem_kind": "pyramid", "num_cell_layers": 1, "norm_group_size": 2}


def test_each_group_is_normalised_by_its_own_statistics():
    values = 3 * torch.randn(5, 4, 3, 3) + torch.arange(5.0)[:, None, None, None]
    groups = [(x - x.mean((0, 2, 3), True)) / x.std((0, 2, 3), False, True) for x in values.split(2)]
    assert_close(GroupedBatchNorm(4, 2)(values), torch.cat(groups), atol=1e-4, rtol=0)
    assert_close(GroupedBatchNorm(4, 2)(values[:1, :, :1, :1]), values[:1, :, :1, :1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"fine_stem_size": 4, "num_fine_layers": 1, "signed_detail": True},
        {"fine_stem_size": 4, "patch_size": 4},
        {"full_turn": True, "num_channels": 3, "signed_detail": True},
    ],
)
def test_a_batch_cut_between_its_groups_gives_what_the_whole_does(build, settings):
    model = build(**PYRAMID | settings)[0].train()
    images = torch.randn(4, model.config.num_channels, 16, 16)
    logits = model(images).logits
    assert_close(torch.cat([model(part).logits for part in images.split(2)]), logits, atol=1e-4, rtol=0)
    logits.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def test_a_pyramid_without_attention_compiles_and_needs_mean_pooling(build):
    model, images = (
        build(**PYRAMID, fine_stem_size=4, num_hidden_layers=0, pooling="mean")[0],
        torch.randn(2, 1, 16, 16),
    )
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager", dynamic=False)
    assert_close(compiled(images).logits, model(images).logits, atol=1e-4, rtol=0)
    with pytest.raises(Exception, match="CLS token sees nothing"):
        build(**PYRAMID, num_hidden_layers=0)


def test_signed_detail_tells_fine_stripes_from_their_negative(build):
    stripes = torch.cos(2.6 * torch.arange(16.0)).expand(1, 1, 16, 16) * torch.hann_window(16)
    for signed_detail in (False, True):
        model = build(**PYRAMID, signed_detail=signed_detail)[0]
        tokenizer, grid = model.nuvit.embeddings.tokenizer, model.config.grid
        first, second = tokenizer.features(sample_spectrum(torch.cat([stripes, -stripes]), grid, "auto"), grid)[0]
        assert ((first - second).abs().max() > 1) == signed_detail
