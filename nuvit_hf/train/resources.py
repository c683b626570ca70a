"""Whether a job's memory and disk are there, before it starts."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from nuvit_hf.io.errors import OutOfMemoryError
from nuvit_hf.io.files import free_disk
from nuvit_hf.io.run_records import ResumableError

_CGROUPS = Path("/sys/fs/cgroup")


class Needs(NamedTuple):
    """The most that a job takes, in GB. `mapped` is a part of `memory` that can be read from its files instead."""

    memory: float
    disk: float
    mapped: float = 0.0

    def __str__(self) -> str:
        return f"up to {self.memory:,.1f} GB of memory and {max(self.disk, 0.1):,.1f} GB of disk"

    def require(self, out: Path, device: torch.device, advice: str) -> None:
        """Stop unless this fits in the machine and on the disk of `out`, where some of it may be written already."""
        free = free_disk(out) / 1e9
        room = free + sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) / 1e9
        if self.disk > room:
            raise ResumableError(
                f"{out} needs up to {self.disk:,.1f} GB, but its disk has room for {room:,.1f} GB. "
                f"Choose an --out on another disk. Or: {advice}"
            )
        if device.type == "cpu" and (needed := self.memory - self.mapped) > (limit := memory_limit() / 1e9):
            raise OutOfMemoryError(
                f"This needs up to {needed:,.1f} GB of memory, but can get {limit:,.1f} GB. {advice}"
            )


def memory_limit() -> int:
    """Return the bytes that this process can hold: what the machine has free, within any limits on the process."""
    process = psutil.Process()
    limits = [process.memory_info().rss + psutil.virtual_memory().available + psutil.swap_memory().free]
    if hasattr(psutil, "RLIMIT_AS"):
        limits += [process.rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits + _cgroup_limits() if limit > 0)


def _cgroup_limits() -> list[int]:
    """Return the limits that a container or a cluster's scheduler has set, in either version of Linux's cgroups."""
    limits = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for folder in (own := Path(group.lstrip("/")), *own.parents):
                with suppress(OSError, ValueError):  # no such limit, or "max"
                    limits.append(int((_CGROUPS / controllers / folder / name).read_text()))
    return limits


def release_freed_memory() -> None:
    """Hand freed memory back to the system. glibc keeps it, and often cannot fit the next large map into it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
