"""The back ends by name: which exist, which run here, and how to open an engine on one."""

from dataclasses import dataclass, replace
from typing import Protocol

from mxtile.formats.errors import MxtileError
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import AVX2, SCALAR, CpuTarget, probe_artifact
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

    def artifacts(self) -> dict[str, Artifact]:
        """What can be built for it on this machine, by target name."""

    def open(self, program: Program, limits: Limits) -> Engine: ...


@dataclass(frozen=True)
class CpuBackend:
    target: CpuTarget
    description: str
    machine: str | None = None
    """The CPU family it is for, if only one."""

    @property
    def name(self) -> str:
        return self.target.name

    def obstacle(self) -> str | None:
        return None if self.target.runs_here() else f"this CPU lacks {self.name.upper()}"

    def is_automatic(self) -> bool:
        return self.target.runs_here()

    def artifacts(self) -> dict[str, Artifact]:
        from mxtile.native.packing.binding import packing_artifact
        from mxtile.native.search.binding import search_artifact

        if self.machine not in (None, host_machine()):
            return {}
        companions = search_artifact(self.target), packing_artifact(self.target), probe_artifact()
        return {self.name: replace(self.target.artifact(), companions=companions)}

    def open(self, program: Program, limits: Limits) -> Engine:
        from mxtile.native.cpu.engine import CpuEngine

        return CpuEngine(self.target, program, limits)


BACKENDS: tuple[Backend, ...] = (
    CudaBackend(),
    CpuBackend(AVX2, "x86-64 with AVX2 and FMA; 8-bit activations", "x86_64"),
    CpuBackend(SCALAR, "portable reference; F32 activations"),
)
"""In the order that `auto` tries them."""


def select_backend(name: str = "auto", *, narrowing: bool = False) -> Backend:
    """The back end of that name. One that cannot run here is an error, never replaced by another.

    With `narrowing` it must honour a program's, which only those for CPUs do.
    """
    able = [backend for backend in BACKENDS if isinstance(backend, CpuBackend) or not narrowing]
    if name == "auto":
        return next(backend for backend in able if backend.is_automatic())
    for backend in BACKENDS:
        if backend.name == name:
            if backend not in able:
                raise MxtileError(f"the {name} back end cannot round activations to FP8 or FP4. Choose one for CPUs")
            if obstacle := backend.obstacle():
                raise MxtileError(f"the {name} back end cannot run here: {obstacle}. See `mxtile backends`")
            return backend
    known = ", ".join(backend.name for backend in BACKENDS)
    raise MxtileError(f"there is no {name} back end in this version; choose auto or one of {known}")
