"""How much memory there is to plan with."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mxtile.system.control_groups import CGROUP_ROOT, OWN_CGROUPS, control_groups
from mxtile.system.cpu_info import read_words

MEMORY_INFO = Path("/proc/meminfo")
ASSUMED_SHARE = 2 / 3
"""The share of installed memory assumed to be available where the system does not report it, as on macOS."""
LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
USES = ("memory.current", "memory.usage_in_bytes")


def _numbers(folder: Path, names: tuple[str, ...]) -> Iterator[int]:
    return (int(word) for name in names for word in read_words(folder / name) if word.isdecimal())


def _headroom(group: Path) -> Iterator[int]:
    """The bytes left under each of a cgroup's limits. The page cache is reclaimable, so it does not count as used."""
    words = read_words(group / "memory.stat")
    stat = {key: int(value) for key, value in zip(words[::2], words[1::2], strict=False) if value.isdecimal()}
    cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
    used = max(0, sum(_numbers(group, USES)) - cached)
    return (max(0, limit - used) for limit in _numbers(group, LIMITS))


def memory_bytes(root: Path = CGROUP_ROOT, own: Path = OWN_CGROUPS, info: Path = MEMORY_INFO) -> int:
    """The machine's available memory, or less under the limit of a container or control group."""
    least = int(ASSUMED_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError):
        if available := re.search(r"^MemAvailable:\s*(\d+) kB", info.read_text(), re.MULTILINE):
            least = int(available[1]) << 10
    return min([least, *(room for group in control_groups("memory", root, own) for room in _headroom(group))])
