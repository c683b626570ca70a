"""A NUViT-S training step, processor included, beside transformers' ViT of the same width, depth and token count."""

from collections.abc import Callable

import numpy as np
import torch
from measuring import median_seconds, write_results
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel, ViTConfig, ViTForImageClassification

from nuvit_hf import NUViTConfig, NUViTForImageClassification, NUViTImageProcessor

BATCH = 16


def make_step(model: PreTrainedModel, inputs: Callable[[], dict]) -> Callable[[], None]:
    optimizer, labels = torch.optim.AdamW(model.train().parameters(), fused=True), torch.arange(BATCH) % 10

    def step() -> None:
        model(**inputs(), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_megabytes(model: PreTrainedModel, step: Callable[[], None]) -> float:
    """The weights, AdamW's two moments, and the most that a step allocates at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (np.cumsum(changes).max() + 3 * model.get_memory_footprint()) / 1e6


if __name__ == "__main__":
    config = NUViTConfig(num_labels=10)
    shared = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "num_channels")
    # 128 patches and CLS, as in NUViT-S. The ViT gets ready tensors, with no processor to pay for.
    vit_config = ViTConfig(**{name: getattr(config, name) for name in shared}, image_size=(128, 256), num_labels=10)
    processor = NUViTImageProcessor.from_config(config)
    pictures = list(np.random.default_rng(0).integers(0, 256, (BATCH, 128, 128), np.uint8))
    tensors = {"pixel_values": torch.randn(BATCH, 1, 128, 256)}
    models = {"vit": ViTForImageClassification(vit_config), "nuvit": NUViTForImageClassification(config)}
    steps = {
        "vit": make_step(models["vit"], lambda: tensors),
        "nuvit": make_step(models["nuvit"], lambda: processor(pictures, return_tensors="pt")),
    }
    seconds = median_seconds(steps, rounds=4)
    memory = {name: peak_megabytes(models[name], step) for name, step in steps.items()}
    rows = [
        {
            "model": name,
            "batch": BATCH,
            "seconds": seconds[name],
            "peak_mb": memory[name],
            "time_ratio": seconds[name] / seconds["vit"],
            "memory_ratio": memory[name] / memory["vit"],
        }
        for name in steps
    ]
    write_results("training_step", rows)
