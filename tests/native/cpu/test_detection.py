"""Which target a CPU gets."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from mxtile.native.backends import select_backend
from mxtile.native.cpu import targets
from mxtile.native.cpu.read_pattern import host_read_pattern
from mxtile.native.cpu.targets import NEON_DOTPROD, feature_names, host_features, probe_artifact
from mxtile.native.library import load
from tests.native.cpu.qemu import guest_command

KERNEL_FLAGS = {
    "avx2": "avx2 fma f16c bmi1 bmi2 movbe abm",
    "avxvnni": "avx_vnni",
    "avx512": "avx512f avx512dq avx512cd avx512bw avx512vl",
    "avx512vnni": "avx512_vnni",
    "avx512vbmi": "avx512vbmi",
    "avx512bf16": "avx512_bf16",
    "dotprod": "asimddp",
    "i8mm": "i8mm",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_detection_agrees_with_the_kernel():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert host_features() == {name for name, needed in KERNEL_FLAGS.items() if flags >= set(needed.split())}


BASIC, LZCNT, AVX2, AVX512 = 0x38401000, 0x20, 0x128, 0xD0030128
VNNI, VBMI, AVXVNNI, BF16 = 0x800, 0x2, 0x10, 0x20
SAVES_XMM, SAVES_YMM, SAVES_ZMM = 0x03, 0x07, 0xE7


@pytest.mark.parametrize(
    ("leaf_7_b", "leaf_7_c", "leaf_7_1_a", "saved", "wanted"),
    [
        pytest.param(0, 0, 0, SAVES_YMM, "scalar", id="AVX alone"),
        pytest.param(AVX2, 0, 0, SAVES_YMM, "avx2", id="Haswell"),
        pytest.param(AVX2, 0, AVXVNNI, SAVES_YMM, "avxvnni", id="Alder Lake"),
        pytest.param(AVX2 | 0x10010000, 0, 0, SAVES_ZMM, "avx2", id="Knights Landing"),
        pytest.param(AVX512, 0, 0, SAVES_ZMM, "avx512-bw", id="Skylake-X"),
        pytest.param(AVX512, VBMI, 0, SAVES_ZMM, "avx512-bw", id="Cannon Lake"),
        pytest.param(AVX512, VNNI, BF16, SAVES_ZMM, "avx512-vnni", id="Cooper Lake"),
        pytest.param(AVX512, VNNI | VBMI, BF16, SAVES_ZMM, "avx512-vbmi", id="Zen 4"),
        pytest.param(AVX512, VNNI | VBMI, AVXVNNI | BF16, SAVES_YMM, "avxvnni", id="a system that saves no ZMM"),
        pytest.param(AVX512, VNNI | VBMI, AVXVNNI | BF16, SAVES_XMM, "scalar", id="a system that saves no YMM"),
    ],
)
def test_x86_cpus(monkeypatch, leaf_7_b, leaf_7_c, leaf_7_1_a, saved, wanted):
    bits = load(probe_artifact()).lib.mx_x86_features((BASIC, LZCNT, leaf_7_b, leaf_7_c, leaf_7_1_a, saved))
    monkeypatch.setattr(targets, "host_features", lambda: feature_names(bits))
    assert select_backend(activation_dtype="fp8").target_name == targets.best_cpu_target().name == wanted


@pytest.mark.foreign
@pytest.mark.parametrize(("cpu", "wanted"), [("neoverse-n1", "neon-dotprod"), ("max", "neon-i8mm")])
def test_arm_cpus(monkeypatch, cpu, wanted):
    bits = int(subprocess.run(guest_command(NEON_DOTPROD, cpu), capture_output=True, check=True).stdout)
    monkeypatch.setattr(targets, "host_features", lambda: feature_names(bits))
    assert select_backend(activation_dtype="fp8").target_name == wanted


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_amd_family_agrees_with_the_kernel():
    found = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", Path("/proc/cpuinfo").read_text())
    family = int(found[1]) if found else 0
    assert load(probe_artifact()).lib.mx_amd_family() == family
    assert host_read_pattern().streams == (1 if family >= 26 else 4)
