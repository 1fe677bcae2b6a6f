import sys
from pathlib import Path

import pytest

from mxtile.formats.errors import MxtileError
from mxtile.native.backends import select_backend
from mxtile.native.cpu.targets import AVX2, CpuTarget


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_kernel():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert AVX2.runs_here() == (flags >= {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})


def test_a_back_end_that_cannot_run_is_an_error_and_auto_passes_it_over(monkeypatch):
    monkeypatch.setattr(CpuTarget, "runs_here", lambda self: self.probe is None)
    with pytest.raises(MxtileError, match="lacks AVX2"):
        select_backend("avx2")
    assert select_backend("auto").name != "avx2"


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(MxtileError, match=r"no abacus back end.*scalar"):
        select_backend("abacus")
