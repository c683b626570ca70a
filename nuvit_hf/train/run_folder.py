"""A run folder: who may write to it, and how it is finished."""

import logging
import platform
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from nuvit_hf import __version__
from nuvit_hf.io.errors import InputError
from nuvit_hf.io.files import SCRATCH_PREFIX, clear_scratch, scratch_folder
from nuvit_hf.io.run_records import (
    FORMAT_VERSION,
    IMAGE_CHECKSUMS,
    RUN_RECORD,
    Record,
    ResumableError,
    read_record,
    write_record,
)
from nuvit_hf.train.hardware import describe_hardware
from nuvit_hf.train.processes import on_main, process_count
from nuvit_hf.train.recipe import Recipe
from nuvit_hf.train.stages import writing_tensors

CHECKPOINTS = "checkpoints"
_LOCK = ".lock"
_LIBRARIES = ("torch", "transformers", "datasets", "accelerate", "numpy")  # those that are installed go on record
logger = logging.getLogger(__name__)


@contextmanager
def finishing(folder: Path, record: Record, recipe: Recipe, *parts: Any) -> Iterator[Path]:
    """Yield a scratch folder for results, and save `parts` there: the model and its processor.

    Then move it all in, and only then mark the run as finished.
    """
    with scratch_folder(folder) as scratch:
        yield scratch
        with writing_tensors(folder):
            for part in parts:
                part.save_pretrained(scratch, with_code=False)
        (scratch / "recipe.yaml").write_text(recipe.as_yaml(), encoding="utf-8")
        for path in scratch.iterdir():
            if path.suffix == ".safetensors":
                shutil.copymode(folder / RUN_RECORD, path)  # its library leaves it private
            shutil.rmtree(folder / path.name, ignore_errors=True)  # a folder from a finish that was cut short
            path.replace(folder / path.name)
    write_record(folder, record)
    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)


def refuse_foreign(folder: Path) -> None:
    """Stop if the folder holds anything other than a run."""
    if not folder.exists() or read_record(folder):
        return
    if folder.is_file() or any(not path.name.startswith((_LOCK, SCRATCH_PREFIX)) for path in folder.iterdir()):
        raise InputError(f"{folder} already exists and is not a NUViT run. Choose a new or empty folder for --out.")


def _first_difference(old: Any, new: Any, path: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        return next(filter(None, (_first_difference(old.get(k), new.get(k), f"{path}.{k}") for k in old | new)), None)
    if old != new and path.endswith(".fingerprint"):
        return f"the files, labels or groups have changed ({path.lstrip('.')})"
    return None if old == new else f"{path.lstrip('.')} was {old} and is now {new}"


def _comparable(record: Record, like: Record, kind: type[Recipe]) -> Record:
    """Return what a record says on these keys. Settings that are newer than its recipe get their defaults."""
    stored = {key: record.get(key) for key in like}
    if stored["task"] == like["task"]:
        stored["recipe"] = kind(**record["recipe"]).model_dump(exclude={"training": {"gradient_accumulation_steps"}})
    return stored


def begun_recipe[Kind: Recipe](folder: Path, task: str, given: Kind) -> Kind | None:
    """Complete a recipe from the run in this folder, if there is one. The defaults of this machine may be others.

    It is None, too, if a setting that the run was given has been dropped. `claim` then says what that changes.
    """
    on_main(lambda: refuse_foreign(folder))
    record = on_main(lambda: read_record(folder))
    if record is None or record.get("task") != task or not set(record.get("given", ())) <= set(given.said()):
        return None
    return given.over(record["recipe"])


@contextmanager
def claim(folder: Path, identity: Record, given: Recipe, recipe: Recipe, device: torch.device) -> Iterator[Record]:
    """Hold the folder for the run that `identity` and the recipe describe, and yield its record, new or as it was left.

    The main process holds it for all. `given` is the part of the recipe that came from the user.
    """
    versions = {"python": platform.python_version(), "nuvit_hf": __version__} | {
        x: version(x) for x in _LIBRARIES if find_spec(x)
    }
    facts = {"given": given.said(), "versions": versions, "hardware": describe_hardware(device, process_count())}
    with ExitStack() as stack:
        held = _claim(folder, identity | {"recipe": recipe.model_dump()}, facts, type(recipe))
        record = on_main(lambda: stack.enter_context(held))
        try:
            yield record
        except KeyboardInterrupt:
            logger.warning("\nStopped. To resume, give the same command again, with the same --out: %s", folder)
            raise


@contextmanager
def _claim(folder: Path, identity: Record, facts: Record, kind: type[Recipe]) -> Iterator[Record]:
    """Lock the folder. If bad input stops the run before its first checkpoint, leave it free for a corrected one."""
    refuse_foreign(folder)
    is_ours = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK).acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from error
    try:
        with lock:
            record = read_record(folder)
            if record is None:
                record = {"format_version": FORMAT_VERSION, **identity, **facts}
                write_record(folder, record)
            elif difference := _first_difference(
                _comparable(record, identity, kind), _comparable(identity, identity, kind)
            ):
                raise InputError(f"{folder} holds a different run: {difference}. Choose another --out.")
            clear_scratch(folder, unlocked_too=True)
            if "results" in record:  # a kill may have come between the record and the clearing up
                shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
            try:
                yield record
            except ResumableError:
                raise
            except InputError:
                if "results" not in (read_record(folder) or {}) and not any(folder.glob(f"{CHECKPOINTS}/checkpoint-*")):
                    shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
                raise
            finally:
                if {path.name for path in folder.iterdir()} <= {_LOCK, RUN_RECORD, IMAGE_CHECKSUMS}:
                    shutil.rmtree(folder / IMAGE_CHECKSUMS, ignore_errors=True)
                    (folder / RUN_RECORD).unlink()
    finally:
        if {path.name for path in folder.iterdir()} <= {_LOCK}:
            (folder / _LOCK).unlink(missing_ok=True)
            if is_ours:
                folder.rmdir()
