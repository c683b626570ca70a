"""NUViT: a vision transformer for data that lives in Fourier space.

Importing this package registers its models with transformers' Auto classes, and its pipeline. Each is registered
when transformers itself is first imported, so that commands and readers that need no model start at once.
"""

import pkgutil
import sys
from importlib import import_module
from types import ModuleType

import lazy_loader
import wrapt

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "io.checkpoints": ["checkpoint"],
        "models.configuration_nuvit": ["NUViTConfig"],
        "models.grids": ["polar_grid"],
        "models.image_processing_nuvit": ["NUViTImageProcessor"],
        "models.modeling_nuvit": ["NUViTForImageClassification", "NUViTModel"],
        "models.modeling_reconstruction": ["NUViTForReconstruction"],
        "models.mri_data": ["KSpace", "Scan"],
        "models.nufft": ["NUFFT"],
        "models.pattern_data": ["Diffraction"],
    },
)

_MODELS = [module.name for module in pkgutil.iter_modules([f"{__path__[0]}/models"], "nuvit_hf.models.")]
_imported: set[str] = set()


def _register_when_ready(module: ModuleType) -> None:
    """Registration imports every model, so it waits while one of their modules is half imported."""
    _imported.add(module.__name__)
    if "transformers" in _imported and _imported >= sys.modules.keys() & _MODELS:
        import_module("nuvit_hf.models.registration")


for _name in (*_MODELS, "transformers"):
    wrapt.register_post_import_hook(_register_when_ready, _name)
wrapt.register_post_import_hook(lambda _: import_module("nuvit_hf.workflows.pipeline"), "transformers.pipelines")
