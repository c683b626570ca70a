"""The one training loop: transformers' `Trainer`, with progress, checkpoints and resuming."""

import logging
import math
import shutil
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

from nuvit_hf.data.batches import BatchedArrays, keep_batch
from nuvit_hf.io.errors import InputError
from nuvit_hf.train.hardware import best_device
from nuvit_hf.train.optimizers import make_optimizer, make_scheduler
from nuvit_hf.train.recipe import Recipe, Schedule
from nuvit_hf.train.run_folder import CHECKPOINTS

_COMPLETE = "complete"
_LOGS_PER_CHECKPOINT = 10
_CHECKPOINTS_PER_RUN = 10
_LARGEST_WEIGHT = 20  # beyond this, a class of one or two examples would steer the whole run
_CLOCKS = {"seconds": time.monotonic, "core_seconds": time.process_time}
logger = logging.getLogger(__name__)


class _Monitor(TrainerCallback):
    """Show progress, log the time spent, stop on a loss that is not finite, and mark each checkpoint once whole."""

    def __init__(self, train_set: BatchedArrays) -> None:
        self.train_set = train_set
        self.shown: dict[str, str] = {}
        self.bar = tqdm(disable=True)
        self.origins: dict[str, float] = {}

    def on_train_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step")
        earlier = state.log_history[-1] if state.log_history else {}
        self.origins = {name: clock() - earlier.get(name, 0) for name, clock in _CLOCKS.items()}

    def on_epoch_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        self.train_set.set_epoch(int(state.epoch or 0))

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

    def on_save(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETE).touch()


def _last_checkpoint(folder: Path) -> Path | None:
    """Return the newest whole checkpoint, and remove any that a kill cut short."""
    whole = {}
    for path in folder.glob("checkpoint-*"):
        if (path / _COMPLETE).exists():
            whole[int(path.name.rpartition("-")[2])] = path
        else:
            shutil.rmtree(path)
    if not whole:
        return None
    logger.info("Resuming from step %d", max(whole))
    return whole[max(whole)]


def _classification_loss(labels: NDArray[np.int64], schedule: Schedule) -> Callable[..., torch.Tensor]:
    """Return smoothed cross-entropy, weighted for the training `labels`' imbalance so that the mean weight is 1.

    torch's own class weights would weight the smoothing too, which makes a rare class the answer to everything.
    """
    counts = torch.from_numpy(np.bincount(labels)).float()
    weights = (counts.max() / counts).pow(schedule.class_balance).clamp(max=_LARGEST_WEIGHT)
    weights *= counts.sum() / (weights @ counts)

    def loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: object = None) -> torch.Tensor:
        each = cross_entropy(outputs.logits.float(), labels, reduction="none", label_smoothing=schedule.label_smoothing)
        return (each * weights.to(labels.device)[labels]).mean()

    return loss


def fit(
    model: PreTrainedModel,
    train_set: BatchedArrays,
    validation_set: BatchedArrays,
    recipe: Recipe,
    folder: Path,
    score: Callable[[Any], dict[str, float]] | None = None,
) -> list[dict[str, float]]:
    """Train the model in place, from the last checkpoint in the run folder if there is one. Return `Trainer`'s log."""
    schedule, device = recipe.training, best_device()
    steps = math.ceil(schedule.epochs * math.ceil(len(train_set) / schedule.batch_size))
    logging_steps = max(1, steps // (_CHECKPOINTS_PER_RUN * _LOGS_PER_CHECKPOINT))
    checkpoint_steps = logging_steps * max(1, steps // (_CHECKPOINTS_PER_RUN * logging_steps))
    arguments = TrainingArguments(
        output_dir=str(folder / CHECKPOINTS),
        max_steps=steps,
        per_device_train_batch_size=schedule.batch_size,
        per_device_eval_batch_size=schedule.batch_size,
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
        disable_tqdm=True,
        report_to="none",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # DataParallel would multiply the recipe's batch size
    optimizer, monitor = make_optimizer(model.to(arguments.device), schedule), _Monitor(train_set)
    labels = train_set.arrays.get("labels")
    trainer = Trainer(
        model,
        arguments,
        data_collator=keep_batch,
        train_dataset=train_set,
        eval_dataset=validation_set,
        compute_loss_func=None if labels is None else _classification_loss(labels[train_set.rows], schedule),
        compute_metrics=score,
        callbacks=[monitor],
        optimizers=(optimizer, make_scheduler(optimizer, schedule, steps)),
    )
    trainer.remove_callback(PrinterCallback)
    bars_were_on = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()  # every checkpoint would draw one across ours
    try:
        trainer.train(resume_from_checkpoint=_last_checkpoint(folder / CHECKPOINTS))
    finally:
        monitor.bar.close()
        if bars_were_on:
            transformers_logging.enable_progress_bar()
        if not any((folder / CHECKPOINTS).iterdir()):
            (folder / CHECKPOINTS).rmdir()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()  # later scores are float32, as users' are
    return trainer.state.log_history
