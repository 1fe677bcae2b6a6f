"""What the operating system says about the CPU: its name, its target triple, its cores and its caches."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path

from mxtile.system.errors import MxtileError

if sys.platform == "win32":
    from mxtile.system.windows import processors

CPU_ROOT = Path("/sys/devices/system/cpu")
CPU_INFO = Path("/proc/cpuinfo")
WEAKEST_SHARE = 0.55
"""Cores under this share of the best capacity or clock are skipped: Arm's little and Intel's low-power cores."""


def read_words(path: Path) -> list[str]:
    """The file's whitespace-separated words; empty if it cannot be read."""
    try:
        return path.read_text("utf-8", "replace").split()
    except OSError:
        return []


def _sysctl(name: str) -> str:
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, encoding="utf-8").stdout.strip()


def cpu_name() -> str:
    if sys.platform == "win32":
        return processors.cpu_name()
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    text = CPU_INFO.read_text("utf-8", "replace") if CPU_INFO.exists() else ""
    keys = ("model name", "cpu family", "model", "CPU implementer", "CPU part")
    found = {key: match[1].strip() for key in keys if (match := re.search(rf"^{key}\s*:(.*)", text, re.MULTILINE))}
    name = found.pop("model name", platform.machine())
    # A virtual machine often has a name that fits several generations, and an Arm has none.
    return f"{name} ({', '.join(f'{key} {value}' for key, value in found.items())})" if found else name


def host_machine() -> str:
    """This CPU's family, as zig spells it."""
    # On Windows, `platform` names the computer's CPU even to a Python that it emulates.
    machine = (sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()).lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def triple_for(machine: str) -> str:
    """The target triple for this operating system on a CPU of that family."""
    if sys.platform == "darwin":
        return f"{machine}-macos"
    if sys.platform == "linux":
        return f"{machine}-linux-gnu.2.17"
    if sys.platform == "win32":
        return f"{machine}-windows-gnu"
    raise MxtileError(f"the kernels build on Linux, macOS and Windows, and this is {sys.platform}")


def allowed_cpus() -> set[int]:
    if sys.platform == "win32":
        return processors.allowed_cpus()
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _strong(cpus: Collection[int], root: Path) -> Collection[int]:
    for measure in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        words = {cpu: "".join(read_words(root / f"cpu{cpu}" / measure)) for cpu in cpus}
        if all(word.isdecimal() for word in words.values()) and len(set(words.values())) > 1:
            best = max(map(int, words.values()))
            return [cpu for cpu in cpus if int(words[cpu]) >= WEAKEST_SHARE * best]
    return cpus


def strong_cores(cpus: Collection[int], root: Path = CPU_ROOT) -> list[int]:
    """The number of hardware threads among `cpus` on each core that is not far slower than the fastest."""
    if sys.platform == "win32":
        return processors.strong_cores(processors.host_parts(), cpus, host_machine())
    if sys.platform == "darwin":
        count = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
        return [1] * (int(count) if count.isdecimal() else len(cpus))
    cores = [
        "".join(read_words(root / f"cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in _strong(cpus, root)
    ]
    return [cores.count(core) for core in dict.fromkeys(cores)]


def cache_bytes(root: Path = CPU_ROOT) -> int:
    """The total size of all cache levels of all CPUs, or 0 if the system does not report it."""
    if sys.platform == "win32":
        return sum(part.size for part in processors.host_parts() if isinstance(part, processors.Cache))
    sizes = {
        (index.name, *read_words(index / "shared_cpu_list")): "".join(read_words(index / "size"))
        for index in root.glob("cpu[0-9]*/cache/index[0-9]*")
    }
    return sum(int(size[:-1]) << 10 for size in sizes.values() if re.fullmatch(r"\d+K", size))
