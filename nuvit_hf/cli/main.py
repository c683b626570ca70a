"""The `nuvit` command."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import signal
import sys
from typing import Annotated

import typer

from nuvit_hf import __version__
from nuvit_hf.cli import classification, cryoem, inspection, sharing, simulate
from nuvit_hf.io.errors import InputError, OutOfMemoryError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    classification.train,
    classification.evaluate,
    classification.predict,
    classification.embed,
    classification.explain,
    inspection.inspect,
    *cryoem.COMMANDS,
    sharing.publish,
    sharing.export,
):
    app.command()(command)

simulators = typer.Typer(no_args_is_help=True, help="Make simulated data to train on.")
for command in (simulate.lattices, simulate.diffraction, simulate.particles, simulate.mri):
    simulators.command()(command)
app.add_typer(simulators, name="simulate")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """NUViT: a vision transformer for data that lives in Fourier space."""


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's tensors back to the kernel, only to fault them in again at the next.

    It lasts as long as the process, so no library call does it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def _skip_last_collection() -> None:
    """Save the second that it takes. Triton would then list its objects as leaks, so standard error ends here."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    """Run a command. Results go to standard output; progress and errors go to standard error."""
    gc.set_threshold(100_000)  # at the default, collecting takes a fifth of the time of the imports
    atexit.register(_skip_last_collection)
    keep_freed_memory()
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS", "PYTORCH_ENABLE_MPS_FALLBACK"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TQDM_MININTERVAL", "0.5" if sys.stderr.isatty() else "10")  # keeps log files short
    if os.environ.get("RANK", "0") != "0":  # under a launcher, the main process speaks for all, except in errors
        os.environ["TQDM_DISABLE"], sys.stdout = "1", io.StringIO()
        logging.disable(logging.WARNING)
    if "WORLD_SIZE" not in os.environ:  # a process that waits for others would not get to a handler
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that scratch files are removed
    logger = logging.getLogger("nuvit_hf")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="nuvit")
    except (InputError, OutOfMemoryError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: This machine ran out of memory. Close other programs, or give less data at once.")
    except OSError as error:
        sys.exit(f"Error: {error}. Check the path, its permissions and the free disk space, then try again.")
