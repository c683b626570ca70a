"""What the benchmarks share: taking turns at the clock, measuring a command, and writing a results file."""

import csv
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from nuvit_hf.models.devices import Device
from nuvit_hf.train.hardware import describe_hardware

RESULTS = Path(__file__).parent / "results"

# A process inherits the peak memory of the one that starts it, so a small one does that.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def median_seconds(jobs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Time the jobs in turn, so that a change in the machine's speed falls on all alike. Each is warmed up first."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def run_measured(command: Sequence[object]) -> dict[str, float]:
    """Run a command, and return its wall and CPU seconds and its peak memory. Needs Linux."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _LAUNCHER, *map(str, command)])
    cpu_seconds, peak_kib = map(float, output.split()[-2:])
    return {"seconds": time.perf_counter() - start, "cpu_seconds": cpu_seconds, "peak_gb": peak_kib * 1024 / 1e9}


def card_name(device: Device) -> str:
    """Name a GPU as part of a file's name."""
    return re.sub(r"\W+", "_", describe_hardware(device).lower()).strip("_")


def write_results(
    name: str,
    rows: Sequence[Mapping[str, object]],
    update: bool = False,
    device: Device = "cpu",
    folder: Path = RESULTS,
) -> None:
    """Print the rows and write them to `NAME.csv`, with the hardware that they were measured on.

    With `update`, the file keeps those of its rows whose first cell is not among the new ones'.
    """
    hardware = describe_hardware(device)
    folder.mkdir(parents=True, exist_ok=True)
    path, first = folder / f"{name}.csv", next(iter(rows[0]))
    old = list(csv.DictReader(path.read_text().splitlines())) if update and path.exists() else []
    replaced = {str(row[first]) for row in rows}
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "hardware"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for row in old if row[first] not in replaced)
        for row in rows:
            shown = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in row.items()}
            writer.writerow({**shown, "hardware": hardware})
    print(path.read_text())
