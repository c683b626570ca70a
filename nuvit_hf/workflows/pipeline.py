"""`pipeline("nuvit-classification")`: the stock image-classification pipeline, reading files at their full depth."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageClassification, BatchFeature
from transformers.pipelines import PIPELINE_REGISTRY, ImageClassificationPipeline


class NUViTClassificationPipeline(ImageClassificationPipeline):
    """Takes the paths of images, scans and k-space that `nuvit predict` does, and whatever the processor takes."""

    def preprocess(self, image: Any, timeout: float | None = None) -> BatchFeature:
        from nuvit_hf.io.items import read_item  # this module loads with every pipeline; the decoders need not

        image = read_item(Path(image), self.image_processor.full_turn) if isinstance(image, str | Path) else image
        if self.image_processor.grid != self.model.config.grid:  # another resolution, or a mismatch for it to report
            inputs = self.image_processor(image, return_tensors="pt")
            return BatchFeature({"slice_counts": torch.ones(1, dtype=torch.int64), **inputs})
        # The model transforms a whole batch in a fraction of the time that the processor takes for each image alone.
        slices = self.image_processor.normalize_images(self.image_processor.prepare_slices(image))
        return BatchFeature({"pixel_values": slices, "slice_counts": torch.tensor([len(slices)])})


# `register_pipeline` would also mark the class as custom code, and a saved pipeline would then need trust_remote_code.
PIPELINE_REGISTRY.supported_tasks["nuvit-classification"] = {
    "impl": NUViTClassificationPipeline,
    "pt": (AutoModelForImageClassification,),
    "type": "image",
}
