"""`nuvit train --from`: start a classifier from a trained model's weights."""

import hashlib
from pathlib import Path

import torch

from nuvit_hf.io.errors import InputError
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.modeling_nuvit import NUViTForImageClassification
from nuvit_hf.train.recipe import MODEL_SETTINGS, Settings
from nuvit_hf.workflows.inference import class_names, load_any_model


class Pretrained:
    """A model to start from."""

    def __init__(self, name: str | Path) -> None:
        self.name, self.model = name, load_any_model(name)[0].cpu()
        if self.model.config.token_kind == "slices" or self.model.config.map_layout:
            raise InputError(
                f"{name} holds the volumes of one molecule, which do not carry over. Train without --from."
            )

    def settings(self, chosen: Settings) -> Settings:
        """Return its model settings under those `chosen`."""
        config = self.model.config
        settings = {name: getattr(config, name) for name in MODEL_SETTINGS}
        return settings | config.resized(chosen.get("image_size", config.image_size)) | chosen

    def fingerprint(self) -> str:
        """Identify the weights."""
        digest = hashlib.sha256()
        for tensor in self.model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()[:16]

    @torch.no_grad()
    def classifier(self, config: NUViTConfig) -> NUViTForImageClassification:
        """Return a model with this encoder. Its head is new, except for classes that keep their names."""
        model = NUViTForImageClassification(config)
        ours, theirs = model.nuvit.state_dict(), self.model.base_model.state_dict()
        changed = {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in theirs.items()}
        if changed or config.num_attention_heads != self.model.config.num_attention_heads:
            raise InputError(
                f"The recipe changes the architecture, so {self.name}'s weights do not fit. Leave that out."
            )
        model.nuvit.load_state_dict(theirs)
        if isinstance(self.model, NUViTForImageClassification):
            for old, name in enumerate(class_names(self.model.config)):
                if (new := config.label2id.get(name)) is not None:
                    for target, source in zip(
                        model.classifier.parameters(), self.model.classifier.parameters(), strict=True
                    ):
                        target[new] = source[old]
        return model
