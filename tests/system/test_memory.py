from types import SimpleNamespace

import psutil
import pytest

from mxtile.system import control_groups
from mxtile.system.memory import memory_bytes


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({}, 51200),
        ({"memory.max": "max", "memory/memory.limit_in_bytes": 2**63}, 51200),
        ({"memory.max": 4096}, 4096),
        ({"a/memory.high": 4096, "a/b/memory.max": 8000}, 4096),
        ({"a/b/memory.max": 900, "a/b/memory.current": 700, "a/b/memory.stat": "anon 200\ninactive_file 500"}, 700),
        ({"a/memory.max": 900, "a/memory.current": 1000}, 0),
        ({"c/memory.max": 1, "memory/a/memory.limit_in_bytes": 1}, 51200),
        (
            {
                "memory/c/memory.limit_in_bytes": 900,
                "memory/c/memory.usage_in_bytes": 700,
                "memory/c/memory.stat": "active_file 1\ntotal_active_file 300",
            },
            500,
        ),
    ],
)
def test_the_tightest_limit_counts_less_what_is_used(tmp_path, monkeypatch, files, left):
    for name, text in (files | {"own": "4:memory:/c/d\n1:cpu:/a\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(control_groups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(control_groups, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=51200))
    assert memory_bytes() == left
