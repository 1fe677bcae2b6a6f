"""A stand-in for the CUDA driver library that runs the kernels' own source in the emulator.

Its functions are called through C, with the prototypes of driver.h. Every allocation ends at a guard page.
"""

import ctypes
import itertools
import math
import mmap
import os
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from mxtile.native.build import Artifact, zig
from mxtile.native.gpu.backend import CudaBackend
from mxtile.native.gpu.driver import C, Driver, ffi
from mxtile.native.gpu.targets import FOLDER, MODULES, SM_90
from mxtile.native.library import LIBRARY_FILE, library_artifact, load

HERE = Path(__file__).parent
GUARD = 1 << 16
DEFAULT_SHARED_LIMIT = 48 * 1024
SHARED_LIMITS = {(8, 0): 163 * 1024, (9, 0): 227 * 1024}
"""Other cards have 99 KiB."""
INVALID_VALUE, INVALID_CONTEXT, INVALID_PTX, LAUNCH_FAILED, UNKNOWN = 1, 201, 218, 719, 999

libc = ctypes.CDLL(None)


@cache
def emulator():
    artifact = library_artifact("emulator", HERE / "emulator.h", [HERE / "emulator.c", HERE / "instructions.c"])
    ctypes.CDLL(str(artifact.get() / LIBRARY_FILE), os.RTLD_GLOBAL)  # for the kernels to link with
    return load(artifact)


@cache
def host_kernels(source, defines):
    emulator()
    flags = [*library_artifact("", source, []).flags, *defines, '-DPLATFORM="host.h"', "-Os", "-Xclang", "-Os"]
    flags += ["-fsanitize=alignment", "-fsanitize-trap=alignment"]

    def make(folder):
        zig("cc", *flags, "-I", HERE, "-I", FOLDER, source, "-o", folder / LIBRARY_FILE)

    inputs = [source, *sorted(FOLDER.glob("*.h")), *sorted(HERE.glob("*.h"))]
    return ctypes.CDLL(str(Artifact("emulated", inputs, flags, make).get() / LIBRARY_FILE))


def emulate(function, arguments, grid, threads, shared_bytes, at_once=1):
    """What the kernel did wrong, or None."""
    host, address = emulator(), ctypes.cast(function, ctypes.c_void_p).value
    failure = host.lib.emulate(host.ffi.cast("void *", address), arguments, grid, threads, shared_bytes, at_once)
    return host.ffi.string(failure).decode() if failure else None


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


def guarded(size):
    """Bytes of NaN between two guards, and their address. Up to 15 bytes of alignment lie before the second."""
    room = -(-size // GUARD) * GUARD
    pages = mmap.mmap(-1, room + 2 * GUARD)
    pages[GUARD:-GUARD] = b"\xff" * room
    start = number(ffi.from_buffer(pages))
    for guard in (start, start + GUARD + room):
        assert libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD), 0) == 0
    return pages, start + GUARD + (room - size) // 16 * 16


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


def require(holds, status=INVALID_VALUE):
    if not holds:
        raise Refusal(status)


