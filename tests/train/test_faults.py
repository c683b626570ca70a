"""Runs that are killed, interrupted or out of disk space. Each dies in a fork of the test's process."""

import itertools
import logging
import os
import re
import resource
import signal
import sys

import numpy as np
import pytest
from transformers import Trainer

from nuvit_hf.cli.main import main
from nuvit_hf.train import checkpoints
from nuvit_hf.workflows import train

STEPS = 24
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def start(trained, out, prepare):
    """Start the command that made `trained` in a child process, after calling `prepare` there."""
    run, data, _ = trained
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        return child, reader
    code = 99
    try:
        sys.stdout = sys.stderr = os.fdopen(writer, "w", buffering=1)
        sys.argv = ["nuvit", "train", str(data), "--out", str(out), "--recipe", str(run / "recipe.yaml")]
        prepare()
        main()
    except SystemExit as stop:
        print(stop.code)
        code = stop.code if isinstance(stop.code, int) else 1
    finally:
        os._exit(code)


def finish(child, reader):
    with os.fdopen(reader) as pipe:
        output = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), output


def at_step(step, action):
    original = Trainer.training_step

    def training_step(trainer, *args):
        if trainer.state.global_step == step:
            action()
        return original(trainer, *args)

    Trainer.training_step = training_step


def resume(trained, out, caplog):
    """Finish the run, check it against the unbroken one, and return the step that it resumed from."""
    run, data, results = trained
    with caplog.at_level(logging.INFO, "nuvit_hf"):
        assert train(data, out, run / "recipe.yaml") == results
    assert (out / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert {path.name for path in out.iterdir()} | {".lock"} == {path.name for path in run.iterdir()} | {".lock"}
    return int((re.findall(r"Resuming from step (\d+)", caplog.text) or [0])[-1])


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_writes_and_steps_lose_a_tenth_at_most(trained, tmp_path, caplog, seed):
    rng = np.random.default_rng(seed)
    write, step = rng.integers(1, 90), rng.integers(STEPS - 5, STEPS)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def die_at_a_write():
        events = itertools.count(1)

        def watch(event, arguments):
            touches_run = event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and str(tmp_path) in str(
                arguments[0]
            )
            if touches_run and next(events) == write:
                die()

        sys.addaudithook(watch)

    assert finish(*start(trained, tmp_path / "run", die_at_a_write))[0] == -signal.SIGKILL
    assert finish(*start(trained, tmp_path / "run", lambda: at_step(step, die)))[0] == -signal.SIGKILL
    assert step - STEPS / 10 <= resume(trained, tmp_path / "run", caplog) <= step


@pytest.mark.parametrize("moment", ["recipe.yaml", "model.safetensors", "run.json"])
def test_a_kill_while_the_results_move_in_loses_nothing(trained, tmp_path, caplog, moment):
    def watch(event, arguments):
        if event == "os.rename" and arguments[1] == str(tmp_path / "run" / moment):
            os.kill(os.getpid(), signal.SIGKILL)

    prepare = lambda: at_step(STEPS - 1, lambda: sys.addaudithook(watch))  # noqa: E731
    assert finish(*start(trained, tmp_path / "run", prepare))[0] == -signal.SIGKILL
    assert resume(trained, tmp_path / "run", caplog) == STEPS


def test_ctrl_c_says_how_to_resume_and_slow_steps_are_saved_by_the_clock(trained, tmp_path, caplog):
    def prepare():
        checkpoints.SAVE_SECONDS = 0
        signal.signal(signal.SIGINT, signal.default_int_handler)
        at_step(5, lambda: signal.raise_signal(signal.SIGINT))

    code, output = finish(*start(trained, tmp_path / "run", prepare))
    assert code == 130 and "To resume, give the same command again" in output and "Traceback" not in output
    (tmp_path / "run" / "best").rename(tmp_path / "best")
    assert resume(trained, tmp_path / "run", caplog) == 5  # tenths of this run fall on even steps


@pytest.mark.parametrize(("step", "room"), [(None, 4000), (5, 4000), (5, "for the weights alone")])
def test_a_full_disk_is_one_error_and_the_run_resumes(trained, tmp_path, caplog, step, room):
    if isinstance(room, str):
        room = (trained[0] / "model.safetensors").stat().st_size + 100

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    code, output = finish(*start(trained, tmp_path / "run", fill if step is None else lambda: at_step(step, fill)))
    assert code == 1 and "free disk space" in output.splitlines()[-1] and "Traceback" not in output
    assert resume(trained, tmp_path / "run", caplog) == (4 if step else 0)


def test_a_second_run_aimed_at_a_busy_folder_is_refused_and_harms_nothing(trained, tmp_path, caplog):
    first = start(trained, tmp_path / "run", lambda: at_step(3, lambda: signal.raise_signal(signal.SIGSTOP)))
    os.waitpid(first[0], os.WUNTRACED)
    code, output = finish(*start(trained, tmp_path / "run", lambda: None))
    os.kill(first[0], signal.SIGCONT)
    assert finish(*first)[0] == 0 and code == 1 and "Another run is writing" in output
    assert resume(trained, tmp_path / "run", caplog) == 0
