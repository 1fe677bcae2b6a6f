import math

import pytest

from mxtile.system import control_groups, threads


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, files, cores):
    for name, text in (files | {"own": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(control_groups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(control_groups, "OWN_CGROUPS", tmp_path / "own")
    assert control_groups.cpu_quota() == cores


@pytest.mark.parametrize(
    ("cores", "quota", "wanted"),
    [
        ([1] * 6, math.inf, 6),
        ([1] * 6, 4.5, 4),
        ([1] * 6, 0.2, 1),
        ([2] * 8, math.inf, 8),
        ([2] * 3, 9, 4),
        ([2], 9, 2),
    ],
)
def test_the_default(monkeypatch, cores, quota, wanted):
    monkeypatch.setattr(threads, "strong_cores", lambda _: cores)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads.default_threads() == wanted
