"""`pipeline("nuvit-classification")`: the stock image-classification pipeline, reading files at their full depth."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForImageClassification, BatchFeature
from transformers.pipelines import PIPELINE_REGISTRY, ImageClassificationPipeline


class NUViTClassificationPipeline(ImageClassificationPipeline):
    """Takes paths of PNG, JPEG, TIFF, NPY and MRC files, PIL images, arrays and tensors."""

    def preprocess(self, image: Any, timeout: float | None = None) -> BatchFeature:
        from nuvit_hf.io.images import read_image  # this module loads with every pipeline; the decoders need not

        image = read_image(Path(image)) if isinstance(image, str | Path) else image
        return self.image_processor(image, return_tensors="pt")


PIPELINE_REGISTRY.register_pipeline(
    "nuvit-classification", NUViTClassificationPipeline, pt_model=AutoModelForImageClassification, type="image"
)
# With this attribute, saving the pipeline would mark its model as needing trust_remote_code=True.
del NUViTClassificationPipeline._registered_impl
