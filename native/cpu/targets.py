"""The instruction sets that the CPU engine is built for, and which of them this machine runs."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mxtile.native.build import Artifact
from mxtile.native.library import Library, library_artifact, load

FOLDER = Path(__file__).parent
PROBE = FOLDER / "probe.c"


def probe_artifact() -> Artifact:
    return library_artifact("CPU detection", FOLDER / "probe.h", [PROBE])


@cache
def _probe() -> Library:
    return load(probe_artifact())


@dataclass(frozen=True)
class CpuTarget:
    name: str
    """Also the folder of its kernels."""
    cpu: str
    """zig's `-mcpu`."""
    probe: str | None
    """The function of probe.h that says whether it runs here."""

    def runs_here(self) -> bool:
        return self.probe is None or bool(getattr(_probe().lib, self.probe)())

    def artifact(self) -> Artifact:
        shared = [source for source in sorted(FOLDER.glob("*.c")) if source != PROBE]
        own = sorted((FOLDER / self.name).glob("*.c"))
        return library_artifact(self.name, FOLDER / "engine.h", shared + own, self.cpu)


SCALAR = CpuTarget("scalar", "baseline", None)
AVX2 = CpuTarget("avx2", "x86_64_v3", "mx_has_avx2")

CPU_TARGETS = (AVX2, SCALAR)
"""The fastest first."""


def best_cpu_target() -> CpuTarget:
    return next(target for target in CPU_TARGETS if target.runs_here())
