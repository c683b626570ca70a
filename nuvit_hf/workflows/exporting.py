"""`nuvit export`: an image classifier as one ONNX file, transform included."""

import json
from pathlib import Path

import numpy as np
import torch

from nuvit_hf.classify.inference import class_names
from nuvit_hf.io.errors import InputError, needs_extra
from nuvit_hf.io.files import atomic_path, refuse_existing
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.saved_models import load_model

_TOLERANCE = 0.01  # of the logits' spread
_PROCESSING = (
    "image_mean",
    "image_std",
    "value_scale",
    "significant_bits",
    "bright_level",
    "count_scale",
    "size",
    "tiles",
    "centre_by_shifts",
    "flip_phases",
)
_RESIZING = {
    "bilinear": "Stretch the whole image to size, with no crop or padding, by antialiased bilinear interpolation in "
    "floating point, as Pillow's BILINEAR does in mode F. OpenCV's INTER_LINEAR does not antialias.",
    "fourier": "Stretch the whole image to size by cropping or zero-padding its spectrum about the pixel n // 2, "
    "keeping its mean and only the frequencies below both sizes' Nyquist.",
}


def export(model: str | Path, out: str | Path) -> float:
    """Write a graph from normalised `pixel_values`, `(batch, C, size, size)`, to `logits`.

    Its metadata says, as JSON, how to make those from an image ("value_scale", "significant_bits", "bright_level",
    "count_scale", "size", "resizing", "image_mean" and "image_std"; for particles also "centre_by_shifts" and
    "flip_phases") and any "tiles", and names the "classes" and the "problem_type".
    The file is kept only if onnxruntime agrees with torch on it.

    Returns:
        The largest difference between their logits on random images.
    """
    refuse_existing(Path(out))
    with needs_extra("onnx"):
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter runs on it)
    classifier, processor = load_model(model, NUViTForImageClassification)
    config = classifier.config
    if config.tokens.needs_poses or config.full_turn:
        raise InputError(
            f"{model} takes particles with poses, complex images or patterns, which ONNX export does not cover."
        )
    config.nufft_backend = "auto"
    shape = (config.num_channels, config.image_size, config.image_size)
    example, trial = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0)).split([2, 3])
    program = torch.onnx.export(
        classifier,
        (example,),
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        verbose=False,
    )
    assert program is not None
    metadata = {name: getattr(processor, name) for name in _PROCESSING} | {"resizing": _RESIZING[config.resampling]}
    for name, value in (metadata | {"classes": class_names(config), "problem_type": config.problem_type}).items():
        program.model.metadata_props[name] = json.dumps(value)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with atomic_path(Path(out)) as path:
        program.save(path, external_data=False)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        expected = classifier(trial).logits.detach().numpy()
        difference = float(np.abs(session.run(None, {"pixel_values": trial.numpy()})[0] - expected).max())
        if not difference <= _TOLERANCE * np.ptp(expected) + 1e-5 * np.abs(expected).max():
            raise InputError(
                f"onnxruntime's logits differ from torch's by {difference:.2g}. Upgrade it and onnxscript."
            )
    return difference
