"""Fine-tune a NUViT model with a plain `Trainer`. Copy this file and change what you like.

python finetune.py MODEL DATA OUT [--image-size N] [--lora]

DATA is anything that `datasets.load_dataset` opens and that has a train split with an image and a class column.
"""

import argparse

import datasets
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

from nuvit_hf import NUViTConfig  # importing registers NUViT with the Auto classes

parser = argparse.ArgumentParser()
for name in ("checkpoint", "data", "out"):
    parser.add_argument(name)
parser.add_argument("--image-size", type=int, help="By default, the checkpoint's.")
parser.add_argument("--lora", action="store_true", help="Train only PEFT's adapters and the head.")
arguments = parser.parse_args()

splits = datasets.load_dataset(arguments.data, split="train").train_test_split(0.1, seed=0)
features = splits["train"].features
image_column = next(name for name in features if isinstance(features[name], datasets.Image))
label_column = next(name for name in features if isinstance(features[name], datasets.ClassLabel))
classes = features[label_column].names

config = NUViTConfig.from_pretrained(arguments.checkpoint)
config.update(config.resized(arguments.image_size or config.image_size))
config.id2label, config.label2id = dict(enumerate(classes)), {name: number for number, name in enumerate(classes)}
model = AutoModelForImageClassification.from_pretrained(
    arguments.checkpoint, config=config, ignore_mismatched_sizes=True
)
processor = AutoImageProcessor.from_pretrained(arguments.checkpoint).for_config(config)
if arguments.lora:
    from peft import LoraConfig, get_peft_model

    # A model with no attention layers, as `nuvit train` makes of pictures on a CPU, has convolutions to adapt.
    targets = ["q_proj", "v_proj", "fc1", "fc2"] if config.num_hidden_layers else r".*convolutions\.\d+"
    model = get_peft_model(model, LoraConfig(target_modules=targets, modules_to_save=["classifier"]))


def transform(rows: dict) -> dict:
    return {**processor(rows[image_column], return_tensors="pt"), "labels": rows[label_column]}


trainer = Trainer(
    model,
    TrainingArguments(
        arguments.out,
        num_train_epochs=10,
        per_device_train_batch_size=32,
        learning_rate=2e-2 if arguments.lora else 2e-3,
        eval_strategy="epoch",
        save_strategy="no",
        remove_unused_columns=False,
    ),
    train_dataset=splits["train"].with_transform(transform),
    eval_dataset=splits["test"].with_transform(transform),
    processing_class=processor,
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
)
trainer.train()
if arguments.lora:
    model.save_pretrained(f"{arguments.out}/adapter")
    trainer.model = model.merge_and_unload()  # so that OUT is a whole model either way
trainer.save_model()
