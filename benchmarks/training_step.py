"""A NUViT-S training step, processor included, beside transformers' ViT of the same width, depth and token count."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from measuring import median_seconds, write_results
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedModel, ViTConfig, ViTForImageClassification

from nuvit_hf import NUViTConfig, NUViTForImageClassification, NUViTImageProcessor

BATCH = 16


def make_steps(
    batch: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[dict[str, PreTrainedModel], dict[str, Callable[[], None]]]:
    """Return the two models, and for each a function that takes one step."""
    config, labels = NUViTConfig(num_labels=10), torch.arange(batch, device=device) % 10
    shared = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "num_channels")
    # 128 patches and CLS, as in NUViT-S. The ViT gets ready tensors, with no processor to pay for.
    vit_config = ViTConfig(**{name: getattr(config, name) for name in shared}, image_size=(128, 256), num_labels=10)
    processor = NUViTImageProcessor.from_config(config)
    pictures = list(np.random.default_rng(0).integers(0, 256, (batch, 128, 128), np.uint8))
    tensors = {"pixel_values": torch.randn(batch, 1, 128, 256, device=device)}
    models = {"vit": ViTForImageClassification(vit_config), "nuvit": NUViTForImageClassification(config)}
    inputs = {"vit": lambda: tensors, "nuvit": lambda: processor(pictures, return_tensors="pt", device=device)}
    optimizers = {name: torch.optim.AdamW(x.to(device).train().parameters(), fused=True) for name, x in models.items()}

    def step(name: str) -> None:
        batch = inputs[name]()
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = models[name](**batch, labels=labels).loss
        loss.backward()
        optimizers[name].step()
        optimizers[name].zero_grad()

    return models, {name: partial(step, name) for name in models}


def peak_megabytes(model: PreTrainedModel, step: Callable[[], None]) -> float:
    """The weights, AdamW's two moments, and the most that a step allocates at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return (np.cumsum(changes).max() + 3 * model.get_memory_footprint()) / 1e6


if __name__ == "__main__":
    models, steps = make_steps(BATCH, torch.device("cpu"))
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
