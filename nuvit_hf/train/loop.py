"""The one training loop: transformers' `Trainer`, with progress, checkpoints and resuming."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import patch_environment
from numpy.typing import NDArray
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import PrinterCallback
from transformers.utils import logging as transformers_logging

from nuvit_hf.io.errors import InputError, first_line
from nuvit_hf.train.batches import Batch, BatchedArrays, Draw, Steps, keep_batch
from nuvit_hf.train.best_weights import BestWeights, load_best
from nuvit_hf.train.checkpoints import Checkpoints, last_checkpoint
from nuvit_hf.train.hardware import enough_memory
from nuvit_hf.train.optimizers import make_optimizer, make_scheduler
from nuvit_hf.train.processes import is_main, on_main, process_count
from nuvit_hf.train.recipe import Recipe
from nuvit_hf.train.rows import even_step
from nuvit_hf.train.run_folder import CHECKPOINTS
from nuvit_hf.train.stages import writing_tensors

_LOGS_PER_CHECKPOINT = 10
_CHECKPOINTS_PER_RUN = 10
_SETTLING_STEPS = (2, 12)  # before each validation, and at the end
_CLOCKS = {"seconds": time.monotonic, "core_seconds": time.process_time}
logger = logging.getLogger(__name__)
History = list[dict[str, float]]


class Task(NamedTuple):
    """All that the loop knows of what is being learned.

    Attributes:
        loss: From the model's outputs and their batch, with any "labels", to the mean loss.
        draw: Makes an epoch's random numbers; see `Steps`.
        transform: From a training batch on the device, its rows of those numbers and the epoch to the model's batch.
        score: `Trainer`'s `compute_metrics`, for the validation split.
        keep: From a validation batch's logits and labels to what `score` needs of the logits.
    """

    loss: Callable[[Any, Batch], torch.Tensor]
    draw: Draw
    transform: Callable[[Batch, NDArray[np.float32], int], Batch]
    score: Callable[[Any], dict[str, float]] | None = None
    keep: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None


class Reporting(NamedTuple):
    """The `services` of `Trainer`'s `report_to`, and the folder of TensorBoard's files."""

    services: tuple[str, ...] = ()
    folder: Path = Path()

    @classmethod
    def to(cls, names: str | Sequence[str] | None, folder: Path) -> "Reporting":
        """Refuse a service that is unknown or not installed."""
        listed = names.split(",") if isinstance(names, str) else names or ()
        services = tuple(name for x in listed if (name := x.strip().lower()) != "none")
        try:
            for callback in get_reporting_integration_callbacks(list(services)):
                callback()
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"--report-to {','.join(services)}: {first_line(error)}") from error
        return cls(services, folder)

    def part(self, name: str) -> "Reporting":
        """Return the reporting of one of a run's several trainings."""
        return self._replace(folder=self.folder / name)


_SILENT = Reporting()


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


