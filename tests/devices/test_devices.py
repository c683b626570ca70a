"""Every command on a second device: the stand-in, in a process of its own, and CUDA where there is one."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import device_checks
import pytest
import torch


@pytest.fixture(scope="module")
def with_stand_in():
    """Call a function in a process that has the stand-in device."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, importlib.import_module, ("stand_in",)) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.mark.parametrize("name", device_checks.CHECKS)
def test_the_stand_in_agrees_with_the_cpu_and_no_training_step_copies_to_the_host(with_stand_in, name, tmp_path):
    differences, steps, in_the_whole_run = with_stand_in(device_checks.check_on_the_stand_in, name, tmp_path)
    assert max(differences.values()) < 2e-3, differences
    assert len(steps) >= 2 * name.startswith(("classifier", "reconstruction"))
    assert in_the_whole_run > 0 and not any(steps), steps


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(tmp_path_factory):
    for name, check in device_checks.CHECKS.items():
        assert max(check("cuda", tmp_path_factory.mktemp("cuda")).values()) < device_checks.GPU_TOLERANCE, name


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("x + torch.ones(2, 2)", "same device"),
        ("x.numpy()", "to the host first"),
        ("x.double()", "no float64"),
        ("torch.linalg.eigh(x)", "not implemented"),
    ],
)
def test_the_stand_in_fails_as_a_gpu_would(with_stand_in, mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        with_stand_in(exec, f"import torch; x = torch.eye(2).to('standin'); {mistake}", {})
