"""How many threads to use when the user does not say."""

import math
from pathlib import Path

from mxtile.system.control_groups import CGROUP_ROOT, OWN_CGROUPS, control_groups
from mxtile.system.cpu_info import allowed_cpus, read_words, strong_cores

FEW_THREADS, MOST_THREADS = 4, 1024


def cpu_quota(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS) -> float:
    """The tightest CPU quota on this process's control group and its parents, in cores."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = [
        [word for name in files for word in read_words(group / name)] for group in control_groups("cpu", root, own)
    ]
    set_limits = [limit for limit in limits if len(limit) == 2 and all(word.isdigit() for word in limit)]
    return min((int(quota) / int(period) for quota, period in set_limits), default=math.inf)


def default_threads() -> int:
    """One for each strong core that affinity allows, or fewer under a container's quota.

    A core's second hardware thread shares its multipliers, but helps to keep memory busy where cores are few.
    """
    cores = strong_cores(allowed_cpus())
    return max(1, int(min(max(len(cores), min(sum(cores), FEW_THREADS)), cpu_quota())))
