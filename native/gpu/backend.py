"""The `cuda` back end. Without an NVIDIA driver, asking about it imports nothing more."""

import ctypes
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from mxtile.formats.errors import MxtileError
from mxtile.native.build import Artifact
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.gpu.targets import TARGETS, GpuTarget
from mxtile.native.program import Engine, Limits, Program

if TYPE_CHECKING:
    from mxtile.native.gpu.device import Device
    from mxtile.native.gpu.driver import Driver

DRIVER_LIBRARY = "libcuda.so.1"


class CudaBackend:
    name = "cuda"

    def __init__(self, target: GpuTarget | None = None, driver: "Driver | None" = None) -> None:
        """By default, the best target for the GPU, and the machine's driver."""
        self._target, self._driver = target, driver

    @property
    def description(self) -> str:
        passed = ", ".join(f"{target.name} ({target.passed_on})" for target in TARGETS if target.passed_on)
        others = ", ".join(target.name for target in TARGETS if not target.passed_on)
        proof = f"Passed on hardware: {passed or 'none'}. Never run on their own cards: {others}"
        return f"NVIDIA GPUs; BF16 activations. {proof}"

    @cached_property
    def device(self) -> "Device":
        if self._driver is None:
            try:
                ctypes.CDLL(DRIVER_LIBRARY)
            except OSError as error:
                raise MxtileError(f"there is no NVIDIA driver ({DRIVER_LIBRARY})") from error
        from mxtile.native.gpu.device import Device
        from mxtile.native.gpu.driver import Driver, ffi

        return Device(self._driver or Driver(ffi.dlopen(DRIVER_LIBRARY)), self._target)

    def obstacle(self) -> str | None:
        try:
            _ = self.device
        except MxtileError as error:
            return str(error)
        return None

    def is_automatic(self) -> bool:
        if self.obstacle():
            return False
        target = self.device.target
        return target.passed_on is not None and target.capability == self.device.capability

    def covers(self, program: Program) -> bool:
        from mxtile.native.gpu.coverage import lacking_for

        return not lacking_for(program)

    def artifacts(self) -> dict[str, Artifact]:
        from mxtile.native.packing.binding import packing_artifact

        needed = SCALAR.artifact(), packing_artifact()  # for the self-check, and for files in other layouts
        return {target.name: replace(target.artifact(), companions=needed) for target in TARGETS}

    def open(self, program: Program, limits: Limits) -> Engine:
        from mxtile.native.gpu.coverage import gpu_ops
        from mxtile.native.gpu.engine import GpuEngine
        from mxtile.native.gpu.selfcheck import check_kernels

        gpu_ops(program)
        check_kernels(self.device, program)
        return GpuEngine(self.device, program, limits)
