"""The NUFFT beside torchkbnufft and FINUFFT, from an n × n image to an n × n polar grid, and its adjoint."""

import time

import finufft
import numpy as np
import torch
from measuring import median_seconds, write_results

from nuvit_hf import NUFFT, polar_grid

CASES = [
    *((size, batch, "real") for size, batch in [(128, 64), (32, 64), (256, 64), (512, 16), (128, 1)]),
    (128, 64, "complex"),
    (128, 64, "adjoint"),
    (512, 16, "adjoint"),
]
CHECKED_POINTS = 200
IDLE_SECONDS = 0.05  # lets one library's threads stop spinning before the next is timed


def compare(size: int, batch: int, kind: str) -> list[dict[str, object]]:
    is_adjoint, points = kind == "adjoint", polar_grid(size, size, full_turn=kind != "real")
    inputs = torch.randn(batch, size, size, dtype=torch.float32 if kind == "real" else torch.complex64)
    # The peers take only complex input. The conversion and all planning are left off their clocks.
    theirs, omega = inputs.to(torch.complex64).flatten(1 if is_adjoint else 2), points.reshape(-1, 2).T.contiguous()
    ours, papers = (NUFFT(points, (size, size), backend) for backend in ("auto", "torchkbnufft"))
    tolerance, sign = 1e-5 if size <= 128 else 1e-4, 1 if is_adjoint else -1  # FINUFFT refuses less for large images
    plan = finufft.Plan(
        1 if is_adjoint else 2, (size, size), batch, tolerance, sign, "complex64", nthreads=torch.get_num_threads()
    )
    plan.setpts(*omega.numpy())
    jobs = {
        "nuvit": lambda: ours.adjoint(inputs) if is_adjoint else ours(inputs),
        "finufft": lambda: plan.execute(theirs.numpy()),
        "torchkbnufft": lambda: papers.adjoint(inputs) if is_adjoint else papers(theirs),
    }
    checked = np.random.default_rng(0).choice(size**2, min(CHECKED_POINTS, size**2), replace=False)
    pixels, frequencies = np.indices((size, size)).reshape(2, -1).T - size // 2, omega.T.double().numpy()
    outputs, summed = (pixels, frequencies) if is_adjoint else (frequencies, pixels)
    exact = np.array([np.exp(sign * 1j * (summed @ x)) @ inputs[0].numpy().ravel() for x in outputs[checked]])

    seconds = {}
    for name, job in jobs.items():
        time.sleep(IDLE_SECONDS)
        seconds |= median_seconds({name: job}, rounds=3 if size > 128 else 15)
    return [
        {
            "size": size,
            "batch": batch,
            "input": kind,
            "library": name,
            "ms_per_image": 1e3 * seconds[name] / batch,
            "times_nuvit": seconds[name] / seconds["nuvit"],
            "relative_error": np.linalg.norm(np.asarray(job()).reshape(batch, -1)[0, checked] - exact)
            / np.linalg.norm(exact),
        }
        for name, job in jobs.items()
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    write_results("nufft", [row for case in CASES for row in compare(*case)])
