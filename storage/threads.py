"""Keeps a container within its CPU quota. OpenMP counts the host's cores, and throttled threads wait for each other."""

import os
from contextlib import suppress
from pathlib import Path


def cpu_quota(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """In whole CPUs, and at least one: the lowest along this process's cgroups, of either version."""
    folders, quotas = [groups, groups / "cpu"], []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [groups / ("cpu" if controllers else "") / part for part in (own, *own.parents)]
    for folder in folders:
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(OSError, ValueError):  # no quota is written as "max" or -1
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                quotas += [max(1, quota // period)] if quota > 0 else []
    return min(quotas, default=None)


def limit_threads() -> None:
    """Call it before torch is imported. What the operator has set stays."""
    if (quota := cpu_quota()) and quota < len(os.sched_getaffinity(0)):
        for variable in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
            os.environ.setdefault(variable, str(quota))
