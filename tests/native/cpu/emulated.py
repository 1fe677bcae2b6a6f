"""Back ends for `pytest --emulate`: each CPU target that this machine cannot run, through SIMDe or under qemu."""

from dataclasses import dataclass, fields
from pathlib import Path

from mxtile.native.backends import CpuBackend
from mxtile.native.cpu.targets import AVX2, CPU_TARGETS, CpuTarget
from tests.native.cpu.qemu import QemuBackend

SHIM = Path(__file__).with_name("simde")
SIMDE = Path("/usr/include/simde")


class SimdeTarget(CpuTarget):
    """The same sources and macros, built for an older CPU."""

    def lacking(self):
        return []

    def sources(self):
        return [*super().sources(), SHIM / "immintrin.h"]

    def flags(self):
        macros = [flag for flag in super().flags() if flag.startswith("-D")]
        return [*macros, "-I", str(SHIM), "-include", "immintrin.h", "-idirafter", str(SIMDE.parent), "-Xclang", "-O1"]


@dataclass(frozen=True)
class SimdeBackend(CpuBackend):
    def obstacle(self):
        return None if SIMDE.is_dir() else "needs libsimde-dev"


def _emulated(target):
    if target.machine == "aarch64":
        return QemuBackend(target.name, "under qemu", (target,))
    facts = {field.name: getattr(target, field.name) for field in fields(target)}
    older = SimdeTarget(**facts | {"cpu": AVX2.cpu if AVX2.runs_here() else "baseline"})
    return SimdeBackend(target.name, "through SIMDe", (older,))


def emulated_backends():
    return [_emulated(target) for target in CPU_TARGETS if not target.runs_here()]
