"""How many CPUs this process may really use. In a container, that is not how many the host has."""

import os
from pathlib import Path, PurePosixPath


def available_cpus(root: Path = Path("/")) -> int:
    """The affinity mask, cut to the tightest cgroup quota. It rounds down: throttling stalls requests."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for group in _groups(root) if (quota := _quota(group))]
    return max(1, int(min([cpus, *quotas])))


def _groups(root: Path) -> list[Path]:
    """This process's cgroups and their ancestors, any of which may hold the limit."""
    mount = root / "sys/fs/cgroup"
    groups = [mount, mount / "cpu"]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = PurePosixPath(place.lstrip("/"))
            groups += [mount / controllers / group for group in (own, *own.parents)]
    return groups


def _quota(group: Path) -> float | None:
    second_version = _text(group / "cpu.max").split()
    quota, period = second_version or (_text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us"))
    return int(quota) / int(period) if quota.isdigit() and period.isdigit() else None  # not "max" or -1


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
