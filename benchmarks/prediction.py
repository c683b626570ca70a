"""`nuvit predict` on a big folder, beside the stock pipeline with a ResNet-18, as whole commands on an idle machine.

    python benchmarks/prediction.py [OTHER_CHECKOUT]

The files are 50,000 PNGs of 32 × 32 random pixels. The default model is the one that `nuvit train` makes for such
pictures. The ResNet has random weights, and reads them at that size. The other checkout runs its own default model.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import run_measured, write_results
from PIL import Image

COUNT = 50_000
STOCK_PIPELINE = """
import sys, pathlib
from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification, pipeline
config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
model, processor = ResNetForImageClassification(config).eval(), ConvNextImageProcessor(do_resize=False)
classify = pipeline("image-classification", model, image_processor=processor, batch_size=256, top_k=1)
for answer in classify(str(path) for path in pathlib.Path(sys.argv[1]).iterdir()):
    print(answer)
"""


def nuvit(checkout: Path, folder: Path, run: Path) -> list[object]:
    """Train a checkout's default model briefly, and return the command that predicts with it."""
    command = ["env", "--chdir", checkout, sys.executable, "-m", "nuvit_hf"]
    (recipe := run.with_suffix(".yaml")).write_text("{model: {token_kind: wave_packets}, training: {epochs: 1}}")
    run_measured([*command, "train", folder / "train", "--recipe", recipe, "--out", run])
    return [*command, "predict", run, folder / "files"]


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        folder, files = Path(scratch), Path(scratch, "files")
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (COUNT + 200, 32, 32, 3), np.uint8)):
            (home := files if number < COUNT else folder / "train" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(home / f"{number}.png", compress_level=1)
        commands = {
            "default model": nuvit(Path(__file__).resolve().parents[1], folder, folder / "ours"),
            "nuvit-cifar10": [sys.executable, "-m", "nuvit_hf", "predict", "nuvit-cifar10", files],
            "ResNet-18 pipeline": [sys.executable, "-c", STOCK_PIPELINE, files],
        }
        if sys.argv[1:]:
            commands["other checkout"] = nuvit(Path(sys.argv[1]), folder, folder / "theirs")
        write_results("prediction", [{"method": name, **run_measured(x)} for name, x in commands.items()])
