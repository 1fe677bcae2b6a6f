"""Finds the control groups whose limits bind this process."""

from pathlib import Path

from mxtile.system.cpu_info import read_words

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def control_groups(controller: str, root: Path, own: Path) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, in cgroup v2 and v1. In a container some do not exist."""
    groups = {root: Path(), root / controller: Path()}
    for line in read_words(own):
        controllers, _, group = line.partition(":")[2].partition(":/")
        if not controllers or controller in controllers.split(","):
            groups[root / controller if controllers else root] = Path(group)
    return [top / folder for top, group in groups.items() for folder in (group, *group.parents)]
