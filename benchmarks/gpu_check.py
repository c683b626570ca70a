"""What to run first on a GPU: agreement with the CPU, two timings beside peers, and a large reconstruction.

    python benchmarks/gpu_check.py [--device cuda] [--small] [--only PART ...] [--out FOLDER]

All data are simulated. The rows go to gpu_check_CARD.csv after each part, so a part that fails costs no other.
"""

import argparse
import copy
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import mrcfile
import numpy as np
import torch
from measuring import RESULTS, card_name, median_seconds, write_results
from scipy.ndimage import gaussian_filter
from training_step import make_steps

from nuvit_hf import NUFFT, NUViTConfig, NUViTForImageClassification, polar_grid, workflows
from nuvit_hf.models.nufft import load_torchkbnufft
from nuvit_hf.train.hardware import choose_device

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from device_checks import CHECKS, GPU_TOLERANCE  # noqa: E402

Row = tuple[str, float, str, bool | None]  # what was measured, its value, the unit, and whether it passed


def agreement(device: torch.device, folder: Path, is_small: bool) -> Iterator[Row]:
    """Every command beside the same on the CPU."""
    for number, (name, check) in enumerate(CHECKS.items()):
        (own := folder / str(number)).mkdir()
        worst = max(check(str(device), own).values())
        yield name, worst, "relative difference", worst < GPU_TOLERANCE


def precision(device: torch.device, folder: Path, is_small: bool) -> Iterator[Row]:
    """The logits in bfloat16 and compiled, beside float32 on the CPU."""
    for kind in ("spectral", "wave_packets", "spokes"):
        config = NUViTConfig(token_kind=kind, image_size=32, hidden_size=96, num_hidden_layers=2, num_labels=10)
        model, images = NUViTForImageClassification(config).eval(), torch.randn(8, 1, 32, 32)
        there = copy.deepcopy(model).to(device)
        torch.compiler.reset()  # or the sizes in which the models differ would be taken to vary
        with torch.no_grad():
            expected = model(images).logits
            with torch.autocast(device.type, torch.bfloat16):
                found = {"bfloat16": there(images.to(device)).logits}
            compiled = torch.compile(there, fullgraph=True, backend="eager" if is_small else "inductor")
            found["torch.compile"] = compiled(images.to(device)).logits
        for name, logits in found.items():
            worst = float((logits.float().cpu() - expected).abs().max() / expected.abs().max())
            yield f"{name}: {kind}", worst, "relative difference", worst < GPU_TOLERANCE


def nufft(device: torch.device, folder: Path, is_small: bool) -> Iterator[Row]:
    """From n × n images to an n × n polar grid, beside torchkbnufft."""
    for size, batch in [(32, 8)] if is_small else [(32, 256), (128, 256), (256, 64)]:
        points, images = polar_grid(size, size), torch.randn(batch, size, size, device=device)
        ours, matrices = (NUFFT(points, (size, size), backend) for backend in ("auto", "torchkbnufft"))
        as_complex = images.to(torch.complex64)
        jobs = {"nuvit": partial(ours, images), "torchkbnufft's matrices": partial(matrices, as_complex)}
        found, expected = (job().flatten() for job in jobs.values())
        if device.type != "cpu":  # where its tables need TorchScript
            tables = load_torchkbnufft().KbNufft((size, size)).to(device)
            omega = points.reshape(-1, 2).T.contiguous().to(device)
            jobs["torchkbnufft's tables"] = partial(tables, as_complex[:, None], omega)
        difference = float((found - expected).norm() / expected.norm())
        yield f"size {size}: beside torchkbnufft", difference, "relative difference", difference < 0.01
        yield from _side_by_side(f"size {size}, batch {batch}", jobs, device)


def step(device: torch.device, folder: Path, is_small: bool) -> Iterator[Row]:
    """A training step of NUViT-S, with its processor, beside ViT-S."""
    batch = 2 if is_small else 256
    for name, dtype in {"float32": torch.float32, "bfloat16": torch.bfloat16}.items():
        yield from _side_by_side(f"{name}, batch {batch}", make_steps(batch, device, dtype)[1], device)


def reconstruction(device: torch.device, folder: Path, is_small: bool) -> Iterator[Row]:
    """`reconstruct` with its defaults, on four states of a made-up molecule with one lobe that moves."""
    count, box = (2000, 32) if is_small else (100_000, 128)
    atoms = np.random.default_rng(0).normal(0, 0.06, (600, 3)).clip(-0.15, 0.15)
    (folder / "states").mkdir()
    for state in range(4):
        lobe = 0.5 * atoms[:200] + 0.2 * np.array([0, np.cos(state / 2), np.sin(state / 2)])
        counts, _ = np.histogramdd(np.concatenate([atoms, lobe]), box, [(-0.5, 0.5)] * 3)
        mrcfile.write(folder / f"states/{state}.mrc", gaussian_filter(counts, 1).astype(np.float32), voxel_size=3.0)
    star = workflows.simulate_particles(folder / "states", folder / "particles", count=count, box_size=box, snr=0.1)
    start = time.perf_counter()
    results = workflows.reconstruct(star, folder / "run", device=device)
    name = f"{count} particles, box {box}"
    yield name, time.perf_counter() - start, "seconds", None
    evidence = results["evidence_standard_errors"]
    yield f"{name}: evidence of variability", evidence, "standard errors", evidence > results["evidence_needed"]
    if device.type == "cuda":
        yield f"{name}: peak memory", torch.cuda.max_memory_allocated(device) / 1e9, "GB", None


def _side_by_side(case: str, jobs: dict[str, Callable[[], object]], device: torch.device) -> Iterator[Row]:
    wait = torch.get_device_module(device).synchronize
    seconds = median_seconds({name: lambda job=job: (job(), wait()) for name, job in jobs.items()}, rounds=5)
    for name, taken in seconds.items():
        yield f"{case}: {name}", 1000 * taken, "ms", None
        if name != "nuvit":
            yield f"{case}: {name} over nuvit", taken / seconds["nuvit"], "ratio of times", None


PARTS = {part.__name__: part for part in (agreement, precision, nufft, step, reconstruction)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="small sizes, to try the script on a CPU")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    chosen, rows = choose_device(options.device), []
    for part in options.only:
        torch.manual_seed(0)
        if chosen.type == "cuda":
            torch.cuda.reset_peak_memory_stats(chosen)
        with TemporaryDirectory() as scratch:
            try:
                for measured, value, unit, passed in PARTS[part](chosen, Path(scratch), options.small):
                    rows.append({"part": part, "measured": measured, "value": value, "unit": unit, "passed": passed})
            except Exception as error:
                traceback.print_exc()
                rows.append({"part": part, "measured": repr(error)[:200], "value": None, "unit": "", "passed": False})
        write_results(f"gpu_check_{card_name(chosen)}", rows, update=True, device=chosen, folder=options.out)
    sys.exit(any(row["passed"] is False for row in rows))
