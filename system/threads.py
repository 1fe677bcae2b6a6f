"""How many threads to use when the user does not say."""

from mxtile.system.control_groups import cpu_quota
from mxtile.system.cpu_info import allowed_cpus, strong_cores

FEW_THREADS, MOST_THREADS = 4, 1024


def default_threads() -> int:
    """One for each strong core that affinity allows, or fewer under a container's quota.

    A core's second hardware thread shares its multipliers, but helps to keep memory busy where cores are few.
    """
    cores = strong_cores(allowed_cpus())
    return max(1, int(min(max(len(cores), min(sum(cores), FEW_THREADS)), cpu_quota())))
