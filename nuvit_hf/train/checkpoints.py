"""When a run is saved, and which saved state it resumes from."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from nuvit_hf.train.processes import is_main, on_main, process_count, wait_for_all
from nuvit_hf.train.stages import SAVE_SECONDS

_COMPLETE = "complete"
_STEPS_BETWEEN_MESSAGES = 10  # several processes go by the main one's clock, and asking it takes time
logger = logging.getLogger(__name__)


class Checkpoints(TrainerCallback):
    """Save when the last save is too long ago, whatever the step, and mark each checkpoint once it is whole."""

    def __init__(self) -> None:
        self.saved_at = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        if process_count() == 1 or state.global_step % _STEPS_BETWEEN_MESSAGES == 0:
            control.should_save |= on_main(lambda: time.monotonic() - self.saved_at > SAVE_SECONDS)

    def on_save(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        wait_for_all()
        if is_main():
            Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETE).touch()
        self.saved_at = time.monotonic()


def last_checkpoint(folder: Path) -> Path | None:
    """Return the newest whole checkpoint, and remove any that a kill cut short."""
    whole = {}
    for path in folder.glob("checkpoint-*"):
        if (path / _COMPLETE).exists():
            whole[int(path.name.rpartition("-")[2])] = path.name
        else:
            shutil.rmtree(path)
    if not whole:
        return None
    logger.info("Resuming from step %d", max(whole))
    return folder / whole[max(whole)]
