"""How many threads to use when the user does not say."""

import math
import os
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def cpu_quota(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS) -> float:
    """The tightest CPU quota on this process's control group and its parents, in cores."""
    unified = Path(next((line[4:] for line in _words(own) if line.startswith("0::/")), ""))
    limits = [_words(root / group / "cpu.max") for group in (unified, *unified.parents)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    set_limits = [limit for limit in limits if len(limit) == 2 and all(word.isdigit() for word in limit)]
    return min((int(quota) / int(period) for quota, period in set_limits), default=math.inf)


def default_threads() -> int:
    """The CPUs that affinity allows, or fewer under a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, cpu_quota())))
