"""How much memory there is to plan with."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def memory_bytes(limits: Iterable[Path] = CONTAINER_LIMITS) -> int:
    """The machine's, or less under a container's limit."""
    least = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in limits:
        with suppress(OSError, ValueError):
            least = min(least, int(path.read_text()))
    return least
