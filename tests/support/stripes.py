"""Class folders of striped images, and a recipe that learns them in a second."""

import numpy as np
from PIL import Image

QUICK = {
    "model": {"image_size": 16, "hidden_size": 24, "stem_size": 8},
    "training": {"epochs": 8, "batch_size": 8, "precision": "float32"},  # the default depends on the machine
}


def stripes(kind, rng, size=(16, 16)):
    """A noisy image within [0, 1] whose stripes run "across" or "down"."""
    phase = np.indices(size)[int(kind == "down")] * 16 / size[int(kind == "down")] + rng.uniform(0, 6)
    return np.clip(0.5 + 0.3 * np.sin(phase) + rng.normal(0, 0.05, size), 0, 1)


def save_png(path, image):
    Image.fromarray((image * 255).astype(np.uint8)).save(path.with_suffix(".png"))


def write_classes(folder, count=12, save=save_png, kinds=("across", "down"), seed=0):
    rng = np.random.default_rng(seed)
    for kind in kinds:
        (folder / kind).mkdir(parents=True)
        for number in range(count):
            save(folder / kind / str(number), stripes(kind, rng))
    return folder
