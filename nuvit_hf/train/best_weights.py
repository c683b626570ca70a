"""The weights with the lowest validation loss so far, and stopping once that no longer falls."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments

from nuvit_hf.io.files import atomic_path
from nuvit_hf.train.processes import is_main, wait_for_all

_FILE = "best.safetensors"


def load_best(model: PreTrainedModel, folder: Path) -> bool:
    """Give the model the best weights in a folder of checkpoints, and tell whether there are any."""
    if (folder / _FILE).is_file():
        model.load_state_dict(load_file(folder / _FILE))
    return (folder / _FILE).is_file()


class BestWeights(TrainerCallback):
    """Saves them at each validation. It stops training after `patience` validations in a row that were no better.

    It reads only the log, so that it resumes with the checkpoint.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience, self.has_stopped = patience, False

    def _since_best(self, state: Any, control: Any) -> int:
        losses = [entry["eval_loss"] for entry in state.log_history if "eval_loss" in entry]
        since = len(losses) - 1 - losses.index(min(losses)) if losses else 0
        if self.patience is not None and since >= self.patience:
            self.has_stopped = control.should_training_stop = True
        return since

    def on_step_begin(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        if self.patience is not None:
            self._since_best(state, control)

    def on_evaluate(self, args: TrainingArguments, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if self._since_best(state, control) == 0 and is_main():
            with atomic_path(Path(args.output_dir, _FILE)) as path:
                save_file({name: x.detach().cpu().contiguous() for name, x in model.state_dict().items()}, path)
        wait_for_all()
