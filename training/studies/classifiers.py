"""One run of a classification study."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from study import Encoder, Row
from transformers import ResNetConfig, ResNetForImageClassification, set_seed
from transformers.models.resnet.modeling_resnet import ResNetConvLayer

from nuvit_hf.classify.augmentation import Augmentation
from nuvit_hf.classify.columns import ColumnChoice
from nuvit_hf.classify.fitting import ClassifierFitting, classifier_config, resolve_recipe
from nuvit_hf.classify.inference import compute_logits
from nuvit_hf.classify.loading import load_splits
from nuvit_hf.classify.recipe import ClassificationRecipe
from nuvit_hf.cryoem.ceiling import ceiling_scores
from nuvit_hf.metrics.classification import score_logits
from nuvit_hf.models.configuration_nuvit import NUViTConfig
from nuvit_hf.models.devices import full_precision
from nuvit_hf.models.modeling_nuvit import NUViTModel
from nuvit_hf.models.transform import sample_spectrum
from nuvit_hf.train.batches import Batch
from nuvit_hf.train.defaults import image_model, image_row
from nuvit_hf.train.recipe import Schedule
from nuvit_hf.train.rows import Rows, sample_rows
from nuvit_hf.train.splits import Splits, training_splits

_WATCHED, _SCORED_OF_TRAIN, _BATCH = 16, 4000, 128
CPU = torch.device("cpu")
_OTHER_GRIDS = {"coarser": 0.75, "finer": 1.5}


class SmallResNet(ResNetForImageClassification):
    """transformers' ResNet, with one block a stage and a stem that halves the side, where ImageNet's quarters it.

    It averages over a mirror image if a NUViT with the config `like` does, and can have NUViT's search for the centre.
    """

    def __init__(self, widths: list[int], like: NUViTConfig, find_centre: bool) -> None:
        settings = {"embedding_size": widths[0], "hidden_sizes": widths, "depths": [1] * len(widths)}
        super().__init__(ResNetConfig(num_channels=1, layer_type="basic", num_labels=like.num_labels, **settings))
        self.resnet.embedder = ResNetConvLayer(1, widths[0], stride=2)
        self.averages_mirror, self.centring = like.averages_mirror, None
        if find_centre:
            chosen = {
                "token_kind": "spokes",
                "spoke_stem": "object",
                "find_centre": True,
                "image_size": like.image_size,
            }
            spokes = NUViTModel(NUViTConfig(**image_model(image_row(like.image_size, CPU), chosen)))
            self.centring, self.grid = spokes.embeddings.tokenizer.object.centring, spokes.config.grid

    def _centred(self, images: torch.Tensor) -> torch.Tensor:
        with full_precision(images):
            y, x = self.centring.centres(sample_spectrum(images, self.grid, "auto"), self.grid).T[..., None, None, None]
            k = 2 * torch.pi * torch.fft.fftfreq(size := images.shape[-1])
            along_y, along_x = (torch.complex(z.cos(), z.sin()) for z in (y * k[:, None], x * k[: size // 2 + 1].abs()))
            return torch.fft.irfft2(torch.fft.rfft2(images) * along_y * along_x)

    def _classify(self, images: torch.Tensor) -> Any:
        images = self._centred(images) if self.centring else images
        # These strides mark one channel as channels-last, which convolves fastest.
        return super().forward(images[:, 0, :, :, None].permute(0, 3, 1, 2))

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> Any:
        outputs = self._classify(pixel_values)
        if self.averages_mirror and not self.training:
            outputs.logits = (outputs.logits + self._classify(pixel_values.flip(-1)).logits) / 2
        return outputs


def _splits(data: Path, diffraction: bool = False) -> Splits:
    if (data / "test" / "truth").is_dir():
        splits = {name: load_splits(data / name, ColumnChoice())["train"] for name in ("train", "test")}
        splits["test"] = replace(splits["test"], groups=None)  # each project numbers its particles from 0
    else:
        has_pictures = (data / "pictures").is_dir() and not diffraction
        splits = load_splits(data / "pictures" if has_pictures else data, ColumnChoice(), diffraction=diffraction)
    return training_splits(splits, str(data), None, seed=0)


def ceiling(data: Path) -> Row:
    """Score a matched filter that is given the true volumes."""
    scores = ceiling_scores(_splits(data)["test"], data / "test" / "truth", CPU)
    return {"uses_poses": True} | {name.replace("ceiling", "test"): value for name, value in scores.items()}


def train(
    data: Path,
    folder: Path,
    cache: Path,
    settings: Row,
    encoder: Encoder,
    examples: int,
    is_final: bool,
    other_grids: bool,
) -> Row:
    """Train on this many `examples`, resuming from `folder`. Only a final run sees the test split.

    Decoded inputs are shared through `cache`. Slice tokens' volumes and features are too, and count as compute.
    """
    splits = _splits(data, settings.get("model", {}).get("diffraction", False))
    # Every key is set, since the defaults depend on the encoder.
    schedule = Schedule(**settings["training"], epochs=examples / len(splits["train"])).model_dump()
    given = ClassificationRecipe(**settings | {"augmentation": {}, "training": schedule, "trials": False})
    recipe = resolve_recipe(given, splits["train"], None, CPU)
    recipe.augmentation = Augmentation(**settings["augmentation"])  # the study's, for all but particles with poses
    config = classifier_config(recipe, splits["train"].classes)
    uses_poses, start = config.tokens.needs_poses, time.process_time()
    cache /= f"{config.image_size}_{'slices' if uses_poses else config.resampling}"
    with FileLock(f"{cache}.lock"):
        fitting = ClassifierFitting(splits, recipe, cache, CPU)
        if not (cost := cache / "seconds").exists():
            cost.write_text(str(time.process_time() - start if uses_poses else 0))
    if encoder.network == "resnet":
        set_seed(recipe.seed)
        fitting.model = SmallResNet(encoder.widths, config, find_centre=recipe.data.centre_by_shifts is False)
    history = fitting.fit(["train"], recipe, folder, _WATCHED)
    row = {
        "uses_poses": uses_poses,
        "parameters": fitting.model.num_parameters(only_trainable=True),
        "epochs": recipe.training.epochs,
        "preparation_seconds": float(cost.read_text()),
        "core_seconds": history[-1]["core_seconds"] + float(cost.read_text()),
    }
    for split in ("train", "validation", "test") if is_final else ("validation",):
        scores = _score(fitting, split)
        row |= {f"{split}_{name}": scores.get(name, 1.0) for name in ("accuracy", "top5_accuracy")}
    if is_final and other_grids and config.tokens.reads_spectrum:
        for name, factor in _OTHER_GRIDS.items():
            row[f"{name}_grid_accuracy"] = _score(fitting, "test", factor)["accuracy"]
    return row


def _score(fitting: ClassifierFitting, name: str, grid_factor: float = 1) -> dict[str, float]:
    """Score a split, or a sample of the training split, on a grid with this many times the shells and angles."""
    split = fitting.decoded[name]
    rows = sample_rows(split.rows, _SCORED_OF_TRAIN) if name == "train" else split.rows

    def read(chunk: Rows) -> Batch:
        batch = split.take(chunk)
        if grid_factor == 1:
            return batch
        grid = fitting.model.config.grid
        shells, angles = (round(count * grid_factor) for count in (grid.num_shells, grid.num_angles))
        grid = grid._replace(num_shells=shells, num_angles=angles)
        return batch | {"pixel_values": sample_spectrum(batch["pixel_values"], grid, "auto")}

    return score_logits(compute_logits(fitting.model, partial(map, read), rows, _BATCH), split.arrays["labels"][rows])
