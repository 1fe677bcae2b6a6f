"""How many threads to use when the user does not say, and threads with a stack of a given size."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from mxtile.system.control_groups import cpu_quota
from mxtile.system.cpu_info import allowed_cpus, strong_cores

FEW_THREADS, MOST_THREADS = 4, 1024

T = TypeVar("T")
_stack_size_lock = threading.Lock()


def default_threads() -> int:
    """One for each strong core that affinity allows, or fewer under a container's quota.

    A core's second hardware thread shares its multipliers, but helps to keep memory busy where cores are few.
    """
    cores = strong_cores(allowed_cpus())
    return max(1, int(min(max(len(cores), min(sum(cores), FEW_THREADS)), cpu_quota())))


def with_stack(size: int, function: Callable[[], T]) -> T:
    """Calls `function` on a stack of `size` bytes. Windows gives a thread 2 to 4 MB by default, and never less."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(size)
            try:
                call = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return call.result()
