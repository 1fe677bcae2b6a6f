"""The engine and its probe compile and link for other CPUs and systems. Nothing here runs them."""

import hashlib
import platform
import struct

import pytest

from mxtile.native.cpu.selection import Selection
from mxtile.native.cpu.targets import AVX2, AVX512_VBMI, CPU_TARGETS, NEON_I8MM, SCALAR, probe_artifact
from mxtile.native.library import LIBRARY_FILE
from mxtile.native.streaming.binding import streaming_artifact

pytestmark = pytest.mark.foreign
ELF, MACH_O, PE = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ"


@pytest.mark.parametrize(
    ("triple", "target", "magic"),
    [
        *(
            pytest.param("x86_64-linux-gnu.2.17", target, ELF, marks=[] if target is AVX2 else [pytest.mark.full])
            for target in CPU_TARGETS
            if target.machine == "x86_64"
        ),
        pytest.param("aarch64-linux-gnu.2.17", SCALAR, ELF, marks=pytest.mark.full),
        pytest.param("x86_64-macos", AVX2, MACH_O, marks=pytest.mark.full),
        ("aarch64-macos", NEON_I8MM, MACH_O),
        pytest.param("x86_64-windows-gnu", AVX512_VBMI, PE, marks=pytest.mark.full),
        pytest.param("aarch64-windows-gnu", NEON_I8MM, PE, marks=pytest.mark.full),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "name", ""),
)
def test_builds(triple, target, magic):
    for artifact, entry in ((target.artifact(triple), b"mx_engine_run"), (probe_artifact(triple), b"mx_features")):
        library = (artifact.get() / LIBRARY_FILE).read_bytes()
        assert library.startswith(magic) and entry in library


@pytest.mark.skipif(platform.machine() != "x86_64", reason="a part is built for this machine")
@pytest.mark.parametrize("target", [each for each in CPU_TARGETS if each.machine == "x86_64"], ids=lambda t: t.name)
def test_the_real_headers_declare_every_intrinsic(target):
    """Emulation takes them from SIMDe instead."""
    assert b"mx_engine_run" in (target.part(Selection(frozenset(), frozenset())).get() / LIBRARY_FILE).read_bytes()


@pytest.mark.parametrize(("triple", "magic"), [("aarch64-linux-gnu.2.17", ELF), ("aarch64-macos", MACH_O)])
def test_the_cache_of_experts_builds(triple, magic):
    library = (streaming_artifact(triple).get() / LIBRARY_FILE).read_bytes()
    assert library.startswith(magic) and b"mx_cache_open" in library


def test_a_library_for_apple_silicon_is_signed():
    """macOS loads no other there. An ad hoc signature is a directory with the SHA-256 of each page before it."""
    CODE_SIGNATURE, DIRECTORY, AD_HOC = 0x1D, 0xFADE0C02, 2
    library, at = (NEON_I8MM.artifact("aarch64-macos").get() / LIBRARY_FILE).read_bytes(), 32
    while (command := struct.unpack_from("<III", library, at))[0] != CODE_SIGNATURE:
        at += command[1]
    signed, signature = library[: command[2]], library[command[2] :]
    directory = signature[struct.unpack_from(">I", signature, 16)[0] :]
    magic, flags, hashes, pages, page_bits = struct.unpack_from(">I8xII8xI7xB", directory)
    assert magic == DIRECTORY and flags & AD_HOC
    starts = range(0, len(signed), 1 << page_bits)
    wanted = b"".join(hashlib.sha256(signed[start : start + (1 << page_bits)]).digest() for start in starts)
    assert directory[hashes : hashes + 32 * pages] == wanted
