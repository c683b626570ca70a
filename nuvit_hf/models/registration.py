"""Importing this module makes NUViT known to transformers' Auto classes."""

from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForPreTraining,
)

from .configuration_nuvit import NUViTConfig
from .image_processing_nuvit import NUViTImageProcessor
from .modeling_nuvit import NUViTForImageClassification, NUViTModel
from .modeling_reconstruction import NUViTForReconstruction

AutoConfig.register(NUViTConfig.model_type, NUViTConfig)
AutoImageProcessor.register(NUViTConfig, image_processor_classes={"pil": NUViTImageProcessor})
AutoModel.register(NUViTConfig, NUViTModel)
AutoModelForImageClassification.register(NUViTConfig, NUViTForImageClassification)
AutoModelForPreTraining.register(NUViTConfig, NUViTForReconstruction)
