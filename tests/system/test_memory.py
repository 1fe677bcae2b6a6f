import pytest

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
def test_the_tightest_limit_counts_less_what_is_used(tmp_path, files, left):
    system = {"own": "4:memory:/c/d\n1:cpu:/a\n0::/a/b", "info": "MemTotal: 99 kB\nMemAvailable:  50 kB"}
    for name, text in (files | system).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory_bytes(tmp_path, tmp_path / "own", tmp_path / "info") == left


def test_a_system_that_says_nothing_keeps_a_third(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 3000, "SC_PAGE_SIZE": 16384}.get)
    assert memory_bytes(tmp_path, tmp_path / "absent", tmp_path / "absent") == 2000 * 16384
