"""The instruction sets that the CPU engine is built for, and which of them this machine runs."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mxtile.native.build import Artifact
from mxtile.native.bundles import ONLY_EMULATED
from mxtile.native.cpu.selection import Selection
from mxtile.native.library import SYSTEM, library_artifact, load

FOLDER = Path(__file__).parent
PROBE = FOLDER / "probe.c"

FEATURES = ("avx2", "avxvnni", "avx512", "avx512vnni", "avx512vbmi", "avx512bf16", "dotprod", "i8mm")
"""The CPU features that the engine can use. probe.h has a bit for each."""


def probe_artifact(triple: str | None = None) -> Artifact:
    return library_artifact("CPU detection", FOLDER / "probe.h", [PROBE, SYSTEM], triple=triple)


def feature_names(bits: int) -> frozenset[str]:
    lib = load(probe_artifact()).lib
    return frozenset(name for name in FEATURES if bits & getattr(lib, f"MX_HAS_{name.upper()}"))


@cache
def host_features() -> frozenset[str]:
    """What both this CPU and its operating system support."""
    return feature_names(load(probe_artifact()).lib.mx_features())


@dataclass(frozen=True)
class CpuTarget:
    name: str
    machine: str | None
    """The CPU family it is for, if only one."""
    cpu: str
    """zig's `-mcpu`."""
    needs: tuple[str, ...]
    """The `FEATURES` that the CPU must have."""
    own: tuple[str, ...]
    """Glob patterns for this target's own sources, beyond the common ones."""
    macros: tuple[str, ...] = ()
    """Macros that select the SIMD primitives. The compiler's predefined ones would not work under emulation."""

    @property
    def proof(self) -> str:
        return "passed on hardware" if self in PASSED_ON_HARDWARE else ONLY_EMULATED

    def lacking(self) -> list[str]:
        return [feature for feature in self.needs if feature not in host_features()]

    def runs_here(self) -> bool:
        return not self.lacking()

    def sources(self) -> list[Path]:
        found = (path for pattern in ("*.c", "stock/*.c", *self.own) for path in sorted(FOLDER.glob(pattern)))
        return [SYSTEM, *(path for path in found if path != PROBE)]

    def flags(self) -> list[str]:
        # Otherwise the compiler may split 512-bit vectors in two.
        wide = ["-mprefer-vector-width=512"] if "AVX512" in self.macros else []
        return [*wide, *(f"-DMX_{macro}" for macro in self.macros)]

    def artifact(self, triple: str | None = None) -> Artifact:
        return library_artifact(self.name, FOLDER / "engine.h", self.sources(), self.cpu, self.flags(), triple)

    def part(self, selection: Selection) -> Artifact:
        sources = [path for path in self.sources() if selection.needs(path.name)]
        return library_artifact(self.name, FOLDER / "engine.h", sources, self.cpu, self.flags() + selection.flags())


def _x86(name: str, cpu: str, needs: str, macros: str, *own: str) -> CpuTarget:
    sources = ("tuned/*.c", "x86/isa.h", *own)
    return CpuTarget(name, "x86_64", cpu, tuple(needs.split()), sources, tuple(macros.split()))


def _neon(name: str, needs: str, macros: str, *own: str) -> CpuTarget:
    cpu, sources = "+".join(["generic", "v8_2a", *needs.split()]), ("tuned/*.c", "neon/isa.h", *own)
    return CpuTarget(name, "aarch64", cpu, tuple(needs.split()), sources, tuple(macros.split()))


SCALAR = CpuTarget("scalar", None, "baseline", (), ("scalar/*.c", "tuned/isa.h"), ("SCALAR",))
AVX2 = _x86("avx2", "x86_64_v3", "avx2", "", "x86/quad_decode.c")
AVXVNNI = _x86("avxvnni", "x86_64_v3+avxvnni", "avxvnni", "VNNI", "x86/quad_decode.c")
AVX512_BW = _x86("avx512-bw", "x86_64_v4", "avx512", "AVX512")
AVX512_VNNI = _x86("avx512-vnni", "x86_64_v4+avx512vnni", "avx512 avx512vnni", "AVX512 VNNI")
AVX512_VBMI = _x86("avx512-vbmi", "x86_64_v4+avx512vnni+avx512vbmi", "avx512 avx512vnni avx512vbmi", "AVX512 VNNI VBMI")
AVX512_BF16 = _x86(
    "avx512-bf16",
    "x86_64_v4+avx512vnni+avx512vbmi+avx512bf16",
    "avx512 avx512vnni avx512vbmi avx512bf16",
    "AVX512 VNNI VBMI BF16",
    "x86/prefill_bf16.c",
)
NEON_DOTPROD = _neon("neon-dotprod", "dotprod", "NEON")
NEON_I8MM = _neon("neon-i8mm", "dotprod i8mm", "NEON I8MM", "neon/prefill_i8mm.c")

CPU_TARGETS = (AVX512_VBMI, AVX512_BF16, AVX512_VNNI, AVX512_BW, AVXVNNI, AVX2, NEON_I8MM, NEON_DOTPROD, SCALAR)
"""All CPU targets, the most preferred first."""

PASSED_ON_HARDWARE = (AVX512_VBMI, AVX512_BF16, AVX512_VNNI, AVX512_BW, AVXVNNI, AVX2, SCALAR)
"""The targets tested on real hardware. The others have run only in emulation."""

TOOL_TARGETS = (AVX2, SCALAR)
"""The targets that the scale search and the packing are built for."""


def best_cpu_target(among: tuple[CpuTarget, ...] = CPU_TARGETS) -> CpuTarget:
    return next(target for target in among if target.runs_here())


def best_tool_target() -> CpuTarget:
    return best_cpu_target(TOOL_TARGETS)
