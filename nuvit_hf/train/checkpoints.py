"""When a run is saved, and which saved state it resumes from."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from nuvit_hf.train.processes import from_main, is_main, processes
from nuvit_hf.train.stages import SAVE_SECONDS

_COMPLETE = "complete"
logger = logging.getLogger(__name__)


class Checkpoints(TrainerCallback):
    """Save when the last save is too long ago, whatever the step, and mark each checkpoint once it is whole."""

    def __init__(self) -> None:
        self.saved_at = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= from_main(time.monotonic() - self.saved_at > SAVE_SECONDS)

    def on_save(self, args: TrainingArguments, state: Any, control: Any, **kwargs: Any) -> None:
        processes().wait_for_everyone()
        if is_main():
            Path(args.output_dir, f"checkpoint-{state.global_step}", _COMPLETE).touch()
        self.saved_at = time.monotonic()


def last_checkpoint(folder: Path) -> Path | None:
    """Return the newest whole checkpoint, and remove any that a kill cut short."""
    whole = {}
    for path in folder.glob("checkpoint-*") if is_main() else ():
        if (path / _COMPLETE).exists():
            whole[int(path.name.rpartition("-")[2])] = path.name
        else:
            shutil.rmtree(path)
    if not (whole := from_main(whole)):
        return None
    logger.info("Resuming from step %d", max(whole))
    return folder / whole[max(whole)]
