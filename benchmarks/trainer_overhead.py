"""`Trainer` with NUViT's data path beside a bare torch loop on tensors in memory, for the default CIFAR-10 model.

The bare loop has the same model, optimiser and loss, and neither shuffles nor augments. `Trainer`'s time includes its
start-up and its ten checkpoints and validation passes, over a run about a twentieth as long as the default.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measuring import median_seconds, write_results

from nuvit_hf import NUViTForImageClassification
from nuvit_hf.classify.fitting import classification_task
from nuvit_hf.classify.recipe import ClassificationRecipe, image_defaults
from nuvit_hf.cli.main import keep_freed_memory
from nuvit_hf.train.batches import BatchedArrays
from nuvit_hf.train.examples import Survey
from nuvit_hf.train.loop import fit
from nuvit_hf.train.optimizers import make_optimizer
from nuvit_hf.train.recipe import read_recipe
from nuvit_hf.train.stages import sweep

CPU = torch.device("cpu")
COUNT, VALIDATION_COUNT = 25_600, 128

defaults = image_defaults(Survey("images", 32, 3, "8_bit", False), 47_500, CPU, {})
recipe = read_recipe({"training": {"epochs": 1}}, ClassificationRecipe).over(defaults)
rng = np.random.default_rng(0)
arrays = {"pixel_values": rng.standard_normal((COUNT, 3, 32, 32), np.float32), "labels": rng.integers(10, size=COUNT)}


def new_model() -> NUViTForImageClassification:
    return NUViTForImageClassification(recipe.config(None, num_labels=10)).train()


def bare_loop() -> None:
    model, schedule = new_model(), recipe.training
    optimizer = make_optimizer(model, schedule)
    batches = (torch.from_numpy(array).split(schedule.batch_size) for array in arrays.values())
    for images, labels in zip(*batches, strict=True):
        with torch.autocast("cpu", enabled=schedule.precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(model(images).logits, labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def trainer() -> None:
    with TemporaryDirectory() as folder:
        validation = BatchedArrays({name: array[:VALIDATION_COUNT] for name, array in arrays.items()})
        task = classification_task(recipe, arrays["labels"], (), 0.0, CPU)
        fit(new_model(), task, BatchedArrays(on_disk), validation, recipe, Path(folder))


if __name__ == "__main__":
    keep_freed_memory()
    with TemporaryDirectory() as scratch:
        on_disk = sweep(lambda _: [arrays], np.arange(COUNT), COUNT, "Writing", Path(scratch))
        seconds = median_seconds({"trainer": trainer, "bare_loop": bare_loop}, rounds=2)
    rows = [
        {"loop": name, "images_per_second": COUNT / value, "share_of_bare_loop": seconds["bare_loop"] / value}
        for name, value in seconds.items()
    ]
    write_results("trainer_overhead", rows)