class Double:
    def __init__(self, target=SM_90, capability=None, memory=1 << 30, version=13000, multiprocessors=3):
        self.target, self.memory, self.version = target, memory, version
        self.capability = capability or target.capability
        self.attributes = {
            C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: multiprocessors,
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: self.capability[0],
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: self.capability[1],
            C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: SHARED_LIMITS.get(self.capability, 99 * 1024),
        }
        self.calls = []
        self.failing = {}
        """The status that a function returns instead of working."""
        self.launched = []
        """Each recorded kernel's name, and whether it may start early."""
        self.allocations, self.pinned, self.owned, self.loaded = {}, {}, {}, {}
        self._handles, self._names, self._current = itertools.count(1), {}, False
        self._fault = None

    def backend(self):
        prototypes = re.findall(r"^int (cu\w+)(\(.*\));", (FOLDER / "driver.h").read_text(), re.MULTILINE)
        functions = {name: ffi.callback(f"int{types}", self._entry(name), UNKNOWN) for name, types in prototypes}
        return CudaBackend(driver=Driver(SimpleNamespace(**functions)))

    def _entry(self, name):
        needs_context = name.startswith(("cuMem", "cuModule", "cuStream", "cuGraph", "cuLaunch"))

        def call(*arguments):
            self.calls.append(name)
            try:
                require(name not in self.failing, self.failing.get(name))
                require(self._current or not needs_context, INVALID_CONTEXT)
                getattr(self, name)(*arguments)
            except Refusal as refusal:
                return refusal.status
            return 0

        return call

    def _give(self, result, table, thing):
        table[handle := next(self._handles)] = thing
        result[0] = ffi.cast("void *", handle)

    def _check_range(self, table, pointer, size):
        at = number(pointer)
        require(any(start <= at and at + size <= start + held.size for start, held in table.items()))

    def _enqueue(self, stream, work):
        self.owned[number(stream)].append(work)

    def cuInit(self, flags):
        require(flags == 0)

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuGetErrorName(self, status, name):
        require(status != UNKNOWN)
        text = f"CUDA_ERROR_{status}" + (f" ({self._fault})" if status == LAUNCH_FAILED else "")
        name[0] = self._names[status] = ffi.new("char[]", text.encode())

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetName(self, name, length, device):
        ffi.memmove(name, b"Emulated GPU\0", min(length, 13))

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = self.attributes[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._give(context, self.loaded, "context")

    def cuCtxSetCurrent(self, context):
        self._current = self.loaded.get(number(context)) == "context"

    def cuCtxSynchronize(self):
        require(self._current, INVALID_CONTEXT)

    def cuModuleLoadData(self, result, image):
        ptx, folder = ffi.string(ffi.cast("char *", image)), self.target.artifact().get()
        modules = [module for module in MODULES if (folder / module.file).read_bytes() == ptx]
        require(len(modules) == 1, INVALID_PTX)
        kernels = host_kernels(modules[0].source, modules[0].defines + self.target.defines)
        self._give(result, self.loaded, (ptx, kernels))

    def cuModuleGetFunction(self, result, module, name):
        (ptx, kernels), name = self.loaded[number(module)], ffi.string(name).decode()
        declared = re.search(rf"\.entry {name}\(\s*\.param [^[]*\[(\d+)\]", ptx.decode())
        size = ctypes.c_int.in_dll(kernels, f"{name}_bytes").value
        require(declared and int(declared[1]) == size)
        kernel = SimpleNamespace(name=name, code=kernels[name], size=size, shared_limit=DEFAULT_SHARED_LIMIT)
        self._give(result, self.loaded, kernel)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            require(value <= self.attributes[C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN])
            self.loaded[number(function)].shared_limit = value

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        kernel, grid, threads = self.loaded[number(function)], list(config.grid), config.block[0]
        shared_bytes, values = config.shared_bytes, ffi.buffer(arguments[0], kernel.size)[:]
        require(shared_bytes <= kernel.shared_limit and min(grid) > 0 and max(grid[1:]) < 1 << 16)
        attributes = {attribute.id for attribute in config.attributes[0 : config.attribute_count] if attribute.value[0]}
        early = C.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION in attributes
        at_once = math.prod(grid) if C.CU_LAUNCH_ATTRIBUTE_COOPERATIVE in attributes else 1
        require(not early or self.capability >= (9, 0))
        require(at_once <= self.attributes[C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT])
        self.launched.append((kernel.name, early))

        def work():
            self._fault = emulate(kernel.code, values, grid, threads, shared_bytes, at_once)
            self._fault = self._fault and f"{kernel.name}: {self._fault}"
            require(not self._fault, LAUNCH_FAILED)

        self._enqueue(config.stream, work)

    def _free_bytes(self):
        return self.memory - sum(held.size for held in self.allocations.values())

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = self._free_bytes(), self.memory

    def cuMemAlloc_v2(self, address, size):
        require(size > 0)
        require(size <= self._free_bytes(), C.CUDA_ERROR_OUT_OF_MEMORY)
        pages, start = guarded(size)
        self.allocations[start] = SimpleNamespace(size=size, pages=pages)
        address[0] = ffi.cast("void *", start)

    def cuMemFree_v2(self, address):
        del self.allocations[number(address)]

    def cuMemsetD8_v2(self, address, value, size):
        self._check_range(self.allocations, address, size)
        ctypes.memset(number(address), value, size)

    def cuMemHostRegister_v2(self, host, size, flags):
        self.pinned[number(host)] = SimpleNamespace(size=size)

    def cuMemHostUnregister(self, host):
        del self.pinned[number(host)]

    def cuMemcpyHtoD_v2(self, address, host, size):
        self._check_range(self.allocations, address, size)
        ffi.memmove(address, host, size)

    def _copy_later(self, address, host, size, stream, upwards):
        def work():
            self._check_range(self.allocations, address, size)
            self._check_range(self.pinned, host, size)
            ffi.memmove(*((address, host) if upwards else (host, address)), size)

        self._enqueue(stream, work)

    def cuMemcpyHtoDAsync_v2(self, address, host, size, stream):
        self._copy_later(address, host, size, stream, upwards=True)

    def cuMemcpyDtoHAsync_v2(self, host, address, size, stream):
        self._copy_later(address, host, size, stream, upwards=False)

    def cuStreamCreate(self, stream, flags):
        self._give(stream, self.owned, [])

    def cuStreamSynchronize(self, stream):
        for work in self._drain(stream):
            work()

    def _drain(self, stream):
        queued, self.owned[number(stream)] = self.owned[number(stream)], []
        return queued

    def cuStreamBeginCapture_v2(self, stream, mode):
        require(not self.owned[number(stream)])

    def cuStreamEndCapture(self, stream, graph):
        self._give(graph, self.owned, self._drain(stream))

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._give(executable, self.owned, self.owned[number(graph)])

    def cuGraphLaunch(self, executable, stream):
        self.owned[number(stream)] += self.owned[number(executable)]

    def _destroy(self, handle):
        del self.owned[number(handle)]

    cuStreamDestroy_v2 = cuGraphDestroy = cuGraphExecDestroy = _destroy
