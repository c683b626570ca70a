"""`nuvit predict` on a big folder, beside the stock pipeline with a ResNet-18, as whole commands on an idle machine.

    python benchmarks/prediction.py [OTHER_CHECKOUT]

The files are 10,000 PNGs of 32 × 32 random pixels. The ResNet has random weights and reads them at that size. The other
checkout's code, if one is given, runs the same checkpoint.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from measuring import run_measured, write_results
from PIL import Image

import nuvit_hf

COUNT = 10_000
STOCK_PIPELINE = """
import sys, pathlib
from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification, pipeline
config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
model, processor = ResNetForImageClassification(config).eval(), ConvNextImageProcessor(do_resize=False)
classify = pipeline("image-classification", model, image_processor=processor, batch_size=256, top_k=1)
for answer in classify(str(path) for path in pathlib.Path(sys.argv[1]).iterdir()):
    print(answer)
"""

if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (COUNT, 32, 32, 3), np.uint8)):
            Image.fromarray(pixels).save(Path(folder, f"{number}.png"), compress_level=1)
        ours = [sys.executable, "-m", "nuvit_hf", "predict", nuvit_hf.checkpoint("nuvit-cifar10"), folder]
        commands = {"nuvit predict": ours, "ResNet-18 pipeline": [sys.executable, "-c", STOCK_PIPELINE, folder]}
        if sys.argv[1:]:
            commands["other checkout"] = ["env", "--chdir", sys.argv[1], *ours]
        write_results("prediction", [{"method": name, **run_measured(x)} for name, x in commands.items()])
