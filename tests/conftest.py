import gc
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from particle_projects import true_volume, write_project
from stripes import QUICK, write_classes

os.environ["HF_HUB_OFFLINE"] = "1"
_hub_home = TemporaryDirectory()  # keeps the tests out of the user's caches
os.environ["HF_HOME"] = _hub_home.name
# The Hub's client reads its address once, on import. It gets a loopback port of ours, where `mock_hub` can listen.
_hub_socket = socket.socket()
_hub_socket.bind(("127.0.0.1", 0))
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{_hub_socket.getsockname()[1]}"
os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_ETAG_TIMEOUT="10", NO_PROXY="127.0.0.1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Treat memory as the command does, which saves the tests a minute."""
    from nuvit_hf.cli.main import keep_freed_memory

    keep_freed_memory()
    gc.set_threshold(100_000)


def pytest_collection_finish():
    gc.freeze()  # all that was imported


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data that lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs the real data in {folder}")
    return folder


@pytest.fixture(scope="session")
def program():
    """Run another project's program in a folder, and return what it prints. `make oracles` installs them."""

    def run(name, *arguments, folder):
        if shutil.which(name) is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {name}: make oracles")
        result = subprocess.run([name, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def hub_socket():
    return _hub_socket


@pytest.fixture
def launch():
    """Run the command as two CPU processes on loopback, under "torchrun" or "accelerate", and return its output."""

    def run(launcher, *arguments, program=("-m", "nuvit_hf"), threads="1"):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        options = {
            "torchrun": f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}",
            # --multi_gpu is how accelerate starts several processes without MPI; with no GPU visible they use the CPU.
            "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 "
            f"--main_process_ip 127.0.0.1 --main_process_port {port}",
        }
        command = [sys.executable, "-m", *options[launcher].split(), *map(str, [*program, *arguments])]
        loopback = socket.if_indextoname(1)
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": loopback,
            "OMP_NUM_THREADS": threads,
        }
        environment = {name: value for name, value in environment.items() if value is not None}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout + result.stderr

    return run


@pytest.fixture
def quick():
    return QUICK


@pytest.fixture
def classes():
    """Write class folders of stripes."""
    return write_classes


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, its data with train and test folders, and its results."""
    from nuvit_hf.workflows import train  # only now that the Hub's address is set

    folder = tmp_path_factory.mktemp("trained")
    write_classes(folder / "data" / "Train")
    write_classes(folder / "data" / "test", count=5, seed=1)
    return folder / "run", folder / "data", train(folder / "data", folder / "run", QUICK)


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """Write a project of particles in a new folder, and return its STAR file."""
    return lambda **settings: write_project(tmp_path_factory.mktemp("project"), **settings)


@pytest.fixture(scope="session")
def truth():
    return true_volume
