"""Windows' account of processors, from records that are laid out as winnt.h has them."""

import ctypes
from ctypes import c_uint8, c_uint16, c_uint32, c_uint64

import pytest

from mxtile.system.windows.processors import Cache, Core, parse, strong_cores


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


AFFINITY = struct(Mask=c_uint64, Group=c_uint16, Reserved=c_uint16 * 3)
PROCESSOR = struct(Flags=c_uint8, EfficiencyClass=c_uint8, Reserved=c_uint8 * 20, GroupCount=c_uint16, Mask=AFFINITY)
CACHE = struct(
    Level=c_uint8,
    Associativity=c_uint8,
    LineSize=c_uint16,
    CacheSize=c_uint32,
    Type=c_uint32,
    Reserved=c_uint8 * 18,
    GroupCount=c_uint16,
    Mask=AFFINITY,
)


def record(relation, body):
    return bytes(c_uint32(relation)) + bytes(c_uint32(8 + len(bytes(body)))) + bytes(body)


def test_cores_and_caches_of_every_group_are_read():
    data = (
        record(0, PROCESSOR(EfficiencyClass=1, GroupCount=1, Mask=AFFINITY(3 << 62, 0)))
        + record(3, PROCESSOR(GroupCount=1, Mask=AFFINITY(255, 0)))  # a package
        + record(0, PROCESSOR(GroupCount=1, Mask=AFFINITY(4, 1)))
        + record(2, CACHE(Level=3, CacheSize=32 << 20, GroupCount=1, Mask=AFFINITY(5, 1)))
        + record(2, CACHE(Level=2, CacheSize=1 << 20, Mask=AFFINITY(1, 0)))  # Older systems leave the count at 0.
    )
    assert list(parse(data)) == [
        Core({62, 63}, 1),
        Core({66}, 0),
        Cache({64, 66}, 3, 32 << 20),
        Cache({0}, 2, 1 << 20),
    ]


HYBRID = [Core(frozenset(cpus), kind) for cpus, kind in [({0, 1}, 1), ({2}, 0), ({3}, 0)]]
L3 = Cache(frozenset({0, 1, 2}), 3, 1)


@pytest.mark.parametrize(
    ("parts", "allowed", "machine", "cores"),
    [
        pytest.param([*HYBRID, L3], range(4), "x86_64", [2, 1], id="P, E, LP-E"),
        pytest.param([*HYBRID, L3], [1, 3], "x86_64", [1], id="part of it"),
        pytest.param(HYBRID, range(4), "x86_64", [2, 1, 1], id="no L3"),
        pytest.param([*HYBRID, L3], range(4), "aarch64", [2], id="big.LITTLE"),
        pytest.param(HYBRID, [2, 3], "aarch64", [1, 1], id="only little cores allowed"),
    ],
)
def test_strong_cores(parts, allowed, machine, cores):
    assert strong_cores(parts, allowed, machine) == cores
