"""How much memory there is to plan with."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
MEMORY_INFO = Path("/proc/meminfo")


def memory_bytes(limits: Iterable[Path] = CONTAINER_LIMITS, info: Path = MEMORY_INFO) -> int:
    """What other programs leave of the machine's, where the system says; less under a container's limit."""
    least = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if available := re.search(r"^MemAvailable:\s*(\d+) kB", info.read_text(), re.MULTILINE):
            least = int(available[1]) << 10
    for path in limits:
        with suppress(OSError, ValueError):
            least = min(least, int(path.read_text()))
    return least
