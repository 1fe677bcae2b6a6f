"""The limits that Linux's control groups put on this process, as in a container."""

import math
from collections.abc import Iterator
from pathlib import Path

from mxtile.system.cpu_info import read_words

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, in cgroup v2 and v1. In a container some do not exist."""
    groups = {CGROUP_ROOT: Path(), CGROUP_ROOT / controller: Path()}
    for line in read_words(OWN_CGROUPS):
        controllers, _, group = line.partition(":")[2].partition(":/")
        if not controllers or controller in controllers.split(","):
            groups[CGROUP_ROOT / controller if controllers else CGROUP_ROOT] = Path(group)
    return [top / folder for top, group in groups.items() for folder in (group, *group.parents)]


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in these files, without the `max` or -1 that stands for no limit."""
    return [int(word) for name in names for word in read_words(group / name) if word.isdecimal()]


def cpu_quota() -> float:
    """The tightest CPU quota, in cores."""
    limits = (_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu"))
    return min((limit[0] / limit[1] for limit in limits if len(limit) == 2), default=math.inf)


def memory_headrooms() -> Iterator[int]:
    """The bytes left under each memory limit. The page cache is reclaimable, so it does not count as used."""
    for group in _groups("memory"):
        words = read_words(group / "memory.stat")
        stat = {key: int(value) for key, value in zip(words[::2], words[1::2], strict=False) if value.isdecimal()}
        cached = sum(stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file"))
        used = max(0, sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cached)
        for limit in _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            yield max(0, limit - used)
