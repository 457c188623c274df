"""The limits that control groups put on this process, which the machine's own figures hide."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from fuser.runtime import _native
from fuser.runtime.process.interruptions import ignoring

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def cpu_quota() -> int:
    """How many threads can run without being throttled, or 0 if there is no quota."""
    shares = []
    for folder in _folders("cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                shares.append(math.ceil(quota / period))
    return min(shares, default=0)


def usable_cpus() -> int:
    cpus = _native.unbound_cpus() or len(os.sched_getaffinity(0))
    return min(cpus, cpu_quota() or cpus)


def memory_bytes() -> int:
    """The most memory that this process can have."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _folders("memory"):
        limits += _numbers(folder, "memory.max", "memory.limit_in_bytes")
    return min(limits)


def _folders(controller: str) -> Iterator[Path]:
    """The process's group and those above it. A container may see only the top one."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        # Version 2 has one tree, and names no controller.
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / each for each in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Leaves out `max` and -1, which stand for no limit."""
    words = (word for name in names for word in _text(folder / name).split())
    return [int(word) for word in words if word.isdecimal()]


def _text(path: Path) -> str:
    # Most are missing, and telling an error from a signal handler's takes a millisecond.
    with ignoring(OSError):
        return os.fsdecode(path.read_bytes()) if os.access(path, os.R_OK) else ""
    return ""
