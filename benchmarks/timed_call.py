"""Run a `nuvit` command, or one of the calls below, and write the seconds spent in the call to `call_seconds`."""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import nuvit_hf
from nuvit_hf import workflows


def timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    start = time.perf_counter()
    result = call(*arguments, **options)
    result = list(result) if isinstance(result, Iterator) else result
    Path("call_seconds").write_text(str(time.perf_counter() - start))
    return result


def pipeline(model: str, folder: str) -> None:
    import transformers

    timed(
        transformers.pipeline("image-classification", model),
        [str(path) for path in Path(folder).rglob("*.png")],
        batch_size=64,
    )


def processor_and_model(model: str, folder: str) -> None:
    import torch
    from PIL import Image

    processor = nuvit_hf.NUViTImageProcessor.from_pretrained(model)
    network = nuvit_hf.NUViTForImageClassification.from_pretrained(model)
    images = [Image.open(path).copy() for path in Path(folder).rglob("*.png")]
    batches = [images[start : start + 64] for start in range(0, len(images), 64)]
    with torch.inference_mode():
        timed(lambda: [network(**processor(batch, return_tensors="pt")) for batch in batches])


def nufft(_: str, folder: str) -> None:
    import torch

    images = torch.randn(len(list(Path(folder).rglob("*.png"))), 40, 40)
    timed(nuvit_hf.NUFFT(nuvit_hf.polar_grid(40, 40), (40, 40)), images)


def read_particles(path: str) -> None:
    timed(nuvit_hf.io.read_particles, path)


def stock_vit() -> None:
    """The floor of any command that runs a model."""
    import transformers

    timed(transformers.ViTForImageClassification, transformers.ViTConfig(hidden_size=48, num_hidden_layers=1))


CALLS = {call.__name__: call for call in (stock_vit, pipeline, processor_and_model, nufft, read_particles)}

if __name__ == "__main__":
    from nuvit_hf.cli.main import main

    if sys.argv[1] in CALLS:
        CALLS[sys.argv[1]](*sys.argv[2:])
    else:
        load = workflows.__getattr__
        workflows.__getattr__ = lambda name: partial(timed, load(name))
        main()
