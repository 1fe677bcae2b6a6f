"""The back ends by name: which exist, which run here, and how to open an engine on one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

from mxtile.native.bundles import Bundle
from mxtile.native.cpu.targets import AVX2, CPU_TARGETS, SCALAR, CpuTarget, best_cpu_target, probe_artifact
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.backend import CudaBackend, HipBackend
from mxtile.native.program import LazyProgram, Program
from mxtile.system.cpu_info import host_machine, triple_for
from mxtile.system.errors import MxtileError

CPU_ACTIVATION_DTYPES = (None, "fp8", "fp4")


class Backend(Protocol):
    is_cpu: ClassVar[bool]
    """A CPU uses mapped weights in place, can time single ops, and gives a token the same bits in any short span."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def target_name(self) -> str:
        """Which build of the back end runs here."""

    def obstacle(self) -> str | None:
        """Why this machine cannot run the back end, or None if it can."""

    def automatic(
        self, activation_dtype: str | None = None, programs: Sequence[LazyProgram] = (), cache_type: str = "f16"
    ) -> Self | None:
        """As much of this back end as `auto` may pick on this machine, for these programs and these types."""

    def bundles(self) -> list[Bundle]:
        """One bundle for each target, whether or not this machine runs it."""

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine:
        """Opens all of the programs here. `placement.place` divides those that a GPU has no room for."""


@dataclass(frozen=True)
class CpuBackend:
    is_cpu: ClassVar[bool] = True
    name: str
    description: str
    targets: tuple[CpuTarget, ...]
    """The instruction sets, from the most preferred to the least demanding."""

    @property
    def target(self) -> CpuTarget:
        return best_cpu_target(self.targets)

    @property
    def target_name(self) -> str:
        return self.target.name

    def obstacle(self) -> str | None:
        lacking = " and ".join(map(str.upper, self.targets[-1].lacking()))
        return f"this CPU or its operating system lacks {lacking}" if lacking else None

    def automatic(
        self, activation_dtype: str | None = None, programs: Sequence[LazyProgram] = (), cache_type: str = "f16"
    ) -> Self | None:
        return self if activation_dtype in CPU_ACTIVATION_DTYPES and self.obstacle() is None else None

    def bundles(self) -> list[Bundle]:
        from mxtile.native.packing.binding import packing_artifact
        from mxtile.native.search.block_formats import scale_search_artifact
        from mxtile.native.search.stock_types import stock_search_artifact
        from mxtile.native.streaming.binding import streaming_artifact

        machine = self.targets[0].machine or host_machine()
        triple, tools = triple_for(machine), AVX2 if self.targets[0].machine == AVX2.machine else SCALAR
        helpers = scale_search_artifact, stock_search_artifact, packing_artifact
        companions = [*(artifact(tools, triple) for artifact in helpers), probe_artifact(triple)]
        companions += [streaming_artifact(triple)]
        if self.targets != (SCALAR,):  # `bench` checks its results against the scalar kernels.
            companions.append(SCALAR.artifact(triple))
        return [Bundle(target.name, [target.artifact(triple)], companions, target.proof) for target in self.targets]

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine:
        from mxtile.native.cpu.engine import CpuEngine

        return CpuEngine(self.target, programs, limits)


def _cpu_backend(name: str, description: str) -> CpuBackend:
    return CpuBackend(name, description, tuple(target for target in CPU_TARGETS if target.name.split("-")[0] == name))


BACKENDS: tuple[Backend, ...] = (
    CudaBackend(),
    HipBackend(),
    _cpu_backend("avx512", "x86-64 with AVX-512, and VNNI and VBMI where present; 8-bit activations"),
    _cpu_backend("avxvnni", "x86-64 with AVX-VNNI; 8-bit activations"),
    _cpu_backend("avx2", "x86-64 with AVX2 and FMA; 8-bit activations"),
    _cpu_backend("neon", "Arm with dotprod, and i8mm where present; 8-bit activations. Only emulated"),
    _cpu_backend("scalar", "portable reference; F32 activations"),
)
"""The back ends, in the order that `auto` tries them."""


def single_target_backends() -> list[Backend]:
    """Every back end, with each CPU back end split into one per target."""
    gpus, cpus = [one for one in BACKENDS if not one.is_cpu], [one for one in BACKENDS if isinstance(one, CpuBackend)]
    return [*gpus, *(replace(cpu, name=target.name, targets=(target,)) for cpu in cpus for target in cpu.targets)]


def select_backend(
    name: str = "auto",
    *,
    activation_dtype: str | None = None,
    programs: Sequence[LazyProgram] = (),
    cache_type: str = "f16",
    cpu: bool = False,
) -> Backend:
    """The back end, or the CPU target, of that name. One that cannot run here is an error, never replaced by another.

    Unless `cpu`, `auto` takes a GPU that has products for `activation_dtype` and gets `programs` right.
    """
    if name == "auto":
        for backend in BACKENDS:
            if (backend.is_cpu or not cpu) and (found := backend.automatic(activation_dtype, programs, cache_type)):
                return found
        raise MxtileError(f"only GPUs round activations to {activation_dtype}, and none is used. See `mxtile backends`")
    for backend in (*BACKENDS, *single_target_backends()):
        if backend.name == name:
            if backend.is_cpu and activation_dtype not in CPU_ACTIVATION_DTYPES:
                raise MxtileError(
                    f"the {name} back end cannot round activations to {activation_dtype}. Choose cuda or hip"
                )
            if obstacle := backend.obstacle():
                raise MxtileError(f"the {name} back end cannot run here: {obstacle}. See `mxtile backends`")
            return backend
    known = ", ".join(backend.name for backend in BACKENDS)
    raise MxtileError(f"there is no {name} back end in this version; choose auto or one of {known}")
