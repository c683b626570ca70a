import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax

from nuvit_hf.workflows import export, predict


def test_following_an_onnx_files_metadata_gives_the_commands_answer_for_a_large_picture(trained, tmp_path):
    export(trained[0], tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 71), np.uint8))
    picture.save(tmp_path / "a.png")
    assert "Pillow's BILINEAR" in metadata["resizing"]
    resized = picture.convert("F").resize(tuple(metadata["size"].values()), Image.Resampling.BILINEAR)
    values = (np.asarray(resized) / 255 - metadata["image_mean"][0]) / metadata["image_std"][0]
    logits = session.run(None, {"pixel_values": values[None, None].astype(np.float32)})[0]
    assert softmax(logits).max() == pytest.approx(predict(trained[0], tmp_path / "a.png")[0]["score"], abs=1e-4)