class _Arguments(TrainingArguments):
    """Trains on one `chosen` device. `Trainer` would pick its own, or spread a scan's slices over all GPUs."""

    def __init__(self, chosen: torch.device, **settings: Any) -> None:
        self.chosen = chosen
        super().__init__(use_cpu=chosen.type == "cpu", **settings)

    @property
    def device(self) -> torch.device:
        _ = super().device  # which sets up the processes
        return self.chosen

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _Trainer(Trainer):
    """Takes its batches from `Steps`, and its loss from the task."""

    task: Task
    in_bfloat16: bool
    settle_norms: Callable[[int], None]

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        self.settle_norms(_SETTLING_STEPS[0])
        return super().evaluate(*arguments, **options)

    def compute_loss(self, model: Any, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        batch = dict(inputs)
        share, draws, epoch = batch.pop("share", 1), batch.pop("draws", None), batch.pop("epoch", 0)
        if draws is not None:
            batch = self.task.transform(batch, draws, epoch)
        with torch.autocast(self.args.device.type, torch.bfloat16, self.in_bfloat16):
            outputs = model(**{name: values for name, values in batch.items() if name != "labels"})
        loss = self.task.loss(outputs, batch) * share
        return (loss, outputs) if return_outputs else loss


def _arguments(
    recipe: Recipe, steps: int, validation_batch: int, folder: Path, device: torch.device, report_to: Sequence[str]
) -> TrainingArguments:
    logging_steps = max(1, steps // (_CHECKPOINTS_PER_RUN * _LOGS_PER_CHECKPOINT))
    checkpoint_steps = logging_steps * max(1, steps // (_CHECKPOINTS_PER_RUN * logging_steps))
    return _Arguments(
        device,
        output_dir=str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,  # an item of `Steps`
        gradient_accumulation_steps=recipe.training.gradient_accumulation_steps,
        train_sampling_strategy="sequential",
        per_device_eval_batch_size=validation_batch,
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
        accelerator_config={"non_blocking": device.type == "cuda"},
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,  # only batch norm's change in training, and `_settle_norms` replaces those
        disable_tqdm=True,
        report_to=list(report_to),
    )


@contextmanager
def _without_bars() -> Iterator[None]:
    """Keep transformers from drawing a progress bar across ours at every checkpoint, or doubting the disk's clock."""
    (checkpoint_log := transformers_logging.get_logger("transformers.trainer_utils")).addFilter(_is_not_about_mtime)
    were_on = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        checkpoint_log.removeFilter(_is_not_about_mtime)
        if were_on:
            transformers_logging.enable_progress_bar()


def _is_not_about_mtime(record: Any) -> bool:
    """transformers warns of it whenever two checkpoints are under a second apart."""
    return "mtime" not in record.getMessage()


@torch.no_grad()
def _settle_norms(model: PreTrainedModel, train_set: BatchedArrays, batch_size: int, seed: int, steps: int) -> None:
    """Give batch norm the statistics of a fixed sample of unchanged examples, in at most this many batches.

    Its running ones lag behind the weights, and depend on which parts of the batches a process took.
    """
    if not (norms := [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]):
        return
    model.eval()
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.reset_running_stats()
        norm.train().momentum = None  # a plain mean
    order = np.random.default_rng(seed).permutation(len(train_set))
    for step in range(min(steps, max(1, len(order) // batch_size))):
        batch = train_set.__getitems__(order[step * batch_size :][:batch_size])
        model(**{name: values.to(model.device) for name, values in batch.items() if name != "labels"})
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum


def fit(
    model: PreTrainedModel,
    task: Task,
    train_set: BatchedArrays,
    validation_set: BatchedArrays,
    recipe: Recipe,
    run: Path,
    reporting: Reporting = _SILENT,
) -> History:
    """Train the model in place on its device, from the run folder's last checkpoint if any. Return `Trainer`'s log."""
    schedule, device, folder = recipe.training, model.device, run / CHECKPOINTS
    parts, stride = (
        process_count() * schedule.gradient_accumulation_steps,
        0 if device.type == "cpu" else process_count(),
    )
    epoch = Steps(train_set, schedule.batch_size, parts, recipe.seed, task.draw, stride)
    steps = math.ceil(schedule.epochs * len(epoch) / parts)
    # Trainer fills the processes' last turn with repeated examples, which then count in the validation loss.
    validation_batch = even_step(len(validation_set), math.ceil(schedule.batch_size / parts), process_count())
    optimizer, monitor = make_optimizer(model, schedule), _Monitor(epoch)
    best = BestWeights(schedule.patience)
    advice = (
        f"Repeat the command with --gradient-accumulation-steps {2 * schedule.gradient_accumulation_steps}, which "
        "takes each batch in smaller parts and learns the same. The run resumes."
    )
    with (
        patch_environment(accelerate_torch_device=str(device), tensorboard_logging_dir=str(reporting.folder)),
        _without_bars(),
    ):
        trainer = _Trainer(
            model,
            _arguments(recipe, steps, validation_batch, folder, device, reporting.services),
            data_collator=keep_batch,
            train_dataset=epoch,
            eval_dataset=validation_set,
            compute_metrics=task.score,
            preprocess_logits_for_metrics=task.keep,
            callbacks=[monitor, best, Checkpoints()],
            optimizers=(optimizer, make_scheduler(optimizer, schedule, steps)),
        )
        trainer.task, trainer.in_bfloat16 = task, schedule.precision == "bfloat16"
        trainer.settle_norms = partial(_settle_norms, model, train_set, schedule.batch_size, recipe.seed)
        trainer.remove_callback(PrinterCallback)
        try:
            with enough_memory(advice), writing_tensors(folder):
                trainer.train(resume_from_checkpoint=on_main(lambda: last_checkpoint(folder)))
        finally:
            monitor.bar.close()
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()  # undoes a launcher's mixed precision
    if best.has_stopped:
        logger.info("The validation loss has stopped falling, so training ends with its best weights.")
        load_best(model, folder)
    trainer.settle_norms(_SETTLING_STEPS[1])
    return trainer.state.log_history


def continued(first: History, second: History) -> History:
    """Join two logs, so that the second's steps, epochs and seconds count on from the first's."""
    last, counters = first[-1] if first else {}, ("step", "epoch", "seconds", "core_seconds")
    return first + [x | {name: x[name] + last.get(name, 0) for name in counters if name in x} for x in second]
