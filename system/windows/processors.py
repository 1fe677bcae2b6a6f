"""The cores and caches of every processor group. Processor n of group g has the number 64 g + n."""

import ctypes
import struct
import sys
from collections.abc import Collection, Iterator
from typing import NamedTuple

CORE, CACHE, ALL_RELATIONS = 0, 2, 0xFFFF
GROUP_SIZE = 64


class Core(NamedTuple):
    cpus: frozenset[int]
    efficiency_class: int
    """Higher for a faster kind of core."""


class Cache(NamedTuple):
    cpus: frozenset[int]
    level: int
    size: int


def _cpus(record: bytes, offset: int, groups: int) -> frozenset[int]:
    masks = struct.iter_unpack("<QH6x", record[offset : offset + 16 * max(groups, 1)])
    return frozenset(GROUP_SIZE * group + n for mask, group in masks for n in range(GROUP_SIZE) if mask >> n & 1)


def parse(data: bytes) -> Iterator[Core | Cache]:
    """Reads SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX records."""
    while data:
        relation, length = struct.unpack_from("<II", data)
        record, data = data[8:length], data[length:]
        if relation == CORE:
            efficiency_class, groups = struct.unpack_from("<xB20xH", record)
            yield Core(_cpus(record, 24, groups), efficiency_class)
        elif relation == CACHE:
            level, size, groups = struct.unpack_from("<B3xI22xH", record)
            yield Cache(_cpus(record, 32, groups), level, size)


def strong_cores(parts: Collection[Core | Cache], cpus: Collection[int], machine: str) -> list[int]:
    """Windows ranks the kinds of core without saying how far apart they are.

    Arm's slowest kind is skipped. Intel's efficiency cores are kept, except the low-power ones, which have no L3.
    """
    cores = [part for part in parts if isinstance(part, Core) and part.cpus.intersection(cpus)]
    if machine == "aarch64":
        slowest = min((core.efficiency_class for core in cores), default=0)
        strong = [core for core in cores if core.efficiency_class > slowest]
    else:
        cached = {cpu for part in parts if isinstance(part, Cache) and part.level == 3 for cpu in part.cpus}
        strong = [core for core in cores if core.cpus & cached]
    return [len(core.cpus.intersection(cpus)) for core in strong or cores]


if sys.platform == "win32":
    import winreg

    from mxtile.system.windows.api import OWN_PROCESS, kernel32, require

    def host_parts() -> list[Core | Cache]:
        size = ctypes.c_uint32()
        kernel32.GetLogicalProcessorInformationEx(ALL_RELATIONS, None, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        require(kernel32.GetLogicalProcessorInformationEx(ALL_RELATIONS, data, ctypes.byref(size)))
        return list(parse(data.raw[: size.value]))

    def allowed_cpus() -> set[int]:
        """A process that has an affinity stays in one group. Any other may use them all."""
        own, whole, place = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.create_string_buffer(16)
        require(kernel32.GetProcessAffinityMask(OWN_PROCESS, ctypes.byref(own), ctypes.byref(whole)))
        if own.value in (0, whole.value):
            return {cpu for part in host_parts() if isinstance(part, Core) for cpu in part.cpus}
        require(kernel32.GetThreadGroupAffinity(ctypes.c_void_p(-2), place))  # of this thread
        return set(_cpus(struct.pack("<Q", own.value) + place.raw[8:], 0, 1))

    def cpu_name() -> str:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            name, model = (str(winreg.QueryValueEx(key, value)[0]) for value in ("ProcessorNameString", "Identifier"))
        return f"{name.strip()} ({model})"
