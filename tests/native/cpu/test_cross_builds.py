"""The engine and its probe compile and link for other CPUs and systems. Nothing here runs them."""

import pytest

from mxtile.native.cpu.targets import AVX2, CPU_TARGETS, NEON_I8MM, SCALAR, probe_artifact
from mxtile.native.library import LIBRARY_FILE

ELF, MACH_O, PE = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ"


@pytest.mark.foreign
@pytest.mark.parametrize(
    ("triple", "target", "magic"),
    [
        *(("x86_64-linux-gnu.2.17", target, ELF) for target in CPU_TARGETS if target.machine == "x86_64"),
        ("aarch64-linux-gnu.2.17", SCALAR, ELF),
        ("x86_64-macos", AVX2, MACH_O),
        ("aarch64-macos", NEON_I8MM, MACH_O),
        ("x86_64-windows-gnu", AVX2, PE),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "name", ""),
)
def test_builds(triple, target, magic):
    for artifact, entry in ((target.artifact(triple), b"mx_engine_run"), (probe_artifact(triple), b"mx_features")):
        library = (artifact.get() / LIBRARY_FILE).read_bytes()
        assert library.startswith(magic) and entry in library
