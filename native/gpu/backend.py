"""The `cuda` and `hip` back ends. Without the vendor's library, asking about one imports nothing more."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from mxtile.native.bundles import ONLY_EMULATED, Bundle
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.proof import PROVEN_ACTIVATIONS, PROVEN_PART, has_passed_on_hardware
from mxtile.native.gpu.targets import AMD_TARGETS, NVIDIA_TARGETS, GpuTarget
from mxtile.native.ops import Attention, Experts, Op
from mxtile.native.program import Program
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.gpu.drivers.device import Device


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _proof(target: GpuTarget) -> str:
    return f"passed on an {target.passed_on} {PROVEN_PART}" if target.passed_on else ONLY_EMULATED


class GpuBackend(ABC):
    is_cpu: ClassVar[bool] = False
    name: ClassVar[str]
    cards: ClassVar[str]
    targets: ClassVar[tuple[GpuTarget, ...]]
    libraries: ClassVar[tuple[str, ...]]
    """The names under which the vendor's library may be found."""
    library_title: ClassVar[str]

    def __init__(self, target: GpuTarget | None = None, library: Any = None) -> None:
        """`target` defaults to the best one for the GPU, and `library` to the installed driver."""
        self._target, self._library = target, library

    @abstractmethod
    def _open_device(self, library: Any) -> "Device": ...

    @property
    def description(self) -> str:
        passed = ", ".join(target.name for target in self.targets if target.passed_on)
        return f"{self.cards}. {f'Only {passed} has' if passed else 'No target has'} passed on hardware"

    def library_name(self) -> str:
        if not (found := next(filter(_loads, self.libraries), None)):
            raise MxtileError(f"there is no {self.library_title} ({self.libraries[0]})")
        return found

    @cached_property
    def device(self) -> "Device":
        if self._library:
            return self._open_device(self._library)
        found = self.library_name()
        from mxtile.native.gpu.drivers.driver import ffi

        return self._open_device(ffi.dlopen(found))

    @property
    def target_name(self) -> str:
        return self.device.target.name

    def supports(self, op: Op) -> bool:
        from mxtile.native.gpu.plan import KERNELS

        if isinstance(op, Attention):
            return op.cache_type == "f16"
        return type(op) in KERNELS and not (isinstance(op, Experts) and op.store)

    def obstacle(self) -> str | None:
        try:
            _ = self.device
        except MxtileError as error:
            return str(error)
        return None

    def is_automatic(self, activation_dtype: str | None = None, programs: Sequence[Program] = ()) -> bool:
        is_proven = activation_dtype in PROVEN_ACTIVATIONS and all(map(has_passed_on_hardware, programs))
        if not is_proven or not any(target.passed_on for target in self.targets) or self.obstacle():
            return False
        return self.device.target.passed_on is not None and self.device.is_targets_own

    def bundles(self) -> list[Bundle]:
        from mxtile.native.gpu.modules import all_modules
        from mxtile.native.packing.binding import packing_artifact

        needed = SCALAR.artifact(), packing_artifact()  # for the self-check, and for files in other layouts
        return [
            Bundle(target.name, [module.artifact(target) for module in all_modules(target)], needed, _proof(target))
            for target in self.targets
        ]

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine:
        from mxtile.native.gpu.engine import GpuEngine
        from mxtile.native.gpu.selfcheck import check_kernels

        for program in programs:
            check_kernels(self.device, program)
        return GpuEngine(self.device, programs, limits)


class CudaBackend(GpuBackend):
    name = "cuda"
    cards = "NVIDIA GPUs"
    targets = NVIDIA_TARGETS
    libraries = ("libcuda.so.1",)
    library_title = "NVIDIA driver"

    def _open_device(self, library: Any) -> "Device":
        from mxtile.native.gpu.drivers.cuda import CudaDevice

        return CudaDevice(library, self._target)


class HipBackend(GpuBackend):
    name = "hip"
    cards = "AMD RDNA3 and RDNA4 GPUs"
    targets = AMD_TARGETS
    libraries = tuple(f"{folder}libamdhip64.so.{version}" for folder in ("", "/opt/rocm/lib/") for version in (7, 6))
    library_title = "HIP runtime"

    def _open_device(self, library: Any) -> "Device":
        from mxtile.native.gpu.drivers.hip import HipDevice

        return HipDevice(library, self._target)
