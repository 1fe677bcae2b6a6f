"""Stand-ins for the CUDA driver and the HIP runtime, which run the kernels' own source in the emulator.

Their functions are called through C, with the prototypes of cuda_api.h and hip_api.h. Every allocation ends at a guard
page.
"""

import ctypes
import itertools
import math
import re
import threading
from types import SimpleNamespace

from mxtile.native.backends import BACKENDS
from mxtile.native.gpu.backend import CudaBackend, GpuBackend, HipBackend
from mxtile.native.gpu.drivers.cuda import CudaDriver
from mxtile.native.gpu.drivers.driver import FOLDER, OUT_OF_MEMORY, C, ffi
from mxtile.native.gpu.drivers.hip import HipDriver
from mxtile.native.gpu.modules import all_modules
from mxtile.native.gpu.targets import GFX1100, SM_90
from tests.native.gpu import code_objects
from tests.native.gpu.emulation import emulate, guarded, host_kernels, number

INVALID_VALUE, INVALID_CONTEXT, INVALID_IMAGE, LAUNCH_FAILED, CAPTURING, UNKNOWN = 1, 201, 218, 719, 900, 999
WITH_CONTEXT = re.compile("Mem|Module|Stream|Graph|Launch|Malloc|Free|Host|Synchronize")
NOT_WHILE_CAPTURING = {"synchronize", "load_module", "allocate", "free", "fill", "upload", "download"}
EMULATOR = threading.Lock()
"""It runs one kernel at a time, whichever thread and stream ask."""


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


def require(holds, status=INVALID_VALUE):
    if not holds:
        raise Refusal(status)


class Double:
    """What both vendors' libraries do, under the names of `COMMON_CALLS`."""

    def __init__(self, target, memory, multiprocessors):
        self.target, self.memory, self.multiprocessors = target, memory, multiprocessors
        self.calls = []
        self.failing = {}
        """The status that a function returns instead of working."""
        self.launched = []
        """Each recorded kernel's name, and whether it may start early."""
        self.modules = []
        """The names of those loaded."""
        self._owners = {}
        """The card of each stream and kernel."""
        self.allocations, self.pinned, self.owned, self.loaded = {}, {}, {}, {}
        self._handles, self._names, self._thread = itertools.count(1), {}, threading.local()
        self._fault, self._capturing = None, None
        """The stream that is being captured."""

    @property
    def _card(self):
        """The calling thread's."""
        return getattr(self._thread, "card", None)

    def backend(self, target=None):
        """Without a `target`, it chooses one as it does on a user's machine."""
        prototypes = re.findall(r"^int (\w+)(\(.*?\));", (FOLDER / self.header).read_text(), re.MULTILINE | re.DOTALL)
        functions = {name: ffi.callback(f"int{types}", self._entry(name), UNKNOWN) for name, types in prototypes}
        return self.backend_type(target, SimpleNamespace(**functions, **self.other_functions()))

    def other_functions(self):
        return {}

    def _entry(self, name):
        method = {symbol: common for common, symbol in self.driver.symbols.items()}.get(name, name)

        def call(*arguments):
            self.calls.append(name)
            try:
                require(name not in self.failing, self.failing.get(name))
                require(self._card is not None or not WITH_CONTEXT.search(name), INVALID_CONTEXT)
                require(not self._capturing or method not in NOT_WHILE_CAPTURING, CAPTURING)
                getattr(self, method)(*arguments)
            except Refusal as refusal:
                return refusal.status
            return 0

        return call

    def _status_name(self, status):
        text = f"ERROR_{status}" + (f" ({self._fault})" if status == LAUNCH_FAILED else "")
        self._names[status] = ffi.new("char[]", text.encode())
        return self._names[status]

    def _give(self, result, table, thing):
        table[handle := next(self._handles)] = thing
        result[0], self._owners[handle] = ffi.cast("void *", handle), self._card

    def _check_range(self, table, pointer, size):
        at = number(pointer)
        require(any(start <= at and at + size <= start + held.size for start, held in list(table.items())))

    def _enqueue(self, stream, work):
        require(self._owners[number(stream)] == self._card, INVALID_CONTEXT)
        self.owned[number(stream)].append(work)

    def _launch(self, kernel, grid, threads, shared_bytes, stream, arguments, early=False, at_once=1):
        require(shared_bytes <= kernel.shared_limit and min(grid) > 0 and max(grid[1:]) < 1 << 16)
        values = ffi.buffer(arguments[0], kernel.size)[:]
        self.launched.append((kernel.name, early))

        def work():
            with EMULATOR:
                self._fault = emulate(kernel.code, values, grid, threads, shared_bytes, at_once)
            self._fault = self._fault and f"{kernel.name}: {self._fault}"
            require(not self._fault, LAUNCH_FAILED)

        self._enqueue(stream, work)

    def synchronize(self):
        pass

    def load_module(self, result, address):
        image = self._image(address)
        for module in all_modules(self.target):
            folder = module.artifact(self.target).cached()
            if folder and (folder / module.file(self.target)).read_bytes() == image:
                self.modules.append(module.name)
                kernels = host_kernels(module.source, module.defines + self.target.defines)
                return self._give(result, self.loaded, (image, kernels))
        raise Refusal(INVALID_IMAGE)

    def find_kernel(self, result, module, name):
        """The real image must have it, with arguments of the size that the host's compiler gives them."""
        (image, kernels), name = self.loaded[number(module)], ffi.string(name).decode()
        size = self._argument_bytes(image, name)
        require(size == ctypes.c_int.in_dll(kernels, f"{name}_bytes").value)
        kernel = SimpleNamespace(name=name, code=kernels[name], size=size, shared_limit=self.default_shared_limit)
        self._give(result, self.loaded, kernel)

    def taken(self, card=0):
        return sum(held.size for held in self.allocations.values() if held.card == card)

    def _free_bytes(self):
        return self.memory - self.taken(self._card)

    def memory_sizes(self, free, total):
        free[0], total[0] = self._free_bytes(), self.memory

    def allocate(self, address, size):
        require(size > 0)
        require(size <= self._free_bytes(), OUT_OF_MEMORY)
        pages, start = guarded(size)
        self.allocations[start] = SimpleNamespace(size=size, pages=pages, card=self._card)
        address[0] = ffi.cast("void *", start)

    def free(self, address):
        del self.allocations[number(address)]

    def fill(self, address, value, size):
        self._check_range(self.allocations, address, size)
        ctypes.memset(number(address), value, size)

    def pin(self, host, size, flags):
        self.pinned[number(host)] = SimpleNamespace(size=size)

    def pinned_address(self, address, host, flags):
        self._check_range(self.pinned, host, 1)
        address[0] = host

    def unpin(self, host):
        del self.pinned[number(host)]

    def upload(self, address, host, size):
        self._check_range(self.allocations, address, size)
        ffi.memmove(address, host, size)

    def download(self, host, address, size):
        self._check_range(self.allocations, address, size)
        ffi.memmove(host, address, size)

    def queue_upload(self, address, host, size, stream):
        """A graph takes only pinned memory."""
        if self._capturing == number(stream):
            self._check_range(self.pinned, host, size)
        self._enqueue(stream, lambda: self.upload(address, host, size))

    def queue_download(self, host, address, size, stream):
        self._enqueue(stream, lambda: (self._check_range(self.pinned, host, size), self.download(host, address, size)))

    def create_stream(self, stream, flags):
        self._give(stream, self.owned, [])

    def await_stream(self, stream):
        require(self._capturing != number(stream), CAPTURING)
        for work in self._drain(stream):
            work()

    def _drain(self, stream):
        queued, self.owned[number(stream)] = self.owned[number(stream)], []
        return queued

    def destroy_stream(self, handle):
        del self.owned[number(handle)]


