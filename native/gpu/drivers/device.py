"""One GPU of either vendor: its properties, and the kernels loaded on it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, ClassVar

from mxtile.formats.arrays import Bytes
from mxtile.native.bundles import get_all
from mxtile.native.gpu.batches import Batch
from mxtile.native.gpu.drivers.driver import Driver, ffi
from mxtile.native.gpu.launches import Launch
from mxtile.native.gpu.modules import Module
from mxtile.native.gpu.targets import GpuTarget
from mxtile.system.memory import memory_bytes


class Device(ABC):
    """A GPU, whose context and modules last as long as the process."""

    name: str
    identity: bytes
    """Tells it from other cards of the same name."""
    target: GpuTarget
    driver_version: int
    usable_cards: int
    """How many of the vendor's cards have kernels, this one among them."""
    is_integrated: bool
    shares_host_memory: bool
    """Whether what it allocates is taken from the host. An integrated GPU may have memory reserved for it instead."""
    multiprocessors: int
    shared_limit: int
    batch_type: ClassVar[type[Batch]]
    reads_host_memory = False
    """Whether it is integrated, and kernels can read the process's own memory, so that weights need no copy."""
    overlaps = False
    """Whether a kernel may start before the one before has ended."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._modules: dict[Module, Any] = {}
        self._kernels: dict[tuple[Module, str], Any] = {}
        self._readers: Counter[tuple[int, int]] = Counter()
        """How often each range of the host's memory is read in place. Several engines may have one model open."""

    @abstractmethod
    def enter(self) -> None:
        """Makes this the calling thread's GPU."""

    @abstractmethod
    def enqueue(self, stream: Any, launch: Launch, follows_kernel: bool) -> None:
        """Queues a launch. With `follows_kernel` it may start early; the first kernel must wait for the copies."""

    def _find_kernel(self, module: Any, name: str) -> Any:
        return self.driver.get("find_kernel", "void *", module, name.encode())

    def free_memory(self) -> tuple[int, int]:
        """Bytes free, and bytes in all. An integrated GPU's driver counts the file cache as used."""
        sizes = ffi.new("size_t[2]")
        self.driver.call("memory_sizes", sizes, sizes + 1)
        return max(sizes[0], min(self._host_room(), sizes[1]) if self.shares_host_memory else 0), sizes[1]

    def _host_room(self) -> int:
        """The system counts a file's pages as available even while kernels read them."""
        return max(memory_bytes() - sum(size for _, size in +self._readers.copy()), 0)

    def upload(self, address: Any, data: Bytes, stream: Any = None) -> None:
        """Copies memory that is not pinned. With a stream, `data` must last until that has been awaited."""
        if stream:
            self.driver.call("queue_upload", address, ffi.from_buffer(data), data.nbytes, stream)
        else:
            self.driver.call("upload", address, ffi.from_buffer(data), data.nbytes)

    def download(self, data: Bytes, address: Any) -> None:
        self.driver.call("download", ffi.from_buffer(data), address, data.nbytes)

    def read_in_place(self, array: Bytes, cleanup: ExitStack) -> Any:
        """Where kernels find the array until `cleanup`. It must not change, nor partly overlap another such array."""
        if not self._readers[key := (array.ctypes.data, array.size)]:
            self._register(array)
        self._readers[key] += 1

        @cleanup.callback
        def release() -> None:
            self._readers[key] -= 1
            if not self._readers[key]:
                self._unregister(array)

        return self._address(array)

    def _register(self, array: Bytes) -> None:  # noqa: B027
        pass

    def _unregister(self, array: Bytes) -> None:  # noqa: B027
        pass

    def _address(self, array: Bytes) -> Any:
        return ffi.cast("void *", ffi.from_buffer(array))

    def load(self, launches: Iterable[Launch]) -> None:
        """Builds and loads the launches' kernels. This takes device memory, and cannot happen during graph capture."""
        wanted = dict.fromkeys((launch.module, launch.kernel) for launch in launches)
        missing = list(dict.fromkeys(module for module, _ in wanted if module not in self._modules))
        for module, folder in zip(missing, get_all([m.artifact(self.target) for m in missing]), strict=True):
            # The runtime may read the image again when a kernel first runs, so it is kept.
            image = ffi.new("char[]", (folder / module.file(self.target)).read_bytes())
            self._modules[module] = self.driver.get("load_module", "void *", image), image
        for module, name in wanted:
            if (module, name) not in self._kernels:
                self._kernels[module, name] = self._find_kernel(self._modules[module][0], name)

    def _kernel(self, launch: Launch) -> Any:
        return self._kernels[launch.module, launch.kernel]
