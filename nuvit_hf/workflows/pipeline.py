"""The image-classification pipeline for NUViT's models, which reads files as the commands do."""

import base64
import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_session
from transformers import AutoModelForImageClassification, BatchFeature
from transformers.pipelines import PIPELINE_REGISTRY, ImageClassificationPipeline

_PATTERN_OPTIONS = ("frame", "beam_centre", "mask")
_URL_OR_BASE64 = re.compile(r"(https?://|data:image/).*|[A-Za-z0-9+/\s]{64,}=*\s*", re.DOTALL)


def _is_path(image: Any) -> bool:
    if isinstance(image, str):
        return os.path.exists(image) or not _URL_OR_BASE64.fullmatch(image)  # noqa: PTH110  Path fails on long text
    return isinstance(image, Path)


def _fetched(text: str, timeout: float | None) -> Any:
    """Decode a URL's or a base64 string's image as a file is, where transformers would clip it to 8-bit RGB."""
    from nuvit_hf.io.images import decode_image

    if text.startswith(("http://", "https://")):
        response = get_session().get(text, timeout=timeout, follow_redirects=True)
        return decode_image(response.raise_for_status().content, text)
    return decode_image(base64.b64decode(text.rpartition(",")[2]), "The base64 image")


class NUViTClassificationPipeline(ImageClassificationPipeline):
    """Takes the paths of images, scans and k-space that `nuvit predict` does, and whatever the processor takes.

    A call also takes the options of `read_kspace` or `read_diffraction`. The files of one call are read alike.
    """

    def _sanitize_parameters(self, files: Any = None, **parameters: Any) -> tuple[dict, dict, dict]:
        from nuvit_hf.io.kspace import KSpaceOptions  # this module loads with every pipeline; the decoders need not

        known = [*KSpaceOptions.__annotations__, *_PATTERN_OPTIONS]
        options = {name: parameters.pop(name) for name in known if name in parameters}
        before, during, after = super()._sanitize_parameters(**parameters)
        return before | options | ({} if files is None else {"files": files}), during, after

    def __call__(self, inputs: Any = None, **parameters: Any) -> Any:
        from nuvit_hf.io.items import FileSet, KSpaceOptions

        inputs = parameters.pop("images", inputs)
        given = self._preprocess_params | parameters
        if self.image_processor.diffraction:
            return super().__call__(inputs, **parameters)
        if stray := given.keys() & _PATTERN_OPTIONS:
            raise ValueError(f"{min(stray)} is for a model of diffraction patterns. Leave it out.")
        options: Any = {name: given[name] for name in KSpaceOptions.__annotations__ if name in given}
        files = FileSet(options, self.image_processor.reading or {}, self.image_processor.takes_complex_images)
        if isinstance(inputs, list | tuple | str | Path):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            files.decide([Path(name) for name in listed if _is_path(name)])
        return super().__call__(inputs, files=files, **parameters)

    def preprocess(self, image: Any, timeout: float | None = None, files: Any = None, **options: Any) -> BatchFeature:
        processor = self.image_processor
        if processor.diffraction:
            return self._pattern_inputs(image, timeout, options)
        if _is_path(image):
            from nuvit_hf.io.items import FileSet

            stated: Any = options
            image = (files or FileSet(stated, processor.reading or {}, processor.takes_complex_images)).read(
                Path(image)
            )
        elif isinstance(image, str):
            image = _fetched(image, timeout)
        if (bits := options.get("significant_bits")) is not None:
            processor = processor.with_settings(significant_bits=int(bits))
        if processor.grid != self.model.config.grid:  # another resolution, or a mismatch for it to report
            inputs = processor(image, return_tensors="pt")
            return BatchFeature({"slice_counts": torch.ones(1, dtype=torch.int64), **inputs})
        # The model transforms a whole batch in a fraction of the time that the processor takes for each image alone.
        slices = processor.normalize_images(processor.prepare_slices(image))
        return BatchFeature({"pixel_values": slices, "slice_counts": torch.tensor([len(slices)])})

    def _pattern_inputs(self, image: Any, timeout: float | None, options: Any) -> BatchFeature:
        from nuvit_hf.classify.patterns import Detector, with_stored
        from nuvit_hf.io.diffraction import read_diffraction
        from nuvit_hf.io.kspace.options import refuse_unused

        processor = self.image_processor
        if not _is_path(image):
            refuse_unused("A pattern in memory", options)
            return processor(_fetched(image, timeout) if isinstance(image, str) else image, return_tensors="pt")
        refuse_unused(image, options, {*_PATTERN_OPTIONS, "variable"})
        detector = Detector(**processor.detector or {})
        pattern = with_stored(read_diffraction(image, **options), detector, options)
        return processor.with_settings(detector={"reach": detector.reach})(pattern, return_tensors="pt")


class _PipelineForModel(ImageClassificationPipeline):
    """Gives this package's models the pipeline above, and any other model transformers' own.

    That one clips 16-bit files and drops transparency before a processor sees them, so no processor can make up for it.
    """

    def __new__(cls, **parts: Any) -> Any:
        is_ours = type(parts.get("image_processor")).__module__.startswith("nuvit_hf.")
        return (NUViTClassificationPipeline if is_ours else ImageClassificationPipeline)(**parts)


PIPELINE_REGISTRY.supported_tasks["image-classification"]["impl"] = _PipelineForModel
# `register_pipeline` would also mark the class as custom code, and a saved pipeline would then need trust_remote_code.
PIPELINE_REGISTRY.supported_tasks["nuvit-classification"] = {
    "impl": NUViTClassificationPipeline,
    "pt": (AutoModelForImageClassification,),
    "type": "image",
}
