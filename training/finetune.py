"""Fine-tune a NUViT model with a plain `Trainer`. Copy this file and change what you like.

python finetune.py MODEL DATA OUT

DATA is anything that `datasets.load_dataset` opens and that has a train split with an image and a class column.
"""

import sys

import datasets
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

import nuvit_hf  # noqa: F401  (registers NUViT with the Auto classes)

checkpoint, data, out = sys.argv[1:]
splits = datasets.load_dataset(data, split="train").train_test_split(0.1, seed=0)
features = splits["train"].features
image_column = next(name for name in features if isinstance(features[name], datasets.Image))
label_column = next(name for name in features if isinstance(features[name], datasets.ClassLabel))
classes = features[label_column].names

processor = AutoImageProcessor.from_pretrained(checkpoint)
model = AutoModelForImageClassification.from_pretrained(
    checkpoint,
    id2label=dict(enumerate(classes)),
    label2id={name: number for number, name in enumerate(classes)},
    ignore_mismatched_sizes=True,
)


def transform(rows: dict) -> dict:
    return {**processor(rows[image_column], return_tensors="pt"), "labels": rows[label_column]}


trainer = Trainer(
    model,
    TrainingArguments(
        out,
        num_train_epochs=10,
        per_device_train_batch_size=32,
        learning_rate=2e-3,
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
trainer.save_model()
