"""The back ends by name: which exist, which run here, and how to open an engine on one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from mxtile.formats.errors import MxtileError
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import AVX2, CPU_TARGETS, SCALAR, CpuTarget, best_cpu_target, probe_artifact
from mxtile.native.gpu.backend import CudaBackend
from mxtile.native.library import host_machine
from mxtile.native.program import Engine, Limits, Program


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def obstacle(self) -> str | None:
        """Why this machine cannot run it, or None if it can."""

    def is_automatic(self) -> bool:
        """Whether `auto` may pick it here."""

    def covers(self, program: Program) -> bool:
        """Whether it has every op that the program needs."""

    def artifacts(self) -> dict[str, Artifact]:
        """What can be built for it on this machine, by target name."""

    def open(self, program: Program, limits: Limits) -> Engine: ...


@dataclass(frozen=True)
class CpuBackend:
    name: str
    description: str
    targets: tuple[CpuTarget, ...]
    """The preferred first, and the least demanding last."""

    @property
    def target(self) -> CpuTarget:
        return best_cpu_target(self.targets)

    def variants(self) -> list["CpuBackend"]:
        """One for each target, under the target's name."""
        return [replace(self, name=target.name, targets=(target,)) for target in self.targets]

    def obstacle(self) -> str | None:
        lacking = " and ".join(map(str.upper, self.targets[-1].lacking()))
        return f"this CPU or its operating system lacks {lacking}" if lacking else None

    def is_automatic(self) -> bool:
        return self.obstacle() is None

    def covers(self, program: Program) -> bool:
        return True

    def artifacts(self) -> dict[str, Artifact]:
        from mxtile.native.packing.binding import packing_artifact
        from mxtile.native.search.binding import search_artifact
        from mxtile.native.streaming.binding import streaming_artifact

        if self.targets[0].machine not in (None, host_machine()):
            return {}
        tools = AVX2 if self.targets[0].machine == AVX2.machine else SCALAR
        companions = search_artifact(tools), packing_artifact(tools), probe_artifact(), streaming_artifact()
        return {target.name: replace(target.artifact(), companions=companions) for target in self.targets}

    def open(self, program: Program, limits: Limits) -> Engine:
        from mxtile.native.cpu.engine import CpuEngine

        return CpuEngine(self.target, program, limits)


def _cpu_backend(name: str, description: str) -> CpuBackend:
    return CpuBackend(name, description, tuple(target for target in CPU_TARGETS if target.name.split("-")[0] == name))


BACKENDS: tuple[Backend, ...] = (
    CudaBackend(),
    _cpu_backend("avx512", "x86-64 with AVX-512, and VNNI and VBMI where present; 8-bit activations. Only emulated"),
    _cpu_backend("avxvnni", "x86-64 with AVX-VNNI; 8-bit activations. Only emulated"),
    _cpu_backend("avx2", "x86-64 with AVX2 and FMA; 8-bit activations"),
    _cpu_backend("neon", "Arm with dotprod, and i8mm where present; 8-bit activations. Only emulated"),
    _cpu_backend("scalar", "portable reference; F32 activations"),
)
"""In the order that `auto` tries them."""


def single_target_backends() -> list[Backend]:
    """Every back end, with one for each target in place of a CPU's that has several."""
    return [
        one for backend in BACKENDS for one in (backend.variants() if isinstance(backend, CpuBackend) else [backend])
    ]


def target_name(backend: Backend) -> str:
    """Which build of a back end runs here."""
    return backend.target.name if isinstance(backend, CpuBackend) else backend.name


def select_backend(
    name: str = "auto", *, narrowing: bool = False, streaming: bool = False, programs: Sequence[Program] = ()
) -> Backend:
    """The back end, or the CPU target, of that name. One that cannot run here is an error, never replaced by another.

    `narrowing` and `streaming` ask for what only those for CPUs do. `auto` passes over one that could not
    run all `programs`.
    """

    def is_able(backend: Backend) -> bool:
        return isinstance(backend, CpuBackend) or not (narrowing or streaming)

    if name == "auto":
        return next(b for b in BACKENDS if is_able(b) and b.is_automatic() and all(b.covers(p) for p in programs))
    for backend in (*BACKENDS, *single_target_backends()):
        if backend.name == name:
            if not is_able(backend):
                wanted = "round activations to FP8 or FP4" if narrowing else "stream experts"
                raise MxtileError(f"the {name} back end cannot {wanted}. Choose one for CPUs")
            if obstacle := backend.obstacle():
                raise MxtileError(f"the {name} back end cannot run here: {obstacle}. See `mxtile backends`")
            return backend
    known = ", ".join(backend.name for backend in BACKENDS)
    raise MxtileError(f"there is no {name} back end in this version; choose auto or one of {known}")
