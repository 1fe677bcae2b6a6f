"""The CUDA driver library, loaded at run time, with every status checked."""

from typing import Any

import cffi

from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.targets import FOLDER

ffi: Any = cffi.FFI()
for _header in ("driver.h", "arguments.h"):
    ffi.cdef("\n".join(line for line in (FOLDER / _header).read_text().splitlines() if not line.startswith("#")))

C: Any = ffi.dlopen(None)
"""The constants of both headers."""


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            if status == C.CUDA_ERROR_OUT_OF_MEMORY:
                raise MxtileError("the GPU is out of memory; try a shorter context (-c), or stop what else uses it")
            name = ffi.new("const char **")
            unknown = self._library.cuGetErrorName(status, name)
            cause = f"status {status}" if unknown else ffi.string(name[0]).decode()
            raise MxtileError(f"the CUDA driver's {function} failed with {cause}")

    def get(self, function: str, kind: str, *arguments: object) -> Any:
        """Calls a function whose first parameter receives a result of the C type `kind`."""
        result = ffi.new(f"{kind} *")
        self.call(function, result, *arguments)
        return result[0]
