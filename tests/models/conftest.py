import numpy as np
import pytest
import torch

from nuvit_hf import NUViTConfig, NUViTForImageClassification, NUViTImageProcessor

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "image_size": 16,
    "num_shells": 16,
    "num_angles": 24,
    "patch_size": 8,
    "stem_size": 8,
    "num_spokes": 8,
    "num_labels": 3,
    "initializer_range": 0.2,
}


@pytest.fixture
def build():
    """Make a tiny classifier, in evaluation mode, and its processor."""

    def make(**settings):
        torch.manual_seed(0)
        config = NUViTConfig(**TINY | settings)
        return NUViTForImageClassification(config).eval(), NUViTImageProcessor.from_config(config)

    return make


@pytest.fixture(params=["spectral", "wave_packets", "spokes", "pixels"])
def token_kind(request):
    return request.param


@pytest.fixture
def pictures():
    """Three 8-bit colour images, 20 high and 28 wide."""
    return list(np.random.default_rng(0).integers(0, 256, (3, 20, 28, 3), np.uint8))
