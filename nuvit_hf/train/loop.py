"""The one training loop: transformers' `Trainer`, with progress, checkpoints and resuming."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback
from transformers.utils import logging as transformers_logging

from nuvit_hf.io.errors import InputError
from nuvit_hf.train.batches import Batch, BatchedArrays, Steps, keep_batch
from nuvit_hf.train.checkpoints import Checkpoints, last_checkpoint
from nuvit_hf.train.hardware import best_device
from nuvit_hf.train.optimizers import make_optimizer, make_scheduler
from nuvit_hf.train.processes import is_main, processes
from nuvit_hf.train.recipe import Recipe, Schedule
from nuvit_hf.train.run_folder import CHECKPOINTS
from nuvit_hf.train.stages import writing_tensors

_LOGS_PER_CHECKPOINT = 10
_CHECKPOINTS_PER_RUN = 10
_LARGEST_WEIGHT = 20  # beyond this, a class of one or two examples would steer the whole run
_CLOCKS = {"seconds": time.monotonic, "core_seconds": time.process_time}
History = list[dict[str, float]]
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class _Monitor(TrainerCallback):
    """Start each epoch, show progress, log the time spent, and stop on a loss that is not finite."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.shown: dict[str, str] = {}
        self.bar = tqdm(disable=True)
        self.origins: dict[str, float] = {}

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        if is_main():
            self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step")
        earlier = state.log_history[-1] if state.log_history else {}
        self.origins = {name: clock() - earlier.get(name, 0) for name, clock in _CLOCKS.items()}

    def on_epoch_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps.set_epoch(state.global_step * self.steps.parts // len(self.steps))

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: TrainingArguments, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "eval_loss")):
            raise InputError(
                f"The loss diverged at step {state.global_step}. Any good checkpoint is kept in {args.output_dir}. "
                "Train again into another --out, with a lower training.learning_rate in the recipe."
            )
        state.log_history[-1] |= {name: round(clock() - self.origins[name], 1) for name, clock in _CLOCKS.items()}
        names = {"loss": "loss", "eval_accuracy": "validation"}
        self.shown |= {shown: f"{logs[name]:.3f}" for name, shown in names.items() if name in logs}
        self.bar.set_postfix(self.shown, refresh=False)


class _Trainer(Trainer):
    """Takes its batches from `Steps`. Without a `label_loss`, the loss is the model's own."""

    label_loss: Loss | None = None

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        outputs = model(**{name: x for name, x in inputs.items() if name not in ("share", "labels")})
        loss = outputs.loss if self.label_loss is None else self.label_loss(outputs.logits, inputs["labels"])
        loss = loss * inputs.get("share", 1)
        return (loss, outputs) if return_outputs else loss

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with writing_tensors(self.args.output_dir):
            super()._save_checkpoint(*args, **kwargs)


def _classification_loss(labels: NDArray[np.int64], schedule: Schedule) -> Loss:
    """Return smoothed cross-entropy, weighted for the training `labels`' imbalance so that the mean weight is 1.

    torch's own class weights would weight the smoothing too, which makes a rare class the answer to everything.
    """
    counts = torch.from_numpy(np.bincount(labels)).float()
    weights = (counts.max() / counts).pow(schedule.class_balance).clamp(max=_LARGEST_WEIGHT)
    weights *= counts.sum() / (weights @ counts)

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        each = cross_entropy(logits.float(), labels, reduction="none", label_smoothing=schedule.label_smoothing)
        return (each * weights.to(labels.device)[labels]).mean()

    return loss


def fit(
    model: PreTrainedModel,
    train_set: BatchedArrays,
    validation_set: BatchedArrays,
    recipe: Recipe,
    folder: Path,
    score: Callable[[Any], dict[str, float]] | None = None,
) -> History:
    """Train the model in place, from the last checkpoint in the run folder if there is one. Return `Trainer`'s log."""
    schedule, device, parts = recipe.training, best_device(), processes().num_processes
    labels = train_set.arrays.get("labels")
    epoch = Steps(train_set, schedule.batch_size, parts, recipe.seed, model.config.latent_size if labels is None else 0)
    steps = math.ceil(schedule.epochs * len(epoch) / parts)
    logging_steps = max(1, steps // (_CHECKPOINTS_PER_RUN * _LOGS_PER_CHECKPOINT))
    checkpoint_steps = logging_steps * max(1, steps // (_CHECKPOINTS_PER_RUN * logging_steps))
    arguments = TrainingArguments(
        output_dir=str(folder / CHECKPOINTS),
        max_steps=steps,
        per_device_train_batch_size=1,  # an item of `Steps`
        train_sampling_strategy="sequential",
        per_device_eval_batch_size=math.ceil(schedule.batch_size / parts),
        bf16=schedule.precision == "bfloat16",
        use_cpu=device.type == "cpu",
        seed=recipe.seed,
        max_grad_norm=0.0,
        logging_steps=logging_steps,
        logging_nan_inf_filter=False,
        eval_strategy="steps",
        eval_steps=checkpoint_steps,
        save_steps=checkpoint_steps,
        save_total_limit=2,
        remove_unused_columns=False,
        dataloader_pin_memory=device.type == "cuda",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would split a scan from its slices
    optimizer, monitor = make_optimizer(model.to(arguments.device), schedule), _Monitor(epoch)
    trainer = _Trainer(
        model,
        arguments,
        data_collator=keep_batch,
        train_dataset=epoch,
        eval_dataset=validation_set,
        compute_metrics=score,
        callbacks=[monitor, Checkpoints()],
        optimizers=(optimizer, make_scheduler(optimizer, schedule, steps)),
    )
    trainer.label_loss = None if labels is None else _classification_loss(labels[train_set.rows], schedule)
    trainer.remove_callback(PrinterCallback)
    bars_were_on = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # every checkpoint would draw one across ours
    try:
        trainer.train(resume_from_checkpoint=last_checkpoint(folder / CHECKPOINTS))
    finally:
        monitor.bar.close()
        if bars_were_on:
            transformers_logging.enable_progress_bar()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()  # later scores are float32, as users' are
    return trainer.state.log_history
