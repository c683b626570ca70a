import pytest
from stripes import QUICK, write_classes

from nuvit_hf.workflows import train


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
    folder = tmp_path_factory.mktemp("trained")
    write_classes(folder / "data" / "Train")
    write_classes(folder / "data" / "test", count=5, seed=1)
    return folder / "run", folder / "data", train(folder / "data", folder / "run", QUICK)
