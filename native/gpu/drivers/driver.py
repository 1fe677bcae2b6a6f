"""A vendor's driver library, loaded at run time, with every status checked."""

import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import cffi

from mxtile.native.gpu import modules
from mxtile.native.library import declarations
from mxtile.system.errors import MxtileError
from mxtile.system.libraries import C_LIBRARY

FOLDER = Path(__file__).parent

ffi: Any = cffi.FFI()
for _header in (FOLDER / "cuda_api.h", FOLDER / "hip_api.h", modules.FOLDER / "arguments.h"):
    ffi.cdef(declarations(_header))

C: Any = ffi.dlopen(C_LIBRARY)
"""The constants of those headers."""

OUT_OF_MEMORY, NON_BLOCKING_STREAM, PORTABLE_AND_MAPPED = 2, 1, 3
"""A status code, a stream flag and the flags for pinned memory, which have the same values in CUDA and HIP."""

COMMON_CALLS = {
    "synchronize": ("cuCtxSynchronize", "hipDeviceSynchronize"),
    "load_module": ("cuModuleLoadData", "hipModuleLoadData"),
    "find_kernel": ("cuModuleGetFunction", "hipModuleGetFunction"),
    "memory_sizes": ("cuMemGetInfo_v2", "hipMemGetInfo"),
    "allocate": ("cuMemAlloc_v2", "hipMalloc"),
    "free": ("cuMemFree_v2", "hipFree"),
    "fill": ("cuMemsetD8_v2", "hipMemsetD8"),
    "pin": ("cuMemHostRegister_v2", "hipHostRegister"),
    "pinned_address": ("cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer"),
    "unpin": ("cuMemHostUnregister", "hipHostUnregister"),
    "upload": ("cuMemcpyHtoD_v2", "hipMemcpyHtoD"),
    "download": ("cuMemcpyDtoH_v2", "hipMemcpyDtoH"),
    "queue_upload": ("cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync"),
    "queue_download": ("cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync"),
    "create_stream": ("cuStreamCreate", "hipStreamCreateWithFlags"),
    "destroy_stream": ("cuStreamDestroy_v2", "hipStreamDestroy"),
    "await_stream": ("cuStreamSynchronize", "hipStreamSynchronize"),
}
"""CUDA's and HIP's functions that take the same parameters, by what they do."""


class OutOfMemory(MxtileError):
    pass


class Driver(ABC):
    title: ClassVar[str]
    symbols: ClassVar[dict[str, str]]
    """This vendor's symbol for each of `COMMON_CALLS`."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.not_capturing = threading.Lock()
        """CUDA forbids waiting for the whole GPU while any thread captures a graph."""

    @abstractmethod
    def _status_name(self, status: int) -> str | None: ...

    def call(self, function: str, *arguments: object) -> None:
        """`function` is one of `COMMON_CALLS`, or the vendor's own name."""
        symbol = self.symbols.get(function, function)
        try:
            entry = getattr(self._library, symbol)
        except AttributeError as error:
            raise MxtileError(f"the {self.title} is too old: it has no {symbol}") from error
        if (status := entry(*arguments)) == OUT_OF_MEMORY:
            raise OutOfMemory("the GPU is out of memory; try a shorter context (-c), or stop what else uses it")
        if status:
            raise MxtileError(
                f"the {self.title}'s {symbol} failed with {self._status_name(status) or f'status {status}'}"
            )

    def synchronize(self) -> None:
        with self.not_capturing:
            self.call("synchronize")

    def get(self, function: str, kind: str, *arguments: object) -> Any:
        """Calls a function whose first parameter receives a result of the C type `kind`."""
        result = ffi.new(f"{kind} *")
        self.call(function, result, *arguments)
        return result[0]
