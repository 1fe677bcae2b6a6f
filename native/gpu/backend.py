"""The `cuda` and `hip` back ends. Without the vendor's library, asking about one imports nothing more."""

import ctypes
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mxtile.native.bundles import Bundle
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.proof import has_passed, proof_of
from mxtile.native.gpu.targets import AMD_TARGETS, NVIDIA_TARGETS, GpuTarget
from mxtile.native.ops import Experts, Op
from mxtile.native.program import LazyProgram, Program
from mxtile.system.errors import MxtileError
from mxtile.system.libraries import CUDA_LIBRARIES, HIP_LIBRARIES

if TYPE_CHECKING:
    from mxtile.native.gpu.drivers.device import Device


log = logging.getLogger(__name__)


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _kinds_of_experts(ops: Sequence[Op]) -> set[Hashable]:
    """They tell one model's experts from another's, whatever their layout and wherever they are stored."""
    return {(op.up.format.name, op.up.experts, op.up.rows, op.up.columns) for op in ops if isinstance(op, Experts)}


class GpuBackend(ABC):
    """One card, at first the vendor's first that can be used."""

    is_cpu: ClassVar[bool] = False
    name: ClassVar[str]
    cards: ClassVar[str]
    targets: ClassVar[tuple[GpuTarget, ...]]
    libraries: ClassVar[tuple[str, ...]]
    """The names under which the vendor's library may be found."""
    library_title: ClassVar[str]

    def __init__(self, target: GpuTarget | None = None, library: Any = None, index: int = 0) -> None:
        """`target` defaults to the best one for the GPU, and `library` to the installed driver."""
        self._target, self._library, self._index = target, library, index
        self._allowed: Callable[[Self], Self | None] = lambda card: card
        self._untried_experts: frozenset[Hashable] = frozenset()

    @abstractmethod
    def _open_device(self, library: Any) -> "Device": ...

    @property
    def description(self) -> str:
        passed = ", ".join(target.name for target in self.targets if has_passed(target))
        return f"{self.cards}. {f'Only {passed} has' if passed else 'No target has'} been tested on hardware"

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

    @cached_property
    def all_cards(self) -> list[Self]:
        """This one first."""
        others = range(self._index + 1, self.device.usable_cards)
        return [self, *(type(self)(self._target, self._library, index) for index in others)]

    @property
    def title(self) -> str:
        return self.device.name + f" (card {self._index + 1})" * (self.device.usable_cards > 1)

    @property
    def copies_weights(self) -> bool:
        return not self.device.reads_host_memory

    def copies_on_host(self, ops: Sequence[Op]) -> int:
        """The bytes of the host's memory that the card's copies of the ops' matrices take."""
        from mxtile.native.gpu.retiling import device_format, device_size, is_taken_as_stored

        if not self.device.shares_host_memory:
            return 0
        copies = {(self.device.target, weight, device_format(weight)) for op in ops for weight in op.weights}
        return sum(device_size(*each) for each in copies if self.copies_weights or not is_taken_as_stored(*each))

    def takes(self, ops: Sequence[Op]) -> bool:
        """Under `auto`, a card gets a model's experts only if its trial had room for some."""
        return self._untried_experts.isdisjoint(_kinds_of_experts(ops))

    def obstacle(self) -> str | None:
        try:
            _ = self.device
        except MxtileError as error:
            return str(error)
        return None

    def _trusted(self, programs: Sequence[LazyProgram], activation_dtype: str | None, cache_type: str) -> Self | None:
        """The card as it may be used, if it passes each program's trial, and the self-check with these types."""
        from mxtile.native.gpu.selfcheck import check_kernels
        from mxtile.native.gpu.verdicts import require_pass
        from mxtile.native.kv_cache import with_kv_cache

        device, trusted = self.device, copy(self)
        if activation_dtype and activation_dtype not in device.target.activations:
            log.info("%s is not used: it has no products with %s activations", self.title, activation_dtype.upper())
            return None
        for make in programs:
            program = make()
            typed = replace(with_kv_cache(program, Limits(1, cache_type=cache_type)), activation_dtype=activation_dtype)
            try:
                has_tried_experts = require_pass(device, program)
                check_kernels(device, typed)
            except MxtileError as error:
                log.warning("%s is not used: %s", self.title, error)
                return None
            if not has_tried_experts and (kinds := _kinds_of_experts(program.ops)):
                log.info("%s gets no experts: it lacks the room to be checked with one layer's", self.title)
                trusted._untried_experts |= kinds
        return trusted

    def automatic(
        self, activation_dtype: str | None = None, programs: Sequence[LazyProgram] = (), cache_type: str = "f16"
    ) -> Self | None:
        if obstacle := self.obstacle():
            if programs and (self._library or any(map(_loads, self.libraries))):
                log.info("The %s back end is not used: %s", self.name, obstacle)
            return None
        if not programs:
            return self if activation_dtype in (None, *self.device.target.activations) else None
        trusted = cache(lambda card: card._trusted(programs, activation_dtype, cache_type))
        if first := next(filter(None, map(trusted, self.all_cards)), None):
            first._allowed = trusted
        return first

    def allowed_cards(self) -> Iterator[Self]:
        """This one first. Under `auto`, a later one is tried only when it is reached."""
        return chain([self], filter(None, map(self._allowed, self.all_cards[1:])))

    def bundles(self) -> list[Bundle]:
        from mxtile.native.gpu.modules import all_modules
        from mxtile.native.packing.binding import packing_artifact

        needed = SCALAR.artifact(), packing_artifact()  # for the self-check, and for files in other layouts
        return [
            Bundle(target.name, [module.artifact(target) for module in all_modules(target)], needed, proof_of(target))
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
    libraries = CUDA_LIBRARIES
    library_title = "NVIDIA driver"

    def _open_device(self, library: Any) -> "Device":
        from mxtile.native.gpu.drivers.cuda import CudaDevice

        return CudaDevice(library, self._target, self._index)


class HipBackend(GpuBackend):
    name = "hip"
    cards = "AMD RDNA3, RDNA3.5 and RDNA4 GPUs"
    targets = AMD_TARGETS
    libraries = HIP_LIBRARIES
    library_title = "HIP runtime"

    def _open_device(self, library: Any) -> "Device":
        from mxtile.native.gpu.drivers.hip import HipDevice

        return HipDevice(library, self._target, self._index)