class CudaDouble(Double):
    header, driver, backend_type = "cuda_api.h", CudaDriver, CudaBackend
    default_shared_limit = 48 * 1024

    def __init__(
        self,
        target=SM_90,
        capability=None,
        memory=1 << 30,
        version=13000,
        multiprocessors=3,
        cards=1,
        is_integrated=False,
    ):
        super().__init__(target, memory, multiprocessors)
        self.cards, self.is_integrated = cards, is_integrated
        self.version, self.capability = version, capability or target.capability
        self.shared_limit = 1024 * {(8, 0): 163, (9, 0): 227, (10, 0): 227}.get(self.capability, 99)

    def _image(self, address):
        return ffi.string(ffi.cast("char *", address))

    def _argument_bytes(self, image, name):
        declared = re.search(rf"\.entry {name}\(\s*\.param [^[]*\[(\d+)\]", image.decode())
        require(declared)
        return int(declared[1])

    def cuInit(self, flags):
        require(flags == 0)

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuGetErrorName(self, status, name):
        require(status != UNKNOWN)
        name[0] = self._status_name(status)

    def cuDeviceGetCount(self, count):
        count[0] = self.cards

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetName(self, name, length, device):
        ffi.memmove(name, b"Emulated GPU\0", min(length, 13))

    def cuDeviceGetUuid_v2(self, uuid, device):
        ffi.memmove(uuid, device.to_bytes(16), 16)

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {
            C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: self.multiprocessors,
            C.CU_DEVICE_ATTRIBUTE_INTEGRATED: self.is_integrated,
            C.CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: self.is_integrated,
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: self.capability[0],
            C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: self.capability[1],
            C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: self.shared_limit,
        }[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._give(context, self.loaded, device)

    def cuCtxSetCurrent(self, context):
        self._thread.card = self.loaded[number(context)]

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute == C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
            require(value <= self.shared_limit)
            self.loaded[number(function)].shared_limit = value

    def cuStreamBeginCapture_v2(self, stream, mode):
        require(not self.owned[number(stream)])
        self._capturing = None if "cuStreamEndCapture" in self.failing else number(stream)

    def cuStreamEndCapture(self, stream, graph):
        self._capturing = None
        self._give(graph, self.owned, self._drain(stream))

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        self._give(executable, self.owned, self.owned[number(graph)])

    def cuGraphLaunch(self, executable, stream):
        self.owned[number(stream)] += self.owned[number(executable)]

    cuGraphDestroy = cuGraphExecDestroy = Double.destroy_stream

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        attributes = {attribute.id for attribute in config.attributes[0 : config.attribute_count] if attribute.value[0]}
        early = C.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION in attributes
        at_once = math.prod(config.grid) if C.CU_LAUNCH_ATTRIBUTE_COOPERATIVE in attributes else 1
        require(self._owners[number(function)] == self._card, INVALID_CONTEXT)
        require((not early or self.capability >= (9, 0)) and at_once <= self.multiprocessors)
        shape = list(config.grid), config.block[0], config.shared_bytes
        self._launch(self.loaded[number(function)], *shape, config.stream, arguments, early, at_once)


class HipDouble(Double):
    header, driver, backend_type = "hip_api.h", HipDriver, HipBackend
    default_shared_limit = 64 * 1024

    def __init__(self, target=GFX1100, cards=None, memory=1 << 30, version=60342134, multiprocessors=2):
        """`cards` are the architectures that it lists. Only one of the target's can be used."""
        super().__init__(target, memory, multiprocessors)
        self.version, self.cards = version, [target.architecture] if cards is None else cards
        self.staging = {}

    def other_functions(self):
        return {"hipGetErrorName": lambda status: ffi.NULL if status == UNKNOWN else self._status_name(status)}

    def _image(self, address):
        return ffi.buffer(address, code_objects.image_size(ffi.buffer(address, code_objects.ELF_HEADER_BYTES)))[:]

    def _argument_bytes(self, image, name):
        require(name in (kernels := code_objects.kernels(image)))
        return kernels[name][".args"][0][".size"]

    def _check_pinned(self, host, size):
        """The real runtime would register other memory, and never let go of it."""
        self._check_range(self.pinned | self.staging, host, size)

    def upload(self, address, host, size):
        self._check_pinned(host, size)
        super().upload(address, host, size)

    def download(self, host, address, size):
        self._check_pinned(host, size)
        super().download(host, address, size)

    def pin(self, host, size, flags):
        at = number(host)
        require(all(at + size <= start or start + held.size <= at for start, held in list(self.pinned.items())))
        super().pin(host, size, flags)

    def hipMemAdvise(self, host, size, advice, device):
        """Coarse-grained memory is not coherent, so kernels can be given a copy between guards."""
        held = self.pinned[number(host)]
        require((size, advice, device) == (held.size, C.hipMemAdviseSetCoarseGrain, self._card))
        held.pages, held.copy = guarded(size)
        ctypes.memmove(held.copy, number(host), size)

    def pinned_address(self, address, host, flags):
        super().pinned_address(address, host, flags)
        if copy := getattr(self.pinned.get(number(host)), "copy", None):
            address[0] = ffi.cast("void *", copy)

    def hipHostMalloc(self, host, size, flags):
        pages, start = guarded(size)
        self.staging[start], host[0] = SimpleNamespace(size=size, pages=pages), ffi.cast("void *", start)

    def hipInit(self, flags):
        require(flags == 0)

    def hipRuntimeGetVersion(self, version):
        version[0] = self.version

    def hipGetDeviceCount(self, count):
        count[0] = len(self.cards)

    def hipGetDevicePropertiesR0600(self, properties, device):
        properties.name, properties.gcnArchName = b"Emulated GPU", self.cards[device].encode()
        properties.sharedMemPerBlock, properties.multiProcessorCount = self.default_shared_limit, self.multiprocessors
        properties.totalGlobalMem = self.memory
        properties.warpSize, properties.integrated = 32, self.cards[device] == "gfx1151"

    def hipDeviceGetPCIBusId(self, slot, length, device):
        ffi.memmove(slot, b"0000:%02x:00.0\0" % device, min(length, 13))

    def hipSetDevice(self, device):
        self._thread.card = device if self.cards[device].startswith(self.target.architecture) else None

    def hipModuleLaunchKernel(self, function, x, y, z, threads, height, depth, shared_bytes, stream, arguments, extra):
        require(height == depth == 1 and x * threads < 1 << 32)
        self._launch(self.loaded[number(function)], [x, y, z], threads, shared_bytes, stream, arguments)


def double_for(target, **options):
    return (HipDouble if target.rdna else CudaDouble)(target, **options)


def backends_with(double, target=None):
    """The table of back ends on a machine whose only GPU is this one."""
    return double.backend(target), *(backend for backend in BACKENDS if not isinstance(backend, GpuBackend))
