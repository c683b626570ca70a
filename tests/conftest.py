import os
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"
_hub_home = TemporaryDirectory()  # keeps the tests out of the user's caches
os.environ["HF_HOME"] = _hub_home.name
# The Hub's client reads its address once, on import. It gets a loopback port of ours, where `mock_hub` can listen.
_hub_socket = socket.socket()
_hub_socket.bind(("127.0.0.1", 0))
os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{_hub_socket.getsockname()[1]}"
os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1", NO_PROXY="127.0.0.1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real data that lies beside the checkout."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs the real data in {folder}")
    return folder


@pytest.fixture(scope="session")
def hub_socket():
    return _hub_socket
