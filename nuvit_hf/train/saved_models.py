"""Open a saved model, or say why it cannot be opened."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig

from nuvit_hf.io.checkpoints import located
from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.io.files import is_hub_name
from nuvit_hf.io.run_records import read_record
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.devices import Device
from nuvit_hf.models.image_processing_nuvit import NUViTImageProcessor
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification, NUViTModel, NUViTPreTrainedModel
from nuvit_hf.models.modeling_reconstruction import NUViTForReconstruction


def load_config(model: str | Path) -> NUViTConfig:
    """Read the config of a run folder, model folder or Hub repository, refusing anything but a NUViT model."""
    model = located(model)
    folder, record = Path(model), read_record(Path(model))
    if record is not None and "results" not in record:
        raise InputError(f"{model} is a run that has not finished. Repeat its command to resume it.")
    fix = "Give a run folder, a folder from save_pretrained, a Hub name, or a checkpoint such as nuvit-cifar10."
    if not is_hub_name(model) and not (folder / "config.json").is_file():
        raise InputError(f"{model} is not a model: there is no {folder / 'config.json'}. {fix}")
    try:
        settings, _ = PreTrainedConfig.get_config_dict(model)
    except (OSError, ValueError) as error:
        raise InputError(f"{model} cannot be opened as a model ({first_line(error)}). {fix}") from error
    if settings.get("model_type") != NUViTConfig.model_type:
        raise InputError(f"{model} holds a model of type {settings.get('model_type')}, not NUViT. {fix}")
    return NUViTConfig.from_dict(settings)


@contextmanager
def _reading(model: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{model} is incomplete or damaged ({first_line(error)}). Save the model and its processor again."
        ) from error


def load_processor(model: str | Path) -> NUViTImageProcessor:
    """Load the processor of what `load_config` has accepted."""
    with _reading(model):
        return NUViTImageProcessor.from_pretrained(located(model))


def load_model[Model: NUViTPreTrainedModel](
    model: str | Path, kind: type[Model], device: Device = "cpu"
) -> tuple[Model, NUViTImageProcessor]:
    """Load a model of this class in float32 on a device, with its processor."""
    config = load_config(model)
    if config.architectures != [kind.__name__]:
        raise InputError(
            f"{model} holds a {', '.join(config.architectures or ['config alone'])}, but this command needs a "
            f"{kind.__name__}. predict takes runs of nuvit train; volumes, of nuvit reconstruct."
        )
    with _reading(model):
        network, loading = kind.from_pretrained(
            located(model), config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    if loading["missing_keys"]:
        raise InputError(f"{model} lacks the weight {min(loading['missing_keys'])}. Save the model again.")
    return network.to(device), load_processor(model)


def load_any_model(model: str | Path) -> tuple[NUViTPreTrainedModel, NUViTImageProcessor]:
    """Load whichever class of model was saved."""
    saved, kinds = load_config(model).architectures, (NUViTForImageClassification, NUViTForReconstruction)
    return load_model(model, next((kind for kind in kinds if saved == [kind.__name__]), NUViTModel))
