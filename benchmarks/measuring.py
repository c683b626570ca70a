"""What the benchmarks share: taking turns at the clock, and writing a results file."""

import csv
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time the jobs in turn, so that a change in the machine's speed falls on all alike. Each is warmed up first."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def write_results(name: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Print the rows and write them to `results/NAME.csv`, with the hardware that they were measured on."""
    hardware = f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, {torch.get_num_threads()} threads"
    path = Path(__file__).parent / "results" / f"{name}.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "hardware"], lineterminator="\n")
        writer.writeheader()
        for row in rows:
            shown = {key: float(f"{value:.3g}") if isinstance(value, float) else value for key, value in row.items()}
            writer.writerow({**shown, "hardware": hardware})
    print(path.read_text())
