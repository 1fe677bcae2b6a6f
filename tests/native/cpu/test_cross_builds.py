"""The engine and its probe compile and link for other CPUs and systems. Nothing here runs them."""

import pytest

from mxtile.native.build import SOURCE_ROOT, zig
from mxtile.native.cpu.targets import AVX2, CPU_TARGETS, NEON_I8MM, PROBE, SCALAR, probe_artifact
from mxtile.native.library import LIBRARY_FILE, compiler_flags
from mxtile.native.streaming.binding import streaming_artifact

ELF, MACH_O, PE = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ"
WINDOWS, COFF_X86_64 = "x86_64-windows-gnu", b"\x64\x86"


@pytest.mark.foreign
@pytest.mark.parametrize(
    ("triple", "target", "magic"),
    [
        *(
            pytest.param("x86_64-linux-gnu.2.17", target, ELF, marks=[] if target is AVX2 else [pytest.mark.full])
            for target in CPU_TARGETS
            if target.machine == "x86_64"
        ),
        ("aarch64-linux-gnu.2.17", SCALAR, ELF),
        pytest.param("x86_64-macos", AVX2, MACH_O, marks=pytest.mark.full),
        ("aarch64-macos", NEON_I8MM, MACH_O),
        pytest.param(WINDOWS, AVX2, PE, marks=pytest.mark.full),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "name", ""),
)
def test_builds(triple, target, magic):
    for artifact, entry in ((target.artifact(triple), b"mx_engine_run"), (probe_artifact(triple), b"mx_features")):
        library = (artifact.get() / LIBRARY_FILE).read_bytes()
        assert library.startswith(magic) and entry in library


@pytest.mark.foreign
@pytest.mark.parametrize(("triple", "magic"), [("aarch64-linux-gnu.2.17", ELF), ("aarch64-macos", MACH_O)])
def test_the_cache_of_experts_builds(triple, magic):
    library = (streaming_artifact(triple).get() / LIBRARY_FILE).read_bytes()
    assert library.startswith(magic) and b"mx_cache_open" in library


@pytest.mark.foreign
def test_compiles_for_windows(tmp_path):
    """Without linking, for which zig first spends many minutes building Windows' C library."""
    for source in (path for path in (*AVX2.sources(), PROBE) if path.suffix == ".c"):
        zig("cc", *compiler_flags(WINDOWS, AVX2.cpu), "-I", SOURCE_ROOT, "-c", source, "-o", tmp_path / "out.obj")
        assert (tmp_path / "out.obj").read_bytes().startswith(COFF_X86_64)
