import sys

import pytest

from mxtile.system.cpu_info import cache_bytes, strong_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="describes Linux's /sys")


def describe(root, cpus):
    for cpu, files in enumerate(cpus):
        for name, text in files.items():
            (root / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / f"cpu{cpu}" / name).write_text(f"{text}\n")
    return root


def cpu(siblings, megahertz=3000, capacity=1024):
    return {
        "topology/thread_siblings_list": siblings,
        "cpufreq/cpuinfo_max_freq": 1000 * megahertz,
        "cpu_capacity": capacity,
    }


SMT = [cpu(f"{n % 3},{n % 3 + 3}") for n in range(6)]


@pytest.mark.parametrize(
    ("cpus", "allowed", "cores"),
    [
        pytest.param(SMT, range(6), [2, 2, 2], id="SMT"),
        pytest.param(SMT, [0, 1, 3], [2, 1], id="part of it"),
        pytest.param(
            [cpu("0-1", 4800), cpu("0-1", 4800), cpu(2, 3800), cpu(3, 2500)], range(4), [2, 1], id="P, E, LP-E"
        ),
        pytest.param(
            [cpu(n, 1800 + n // 2 * 600, 400 + n // 2 * 624) for n in range(4)], range(4), [1, 1], id="big.LITTLE"
        ),
        pytest.param(
            [cpu(n, 1800, 400 + n // 2 * 624) for n in range(4)], [0, 1], [1, 1], id="only little cores allowed"
        ),
        pytest.param([], range(3), [1, 1, 1], id="nothing known"),
    ],
)
def test_strong_cores(tmp_path, cpus, allowed, cores):
    assert strong_cores(allowed, describe(tmp_path, cpus)) == cores


def test_a_shared_cache_counts_once(tmp_path):
    shared = {"cache/index3/size": "8192K", "cache/index3/shared_cpu_list": "0-1"}
    cpus = [shared | {"cache/index2/size": "512K", "cache/index2/shared_cpu_list": n} for n in range(2)]
    assert cache_bytes(describe(tmp_path, cpus)) == 9 << 20
    assert cache_bytes(tmp_path / "absent") == 0
