"""The NUFFT beside torchkbnufft and FINUFFT, from an n × n image to an n × n polar grid."""

import time

import finufft
import numpy as np
import torch
import torchkbnufft
from measuring import median_seconds, write_results

from nuvit_hf import NUFFT, polar_grid

# size, batch, complex input
CASES = [(128, 64, False), (32, 64, False), (256, 64, False), (512, 16, False), (128, 1, False), (128, 64, True)]
CHECKED_POINTS = 2000
IDLE_SECONDS = 0.05  # lets one library's threads stop spinning before the next is timed


def compare(size: int, batch: int, is_complex: bool) -> list[dict[str, object]]:
    points = polar_grid(size, size, full_turn=is_complex).reshape(-1, 2)
    images = torch.randn(batch, size, size, dtype=torch.complex64 if is_complex else torch.float32)
    # The peers take only complex input. The conversion and all planning are left off their clocks.
    as_complex, omega = images.to(torch.complex64), points.T.contiguous()
    ours, tables = NUFFT(points.reshape(size, size, 2), (size, size)), torchkbnufft.KbNufft((size, size))
    tolerance = 1e-5 if size <= 128 else 1e-4  # FINUFFT refuses less for large images in single precision
    plan = finufft.Plan(2, (size, size), batch, tolerance, -1, "complex64", nthreads=torch.get_num_threads())
    plan.setpts(*omega.numpy())
    jobs = {
        "nuvit": lambda: ours(images),
        "finufft": lambda: plan.execute(as_complex.numpy()),
        "torchkbnufft": lambda: tables(as_complex[:, None], omega),
    }
    checked = np.random.default_rng(0).choice(size**2, min(CHECKED_POINTS, size**2), replace=False)
    along_y, along_x = (np.exp(-1j * np.outer(k, np.arange(size) - size // 2)) for k in omega[:, checked].double())
    exact = np.einsum("py,yx,px->p", along_y, images[0].numpy(), along_x, optimize=True)

    seconds = {}
    for name, job in jobs.items():
        time.sleep(IDLE_SECONDS)
        seconds |= median_seconds({name: job}, rounds=3 if size > 128 else 15)
    return [
        {
            "size": size,
            "batch": batch,
            "input": "complex" if is_complex else "real",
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
